"""What needs no worker."""

import io
import multiprocessing
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import nbgpu
from nbgpu._jobs import parcels, pool
from nbgpu._jobs.output import Output
from nbgpu._machine import cards
from nbgpu._one_off import unasked


def test_no_items_give_no_results():
    assert nbgpu.map_gpus(abs, iter([])) == []
    assert nbgpu.map_gpus(abs, {}) == {}


@pytest.mark.parametrize(
    ("arguments", "words"), [(([1], abs), "cannot be called"), ((abs, 5), r"range\(5\)")]
)
def test_wrong_arguments_are_refused(arguments, words):
    with pytest.raises(nbgpu.NbgpuError, match=words):
        nbgpu.map_gpus(*arguments)


def test_a_failure_is_reported_where_bars_are_turned_off():
    with unasked(), pytest.raises(nbgpu.NbgpuError, match=r"(?s)1 of 1 job.*No job finished"):
        nbgpu.map_gpus(abs, [threading.Lock()])


def test_a_function_that_cannot_be_pickled_is_refused_by_the_name_of_the_cause():
    guard, harmless = threading.Lock(), 1
    before = multiprocessing.active_children()
    with pytest.raises(nbgpu.NbgpuError, match=r"uses guard, which .*lock.*inside the function"):
        nbgpu.map_gpus(lambda item: (guard, harmless), [1, 2])
    assert multiprocessing.active_children() == before


def test_arrays_travel_without_a_copy_in_the_notebooks_ram(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # `receive` replaces it
    large = np.arange(2**20).reshape(2, -1)
    arrays = [large, large.T, large[:, :9:2], np.empty(0), np.array(["a", None]), np.array(1.5)]
    tracemalloc.start()
    try:
        parcels.send(arrays, tmp_path / "parcel")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < large.nbytes
    for got, sent in zip(parcels.receive(tmp_path / "parcel")[0], arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
        assert got.flags.writeable


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_what_stops_the_writing_of_a_job_is_not_hidden(error, monkeypatch):
    class Stopped(io.BytesIO):
        def write(self, data):
            if len(data) > 1000:
                raise error
            return super().write(data)

    monkeypatch.setattr(Path, "open", lambda *_: Stopped())
    with pytest.raises(error):
        parcels.send(torch.ones(1000), Path("parcel"))


@pytest.mark.parametrize(
    ("setting", "count", "expected"),
    [
        (None, 2, ["0", "1"]),
        ("3, 1", 2, ["3", "1"]),
        ("GPU-8f6e,MIG-77ab", 2, ["GPU-8f6e", "MIG-77ab"]),
        ("1,-1,0", 1, ["1"]),
        ("0,1", 0, []),
        ("", 2, []),  # set after CUDA has started
    ],
)
def test_the_notebooks_own_choice_of_cards_is_respected(setting, count, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting or "")
    if setting is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in cards.environments()] == expected


@pytest.mark.parametrize(
    ("count", "jobs", "own", "expected"),
    [(2, 5, 8, "44"), (2, 1, 8, "8"), (0, 5, 8, "8"), (2, 5, 3, "33"), (9, 9, 8, "1" * 9)],
)
def test_the_cores_are_shared_out(count, jobs, own, expected, monkeypatch):
    monkeypatch.setattr(cards, "environments", lambda: [{}] * count)
    monkeypatch.setattr(pool.host, "usable_cores", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: own)
    workers = pool.workers_for(jobs, Path())
    assert [worker._environment["OMP_NUM_THREADS"] for worker in workers] == list(expected)


def test_output_is_passed_on_as_a_terminal_would_show_it(tmp_path, capsys):
    output = Output(tmp_path / "stdout", "job 1")

    def after(written, **options):
        with (tmp_path / "stdout").open("ab") as file:
            file.write(written)
        output.relay(**options)
        return capsys.readouterr().out, output.status

    assert after(b"one\r\ncaf\xc3")[0] == "[job 1] one\n"
    assert after(b"\xa9\n") == ("[job 1] café\n", "")
    assert after(b"\r 0%|  | 0/2\r50%|# | 1/2") == ("", "50% 1/2")
    assert after(b"\n\rinner 1/9\x1b[A") == ("[job 1] 50%|# | 1/2\n", "inner 1/9")
    assert after(b"\n\rinner 2/9\x1b[A") == ("", "inner 2/9")
    assert after(b"\n\r     \x1b[A\r100%|##| 2/2\n") == ("[job 1] 100%|##| 2/2\n", "")
    assert after(b"step 1\rstep 2\r") == ("", "step 2")
    assert after(b"", is_last=True) == ("[job 1] step 2\n", "")

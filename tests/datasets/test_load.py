import gc
import os
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import nbgpu
from nbgpu._datasets import disk_cache, image_stack, loading
from nbgpu._machine.host import Space
from nbgpu._stores import budget
from tests.datasets.helpers import greys, load, load_warned, refusal, served, write

PETS = {"cat/a.png": 1, "dog/a.png": 2}


@pytest.fixture
def numbers(tmp_path):
    """A hundred rows, each labelled with its own number."""
    np.savez(tmp_path / "n.npz", x=np.arange(100), y=np.arange(100))
    return tmp_path / "n.npz"


def test_valid_holds_out_a_seeded_share(numbers):
    state = torch.get_rng_state()
    first, again, other = (load(numbers, valid=0.2, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    held = [data.valid.tensors[1].tolist() for data in (first, again, other)]
    assert held[0] == held[1] != held[2]
    assert len(held[0]) == 20
    assert sorted(held[0] + first.train.tensors[1].tolist()) == list(range(100))
    for x, labels in (first.train.tensors, first.valid.tensors):
        assert x[:, 0].tolist() == labels.tolist()


def test_valid_moves_a_given_split_to_test(tmp_path):
    write(tmp_path, {"train/cat/a.png": 1, "train/dog/a.png": 2, "val/cat/a.png": 3})
    assert greys(load(tmp_path, valid=0.5))["test"] == [(3, "cat")]
    assert "its own valid and test" in refusal(write(tmp_path, {"test/a.png": 4}), valid=0.5)


def test_loaders(numbers):
    assert load(numbers).loaders(8)[1] is None
    data = load(numbers, valid=0.3)
    train, valid = data.loaders(8)
    first, second, held = (torch.cat([y for _, y in dl]).tolist() for dl in (train, train, valid))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(data.train.tensors[1].tolist())
    assert held == data.valid.tensors[1].tolist()
    assert (len(train), len(data.loaders(8, drop_last=True)[0])) == (9, 8)


def test_image_size_on_arrays(tmp_path, numbers):
    wide = np.zeros((2, 10, 30), np.uint8)
    wide[:, :, 10:20] = 255
    np.save(tmp_path / "a.npy", wide)
    [x] = served(load(tmp_path / "a.npy", image_size=4).train)
    assert torch.equal(x, torch.ones(2, 1, 4, 4))
    assert "no images" in refusal(numbers, image_size=4)


@pytest.mark.parametrize(
    "options",
    [
        *({"valid": share} for share in (20, "0.2", 0.001)),
        *({"image_size": size} for size in (0, (4, 4))),
        *({"seed": None}, {"decimal": ";"}, {"label": ["a"]}),
    ],
    ids=str,
)
def test_bad_options(numbers, options):
    assert f"{next(iter(options))}=" in refusal(numbers, **options)


def test_bad_sources(tmp_path):
    assert "fashion-mnist" in refusal("fasion-mnist")
    assert "neither" in refusal("")
    assert "preload" in refusal(np.zeros(3))
    assert "folder" in refusal(write(tmp_path, PETS) / "cat/a.png")
    assert "Unpack" in refusal(write(tmp_path, {"a.zip": b"PK"}) / "a.zip")


def test_too_large_is_refused_before_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "device_memory", lambda _: Space(0, 40))
    monkeypatch.setattr(image_stack, "_run_in_batches", None)
    message = refusal(write(tmp_path, PETS))
    assert "needs 32 B" in message
    assert "image_size=" in message


def test_release_and_an_interrupt_give_the_memory_back(tmp_path, monkeypatch, cache):
    data = load(write(tmp_path, PETS))
    stored = weakref.ref(data.train.tensors[0])
    data.release()
    assert stored() is None

    made = []

    def interrupted(*arguments):
        array = np.zeros(*arguments)
        made.append(weakref.ref(array))
        raise KeyboardInterrupt

    monkeypatch.setattr(disk_cache, "save_file", lambda *_: interrupted(9))
    with pytest.raises(KeyboardInterrupt) as kept:
        load(tmp_path, image_size=2)
    gc.collect()
    assert kept.traceback
    assert made[0]() is None
    assert len(list(cache.rglob("*.safetensors"))) == 1
    assert not list(cache.rglob("*.partial"))


def test_a_second_load_reads_the_cache_and_the_input_is_untouched(tmp_path, cache, monkeypatch):
    before = sorted(write(tmp_path, PETS).rglob("*"))
    first = load(tmp_path)
    expected = greys(first)
    first.train.tensors[0].zero_()
    monkeypatch.setattr(loading, "read_files", None)
    assert greys(load(tmp_path)) == expected
    assert sorted(tmp_path.rglob("*")) == before
    [entry] = cache.rglob("*.safetensors")
    assert load_file(entry)["train.labels"].tolist() == [0, 1]


def test_the_cache_notices_changes(tmp_path, cache):
    path = write(tmp_path, {"cat/a.bmp": 1, "dog/a.bmp": 2}) / "cat/a.bmp"
    load(tmp_path)
    stat = path.stat()
    write(tmp_path, {"cat/a.bmp": 7})
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert greys(load(tmp_path))["train"] == [(7, "cat"), (2, "dog")]
    (tmp_path / "cat").rename(tmp_path / "fox")
    assert greys(load(tmp_path))["train"] == [(2, "dog"), (7, "fox")]
    assert len(load(write(tmp_path, {"dog/b.png": 3})).train) == 3
    assert len(list(cache.rglob("*.safetensors"))) == 1
    assert load(tmp_path, image_size=2).train.tensors[0].shape == (3, 1, 2, 2)


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-3], lambda _: b"", lambda d: d.replace(b'":"1"', b'":"9"')]
)
def test_a_damaged_or_newer_entry_is_made_again(tmp_path, cache, spoil):
    expected = greys(load(write(tmp_path, PETS)))
    [entry] = cache.rglob("*.safetensors")
    whole = entry.read_bytes()
    entry.write_bytes(spoilt := spoil(whole))
    assert greys(load(tmp_path)) == expected
    assert spoilt != whole
    assert sorted(entry.read_bytes()) == sorted(whole)  # the metadata has no fixed order


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    write(tmp_path, PETS | {".file": "x"})
    monkeypatch.setenv("NBGPU_CACHE", str(tmp_path / ".file"))
    assert len(load_warned(tmp_path, "NBGPU_CACHE").train) == 2


def test_changing_cached_data_leaves_the_entry_alone(numbers, cache):
    expected = load(numbers).train.tensors[0]
    load(numbers, valid=0.5).train.tensors[0].zero_()
    kept = load(numbers)
    shutil.rmtree(cache)
    assert torch.equal(kept.train.tensors[0], expected)


def test_a_killed_writers_leftovers_are_deleted(numbers, cache):
    write(cache, {"decoded/writer.partial/half": "x"})
    load(numbers)
    assert not list(cache.rglob("half"))


def test_no_entry_is_written_if_its_copy_would_not_fit(numbers, monkeypatch):
    monkeypatch.setattr(disk_cache, "_WRITER_COPIES", True)
    monkeypatch.setattr(disk_cache, "device_memory", lambda _: Space(0, 40))
    assert len(load_warned(numbers, "safetensors before 0.8").train) == 100


def test_a_cache_inside_the_data_is_not_data(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGPU_CACHE", str(write(tmp_path, PETS) / "cache"))
    assert greys(load(tmp_path)) == greys(load(tmp_path))


def test_old_entries_make_way(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", 25_000)
    write(tmp_path, PETS)
    for size in (70, 71, 72, 73):
        nbgpu.load(tmp_path, image_size=size)
    kept = [load_file(entry)["train.x"].shape[-1] for entry in cache.rglob("*.safetensors")]
    assert sorted(kept) == [72, 73]


def test_progress_bars_leave_no_thread(tmp_path):
    write(tmp_path, {"images/a/1.png": 1, "images/b/2.png": 2, "table.csv": "x,label\n1,0\n2,1\n"})
    script = (
        "import sys, threading, nbgpu\n"
        "for path in sys.argv[1:]: nbgpu.load(path, device='cpu')\n"
        "assert threading.active_count() == 1, threading.enumerate()"
    )
    paths = [tmp_path / "images", tmp_path / "table.csv"]
    subprocess.run([sys.executable, "-c", script, *paths], check=True)

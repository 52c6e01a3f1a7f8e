"""The line, found in real loops. This file counts as the user's code."""

import gc
import itertools
import multiprocessing.util
import random
import sys
import time
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import nbgpu
from nbgpu._record.lines.sampler import POLL_PERIOD, LineSampler
from tests.watch.parts import backward

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="lines are sampled on Linux only")


class Mixed:
    """A Python line beside a NumPy line that releases the GIL, and a blocked one."""

    def __len__(self):
        return 100

    def __getitem__(self, index):
        total = sum(k * k for k in range(200_000))
        np.sort(np.arange(50_000.0)[::-1])
        time.sleep(0.008)
        return float(total)


def findings_of(loader, *causes, step=lambda batch: None):
    """Watches until these causes show, which takes longer on a busy machine."""
    findings = {}
    with nbgpu.watch(show=False, seconds=60) as run:
        batches = (batch for _ in itertools.count() for batch in loader)
        while not {*causes} <= findings.keys():
            deadline = time.monotonic() + 1.5
            while time.monotonic() < deadline:
                step(next(batches))
            findings = {finding.cause: finding for finding in run.findings}
    return findings


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_cpu_and_blocked_time_go_to_their_own_lines(start):
    options = {"num_workers": 1, "multiprocessing_context": start, "persistent_workers": True}
    loader = DataLoader(Mixed(), 4, **options if start else {})
    next(iter(loader))  # the workers are running before the watch begins
    findings = findings_of(loader, "item_compute", "item_io")
    assert findings["item_compute"].source == "total = sum(k * k for k in range(200_000))"
    assert findings["item_compute"].file == __file__
    assert findings["item_io"].source == "time.sleep(0.008)"
    assert "time.sleep" in findings["item_io"].evidence


@pytest.mark.parametrize("items_per_poll", [1, 2, 3])
def test_polls_reach_every_part_of_a_loop_that_keeps_step_with_them(items_per_poll):
    item = POLL_PERIOD / items_per_poll
    users_state = random.getstate()
    with closing(LineSampler(lambda: 0)) as sampler:
        quarters = {int(sampler.poll_period / item * 4) % 4 for _ in range(200)}
    assert quarters == {0, 1, 2, 3}
    assert random.getstate() == users_state


def test_a_persistent_worker_stops_sampling_when_the_watch_ends():
    def threads(_):
        import threading

        time.sleep(0.02)
        return [thread.name for thread in threading.enumerate()]

    loader = DataLoader(range(40), collate_fn=threads, num_workers=1, persistent_workers=True)
    with nbgpu.watch(show=False):
        assert "nbgpu" in next(iter(loader))
    assert "nbgpu" not in list(loader)[-1]


def test_collate_is_told_from_items():
    def collate(items):
        return sum(k * k for k in range(200_000))

    findings = findings_of(DataLoader(range(100), 4, collate_fn=collate), "batch_assembly")
    assert findings["batch_assembly"].source.startswith("return sum(")
    assert not {"item_compute", "item_io"} & findings.keys()


def test_pandas_lookups_are_named():
    class Table:
        frame = pd.DataFrame({"id": range(1000), "label": 1})

        def __len__(self):
            return 1000

        def __getitem__(self, index):
            return self.frame[self.frame["id"] == index]["label"].iloc[0]

    finding = findings_of(DataLoader(Table(), 8), "item_compute")["item_compute"]
    assert "pandas DataFrame" in finding.message
    assert "in pandas." in finding.evidence


def test_a_whole_file_decoded_for_a_clip_is_named(tmp_path):
    import soundfile

    soundfile.write(tmp_path / "long.flac", np.sin(np.arange(400_000) / 9), 16_000)

    class Clips:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            wave, _ = soundfile.read(tmp_path / "long.flac")
            return wave[index : index + 100]

    finding = findings_of(DataLoader(Clips(), 2), "item_compute")["item_compute"]
    assert "whole audio file" in finding.message


def test_overhead_in_the_loop_body():
    _heap = [[] for _ in range(1_000_000)]  # gives the collector work

    def step(batch):
        for _ in range(200):
            backward()
        gc.collect()

    finding = findings_of(DataLoader(range(100)), "loop_overhead", step=step)["loop_overhead"]
    assert (finding.source, finding.fix) == ("gc.collect()", None)


def test_a_stream_that_each_worker_repeats():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.arange(10.0**4).view(-1, 4))

    loader = DataLoader(Stream(), 8, num_workers=2)
    findings = findings_of(loader, "oversubscribed", step=lambda batch: time.sleep(0.01))
    assert "IterableDataset" in findings["oversubscribed"].message


def test_workers_of_a_dropped_pass_are_not_taken_for_the_model():
    def slow_to_stop(_):
        multiprocessing.util.Finalize(None, time.sleep, (0.8,), exitpriority=0)

    spare = DataLoader(range(9), num_workers=1, worker_init_fn=slow_to_stop)
    with nbgpu.watch(show=False) as run:
        list(DataLoader(range(20)))
        next(iter(spare))
    assert any("left unfinished" in finding.message for finding in run.findings)


@pytest.mark.parametrize("is_global", [True, False])
def test_anomaly_detection_gets_code_only_where_code_turns_it_off(is_global):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(20)))
    with (
        torch.autograd.set_detect_anomaly(is_global),
        nbgpu.watch(show=False) as run,
        torch.autograd.set_detect_anomaly(True),
    ):
        while run.seconds < 1 or run.steps < 10:
            for x in nbgpu.track([torch.ones(2)] * 10):
                model(x).sum().backward()
    (finding,) = (each for each in run.findings if each.cause == "debug_mode")
    assert bool(finding.fix) == is_global

"""What watching costs: per step, with the chart live, and over a very long run.

python -m benchmarks.monitor [step] [optimizer] [loaders] [live] [long]
"""

import gc
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader, TensorDataset

import nbgpu
from benchmarks.common import Targets
from nbgpu._explain import explain
from nbgpu._machine.accelerator import Cuda
from nbgpu._record.device import WaitMeter
from nbgpu._record.recorder import TICK, Recorder
from nbgpu._show.displays import bundle

LIVE = """
import contextlib, time, numpy as np, torch, nbgpu
from torch.utils.data import DataLoader
torch.set_num_threads(1)
a, clock = torch.rand(96, 96), time.perf_counter

def train(steps, products, planted=0):
    # The run's seconds, and those of its work alone. A shared host's speed drifts by far more
    # than is measured here, so each step's work is priced at that step's own median product.
    marks = np.empty((steps, products + 1))
    for row, (x, y) in zip(marks, DataLoader([(a, a)] * steps, batch_size=None)):
        row[0] = clock()
        for product in range(1, products + 1):
            x @ y
            row[product] = clock()
        for _ in range(planted):
            x @ y
    return marks[-1, -1] - marks[0, 0], np.median(np.diff(marks), axis=1).sum() * products

def over_work(way):
    products = round(100 * 0.005 * 20 / train(20, 100)[1])
    with nbgpu.watch(show=way) if way == "picture" else contextlib.nullcontext():
        seconds, work = train(1000, products, round(products / 50) * (way == "planted"))
    return float(seconds / work)
"""


def per_step(targets):
    """Empty steps, with line sampling on: the difference is all the monitor's."""
    loader = DataLoader([(torch.zeros(64, 8), torch.zeros(64))] * 20_000, batch_size=None)

    def block():
        began = time.perf_counter()
        for _ in loader:
            pass
        return (time.perf_counter() - began) / len(loader) * 1e6

    bare, watched = [], []
    for _ in range(21):
        bare.append(block())
        with nbgpu.watch(show=False):
            watched.append(block())
    bare, watched = (statistics.mean(sorted(each)[:7]) for each in (bare, watched))
    targets.check("µs added per step", watched - bare, at_most=20)
    if torch.cuda.is_available():
        print(f"       CUDA events add {_event_cost():.1f} µs a step")


def _added(block, rounds=15):
    """The µs of CPU time, on all threads, that a watch adds to each turn of `block`."""

    def timed():
        began = time.process_time()
        turns = block()
        return (time.process_time() - began) / turns * 1e6

    bare, watched = [], []
    for _ in range(rounds):
        bare.append(timed())
        with nbgpu.watch(show=False):
            watched.append(timed())
    bare, watched = (statistics.mean(sorted(each)[: rounds // 3]) for each in (bare, watched))
    return watched - bare


def per_optimizer_step(targets, steps=20_000):
    """The least backward pass and update that there can be, with a loader and without."""
    weight = torch.ones(1, requires_grad=True)
    optimizer, loss = torch.optim.SGD([weight], 0.0), weight.sum()

    def train_on(batches):
        for _ in batches:
            loss.backward(retain_graph=True)
            optimizer.step()
        return steps

    loader = DataLoader([(torch.zeros(64, 8), torch.zeros(64))] * steps, batch_size=None)
    for name, batches in (("no loader", range(steps)), ("a loader", loader)):
        added = _added(partial(train_on, batches))
        targets.check(f"µs added per optimizer step, {name}", added, at_most=20)


def per_loader(targets, tasks=1000):
    """A loader of two batches for each task, as in meta-learning and federated learning."""
    datasets = [TensorDataset(torch.zeros(6 + task % 5, 4)) for task in range(tasks)]

    def block():
        for dataset in datasets:
            for _ in DataLoader(dataset, 5):
                pass
        return tasks

    targets.check("µs added per short-lived loader", _added(block), at_most=300)


def _event_cost(steps=20_000):
    held, cuda, meter = torch.ones(1, device="cuda"), Cuda(), WaitMeter(lambda *_: None)
    cuda.refresh()
    began = time.perf_counter()
    for _ in range(steps):
        meter.add(held, 0.0, cuda.mark(), cuda.mark())
        meter.settle()
    return (time.perf_counter() - began) / steps * 1e6


def live(targets, rounds=17):
    """In a real kernel, over runs of five seconds. Two controls show what can be resolved."""
    from tests.kernel import running_kernel

    ratios = {way: [] for way in ("bare", "nothing", "planted", "picture")}
    with tempfile.TemporaryDirectory() as folder, running_kernel(Path(folder)) as kernel:
        kernel.run(LIVE)
        for _ in range(rounds):
            for way in ratios:
                ratios[way].append(float(kernel.run(f"over_work({way!r})").value))
    bare = statistics.median(ratios["bare"])
    added = {way: 100 * (statistics.median(each) / bare - 1) for way, each in ratios.items()}
    print(f"       adding nothing reads {added['nothing']:.2f}%, and 2% {added['planted']:.2f}%")
    targets.check("% added to 5 ms steps by the live chart", added["picture"], at_most=2)


def long_run(targets, steps=10_000_000, hours=12):
    """Every step and every reading of the machine is real; only the clock is wound forward."""
    now, per_step, marks = [0.0], hours * 3600 / steps, []
    per_tick, weight = round(TICK / per_step), torch.ones(1, requires_grad=True)
    train, valid = nbgpu.track(range(per_tick * 100)), nbgpu.track(range(100))
    recorder = Recorder(clock=lambda: now[0])
    recorder.start()
    recorder._watcher.stop()  # its readings are made below instead, on the wound clock
    for _ in range(2):
        while now[0] < hours * 3600 * (1 if marks else 0.1):
            for step in train:
                now[0] += per_step
                if step % per_tick == 0:
                    weight.backward()
                    recorder._read_machine(now[0])
                    recorder._lines.poll()
            list(valid)
        gc.collect()
        marks.append((psutil.Process().memory_info().rss, _redraw_seconds(recorder)))
    recording = recorder.stop()
    (early_memory, early_redraw), (late_memory, late_redraw) = marks
    print(f"       {recording.training.batches:,} steps; a redraw takes {late_redraw * 1e3:.1f} ms")
    targets.check("memory at the end, over a tenth in", late_memory / early_memory, at_most=1.01)
    # The timeline swings between half full and full.
    targets.check("redraw at the end, over a tenth in", late_redraw / early_redraw, at_most=2)


def _redraw_seconds(recorder):
    times = []
    for _ in range(21):
        began = time.perf_counter()
        recording = recorder.snapshot()
        bundle(recording, explain(recording))
        times.append(time.perf_counter() - began)
    return statistics.median(times)


if __name__ == "__main__":
    parts = {
        "step": per_step,
        "optimizer": per_optimizer_step,
        "loaders": per_loader,
        "live": live,
        "long": long_run,
    }
    with Targets() as targets:
        for name in sys.argv[1:] or parts:
            parts[name](targets)

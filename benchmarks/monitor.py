"""What watching costs: per step, with the chart live, and over a very long run.

python -m benchmarks.monitor [step] [live] [long]
"""

import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader

import nbgpu
from benchmarks.common import Targets
from nbgpu._explain import explain
from nbgpu._record.device import Cuda, WaitMeter
from nbgpu._record.recorder import TICK, Recorder
from nbgpu._show.displays import bundle

LIVE = """
import itertools, statistics, time, torch, nbgpu
from torch.utils.data import DataLoader
a = torch.rand(96, 96)

def stretches(count, products):
    # The seconds of each 200 steps, which hold a redraw or two.
    marks = []
    for step, (x, y) in enumerate(DataLoader([(a, a)] * (200 * count + 1), batch_size=None)):
        if step % 200 == 0:
            marks.append(time.perf_counter())
        for _ in range(products):
            x @ y
    return [end - start for start, end in itertools.pairwise(marks)]

def added(way, rounds=8):
    torch.set_num_threads(1)
    products = round(100 * 0.005 * 200 / min(stretches(3, 100)))
    bare, watched = [], []
    for _ in range(rounds):
        bare += stretches(3, products)
        with nbgpu.watch(show=way):
            watched += stretches(3, products)
    # Other load on the machine only ever adds time, and more of it than is measured here.
    bare, watched = (statistics.mean(sorted(each)[:rounds]) for each in (bare, watched))
    return 100 * (watched / bare - 1)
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


def _event_cost(steps=20_000):
    held, cuda, meter = torch.ones(1, device="cuda"), Cuda(), WaitMeter(lambda *_: None)
    cuda.refresh()
    began = time.perf_counter()
    for _ in range(steps):
        meter.add(held, 0.0, cuda.mark(), cuda.mark())
    return (time.perf_counter() - began) / steps * 1e6


def live(targets):
    """In a real kernel. Watched and unwatched runs take turns; their quickest thirds count."""
    from tests.kernel import running_kernel

    with tempfile.TemporaryDirectory() as folder, running_kernel(Path(folder)) as kernel:
        kernel.run(LIVE)
        for way in ("picture", "widget"):
            added = float(kernel.run(f"added({way!r})").value)
            targets.check(f"% added to 5 ms steps, live {way}", added, at_most=2)


def long_run(targets, steps=10_000_000, hours=12):
    """Every step and every reading of the machine is real; only the clock is wound forward."""
    now, per_step, marks = [0.0], hours * 3600 / steps, []
    per_tick, weight = round(TICK / per_step), torch.ones(1, requires_grad=True)
    train, valid = nbgpu.track(range(per_tick * 100)), nbgpu.track(range(100))
    recorder = Recorder(clock=lambda: now[0])
    recorder.start()
    recorder._stopping.set()  # its readings are made below instead, on the wound clock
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
    parts = {"step": per_step, "live": live, "long": long_run}
    with Targets() as targets:
        for name in sys.argv[1:] or parts:
            parts[name](targets)

"""`tune` against whole epochs of every setting. Sleeps stand in for the GPU and a network."""

import itertools
import time
import warnings
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

import nbgpu
from benchmarks.common import Targets, side_by_side
from benchmarks.photos import Photos
from nbgpu._items.workers import WorkerSettings as Setting


class Remote(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.004)
        return super().__getitem__(index)


def cases():
    """Name, dataset, batch size, the workers that the user chose, and the step's seconds."""
    yield "photos", Photos(192, size=128), 8, 0, 0.004
    yield "blocked reads", Remote(torch.zeros(512, 64)), 8, 2, 0.004
    yield "rows in memory", TensorDataset(torch.zeros(8000, 256)), 100, 16, 0.001


def every_setting():
    yield Setting(0, None, False, False)
    pins = {False, torch.cuda.is_available()}
    grid = itertools.product((1, 2, 3, 4, 8, 16), (2, 4), (False, True), pins)
    yield from itertools.starmap(Setting, grid)


def later_epochs(loaders, step, rounds):
    def epoch(loader):
        for _ in loader:
            time.sleep(step)

    for loader in loaders.values():
        if loader.persistent_workers:
            epoch(loader)
    return side_by_side({name: partial(epoch, each) for name, each in loaders.items()}, rounds)


def main():
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with Targets() as targets:
        for name, dataset, size, workers, step in cases():
            print(f"\n{name}. A sleep of {step * 1e3:.0f} ms stands in for the GPU.")
            build = partial(DataLoader, dataset, size, shuffle=True)
            yours, started = build(num_workers=workers), time.perf_counter()
            tuned = nbgpu.tune(yours, step=lambda _, step=step: time.sleep(step))
            print(f"Tuning took {time.perf_counter() - started:.1f} s")
            times = {}
            for setting in every_setting():
                times |= later_epochs({setting: build(**setting._asdict())}, step, rounds=1)
            # The search's leaders again, since the least of many timings is partly luck.
            loaders = {s: build(**s._asdict()) for s in sorted(times, key=times.get)[:3]}
            final = later_epochs({**loaders, "tune": tuned}, step, rounds=5)
            best = min(loaders, key=final.get)
            print(f"Exhaustive: {best}, {final[best]:.3f} s; tuned, {final['tune']:.3f} s")
            targets.check(f"{name}, tuned over the best", final["tune"] / final[best], at_most=1.1)


if __name__ == "__main__":
    main()

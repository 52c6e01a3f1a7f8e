"""Windows over a series: `preload` against the plain loader, and at ten times the data.

python -m benchmarks.windows [rows]
"""

import sys
import tracemalloc
from collections import deque
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset, random_split

import nbgpu
from benchmarks.common import Targets, side_by_side
from nbgpu._adapters.registry import view_of

WINDOW, FEATURES, BATCH_SIZE = 100, 16, 128
NAMES = [f"f{number}" for number in range(FEATURES)]


class Views(Dataset):
    """The quickest that a plain dataset can be."""

    def __init__(self, values):
        self.series = torch.from_numpy(values)

    def __len__(self):
        return len(self.series) - WINDOW

    def __getitem__(self, index):
        return self.series[index : index + WINDOW], self.series[index + WINDOW, 0]


class Copies(Views):
    def __init__(self, values):
        self.series = values.astype(np.float64)

    def __getitem__(self, index):
        x, y = self.series[index : index + WINDOW], self.series[index + WINDOW]
        return torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


class Frames(Views):
    def __init__(self, values):
        self.series = pd.DataFrame(values, columns=NAMES)

    def __getitem__(self, index):
        window = self.series.iloc[index : index + WINDOW]
        return torch.tensor(window.values), self.series["f0"].iloc[index + WINDOW]


class ComputedLabels(Copies):
    """Every item has to be read, for its label."""

    def __getitem__(self, index):
        x, ahead = self.series[index : index + WINDOW], self.series[index + WINDOW]
        return torch.tensor(x, dtype=torch.float32), int(ahead.mean() > x[-1].mean())


KINDS = {
    "views of a tensor": Views,
    "copies from an array": Copies,
    "a random split": lambda values: random_split(Copies(values), [0.9, 0.1])[0],
    "a DataFrame": Frames,
    "computed labels": ComputedLabels,
}


def loader_of(kind, rows):
    values = np.random.default_rng(0).standard_normal((rows, FEATURES), np.float32)
    return DataLoader(kind(values), BATCH_SIZE, shuffle=True)


def epoch(loader):
    deque(loader, maxlen=0)


def first_pass(loader):
    epoch(nbgpu.preload(loader))


def kept_bytes(loader):
    return view_of(loader).feed.store.data.storage.nbytes


def peak_while_preloading(loader):
    """Of NumPy's and Python's memory, which is where the planning happens."""
    tracemalloc.start()
    kept = kept_bytes(nbgpu.preload(loader))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return kept + peak


def main(rows=300_000):
    with Targets() as targets:
        for name, kind in KINDS.items():
            count = rows // {Views: 1, Frames: 10}.get(kind, 3)  # fewer where plain epochs are slow
            plain = loader_of(kind, count)
            fixed = nbgpu.preload(plain)
            runs = {"plain": (epoch, plain), "fixed": (epoch, fixed), "first": (first_pass, plain)}
            seconds = side_by_side({key: partial(*run) for key, run in runs.items()}, rounds=3)
            print(f"\n{name}: a plain epoch of {count:,} rows takes {seconds['plain']:.2f} s")
            targets.check("speed over plain", seconds["plain"] / seconds["fixed"], at_least=5)
            series = count * FEATURES * 4
            targets.check("memory over the series", kept_bytes(fixed) / series, at_most=1.2)
            targets.check("first pass over plain", seconds["first"] / seconds["plain"], at_most=1.5)
        print("\nTen times the rows, in a random split")
        small, large = (loader_of(KINDS["a random split"], n) for n in (rows // 2, 5 * rows))
        both = {"small": small, "large": large}
        seconds = side_by_side({n: partial(first_pass, each) for n, each in both.items()}, rounds=3)
        # The larger series no longer fits in the processor's cache.
        targets.check("first pass", seconds["large"] / seconds["small"], at_most=12)
        peaks = [*map(peak_while_preloading, both.values())]
        targets.check("peak memory", peaks[1] / peaks[0], at_most=10.5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

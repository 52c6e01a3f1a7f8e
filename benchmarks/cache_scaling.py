"""The cache's hit rate, memory and speed, at the usual size and at ten times that.

python -m benchmarks.cache_scaling
"""

import gc
import os
from pathlib import Path

import numpy as np
import psutil
from torch.utils.data import DataLoader, Dataset

import nbgpu
from benchmarks.common import Targets, side_by_side

ITEM_BYTES, USUAL = 40_000, 1500


class Blocks(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(ITEM_BYTES // 4, index, np.int32), index


def memory():
    """PSS of this process and its workers, plus the cache, which is in none of their maps."""
    family = [psutil.Process(), *psutil.Process().children()]
    links = [link for link in Path("/proc/self/fd").iterdir() if os.path.lexists(link)]
    held = [link for link in links if "memfd:nbgpu" in str(link.readlink())]
    pss = sum(process.memory_full_info().pss for process in family)
    return pss + sum(link.stat().st_blocks * 512 for link in held)


def epoch(dataset, workers, measure=False):
    """Checks every item. Gives the memory in use near the end, while the workers still live."""
    loader, used = DataLoader(dataset, 50, shuffle=True, num_workers=workers), 0
    for number, (blocks, indices) in enumerate(loader):
        assert (blocks[:, -1] == indices).all()
        if measure and number == len(loader) - 2:
            used = memory()
    return used


def main():
    with Targets() as targets:
        full = {}
        for length in (USUAL, 10 * USUAL):
            nbytes = length * ITEM_BYTES
            print(f"{length:,} items, {nbytes / 1e6:,.0f} MB")
            half = nbgpu.cache(Blocks(length), ram=nbytes // 2)
            for _ in range(2):
                epoch(half, 2)
            share = half._store.tiers.count("RAM") / length
            targets.check("half the data: hit rate of epoch 2", share, at_least=0.49)
            del half
            gc.collect()
            # A worker costs memory with or without a cache, so the two are compared.
            plain = {workers: epoch(Blocks(length), workers, True) for workers in (1, 4)}
            cached = full[length] = nbgpu.cache(Blocks(length), ram=2 * nbytes)
            epoch(cached, 2)
            used = [epoch(cached, workers, True) for workers in (1, 4, 1)]
            extra = (used[1] - used[0]) - (plain[4] - plain[1])
            targets.check("growth from 1 to 4 workers, over the data", extra / nbytes, at_most=0.1)
            targets.check("growth over epochs, likewise", (used[2] - used[0]) / nbytes, at_most=0.1)
        times = side_by_side({length: lambda d=d: reads(d) for length, d in full.items()})
        print(f"A hit takes {times[USUAL] / USUAL * 1e6:.0f} µs")
        targets.check("a hit at ten times the size", times[10 * USUAL] / times[USUAL], at_most=1.5)


def reads(dataset):
    for index in np.random.default_rng(0).permutation(dataset.length)[:USUAL].tolist():
        dataset[index]


if __name__ == "__main__":
    main()

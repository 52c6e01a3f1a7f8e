"""Workload 4: large photos, with loading and step equally long. A sleep stands in for the GPU."""

import time
from functools import partial

from torch.utils.data import DataLoader

import nbgpu
from benchmarks.common import Targets, side_by_side
from benchmarks.photos import Photos, seconds_per_batch
from nbgpu._machine.devices import resolve_device
from nbgpu._machine.uploads import to_device


def epoch(loader, step, device):
    for batch in loader:
        to_device(batch, device)
        time.sleep(step)


def main():
    device = resolve_device(None)
    plain = DataLoader(Photos(480, size=512), 8, shuffle=True)
    step = seconds_per_batch(plain)
    loaders = {
        "limit": [to_device(batch, device) for batch in plain],
        "DataLoader": plain,
        "prefetch": nbgpu.prefetch(plain),
    }
    with Targets() as targets:
        print(f"A sleep of {step * 1e3:.0f} ms stands in for the GPU's step, as long as a fetch.")
        epochs = {name: partial(epoch, loader, step, device) for name, loader in loaders.items()}
        times = side_by_side(epochs, rounds=3)
        for name, seconds in times.items():
            print(f"{name:12}{seconds:6.2f} s{seconds / times['limit']:6.2f}× the limit")
        targets.check("prefetch over the limit", times["prefetch"] / times["limit"], at_most=1.1)


if __name__ == "__main__":
    main()

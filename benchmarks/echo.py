"""Echoing where loading takes three times as long as a step. A sleep stands in for the GPU."""

import itertools
import statistics
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbgpu
from benchmarks.common import Targets, _idx
from benchmarks.photos import Photos, seconds_per_batch

PASSES = 4
STEP, BATCH, TARGET = 0.005, 64, 0.83


def training_share(loader, step):
    """Of one epoch, from asking for the first batch on."""
    training, started = 0.0, time.perf_counter()
    for _ in loader:
        began = time.perf_counter()
        time.sleep(step)
        training += time.perf_counter() - began
    return training / (time.perf_counter() - started)


class SlowDisk(TensorDataset):
    def __getitem__(self, index):
        if index % BATCH == 0:  # once a batch, on average
            time.sleep(3 * STEP)
        return super().__getitem__(index)


def fashion(prefix):
    x = torch.tensor(_idx(f"{prefix}-images-idx3-ubyte.gz", header=16)).view(-1, 784) / 255
    return x, torch.tensor(_idx(f"{prefix}-labels-idx1-ubyte.gz", header=8)).long()


def time_to_accuracy(loader, valid, seed):
    """Seconds and steps, validation aside. The model's real step is padded to STEP."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    started = time.perf_counter()
    for steps, (x, y) in enumerate(itertools.chain.from_iterable([loader] * 5), 1):
        began = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        time.sleep(max(0, STEP - (time.perf_counter() - began)))
        if steps % 40 == 0:
            paused = time.perf_counter()
            with torch.no_grad():
                if (model(valid[0]).argmax(1) == valid[1]).float().mean() >= TARGET:
                    return paused - started, steps
            started += time.perf_counter() - paused
    raise SystemExit(f"{TARGET:.0%} was not reached")


def main():
    torch.set_num_threads(1)
    with Targets() as targets:
        photos = DataLoader(Photos(768, size=256), 16, shuffle=True)
        step = seconds_per_batch(photos) / 3
        print(f"Photos. A sleep of {step * 1e3:.0f} ms, a third of a fetch, stands in for the GPU.")
        print(f"DataLoader trains {training_share(photos, step):.0%} of the time")
        echoed = nbgpu.echo(photos, passes=PASSES)
        share = statistics.median(training_share(echoed, step) for _ in range(3))
        targets.check("echo's share of time in training", share, at_least=0.9)

        print(f"Fashion-MNIST to {TARGET:.0%}, median of three seeds. Sleeps stand in for a disk")
        print(f"({3 * STEP * 1e3:.0f} ms a batch) and pad each real step to {STEP * 1e3:.0f} ms.")
        plain = DataLoader(SlowDisk(*fashion("train")), BATCH, shuffle=True)
        loaders = {"prefetch": plain, "echo": nbgpu.echo(plain, passes=PASSES)}
        valid = fashion("t10k")
        for name, loader in loaders.items():
            loader = nbgpu.prefetch(loader, device="cpu")
            runs = [time_to_accuracy(loader, valid, seed) for seed in range(3)]
            seconds, steps = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:10}{seconds:6.1f} s{steps:7} steps")


if __name__ == "__main__":
    main()

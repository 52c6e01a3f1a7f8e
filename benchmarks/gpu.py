"""The figures that need a GPU. The data is made up, so that nothing has to be downloaded."""

import statistics
import sys
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbgpu
from benchmarks import monitor
from benchmarks.common import Targets, side_by_side


def epoch(model, batches, device):
    for x, y in batches:
        x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
        nn.functional.cross_entropy(model(x), y).backward()


def compare(model, loaders, device):
    """Each loader's epoch over the limit's, whose batches are on the device already."""
    loaders["limit"] = [(x.to(device), y.to(device)) for x, y in loaders["DataLoader"]]
    times = side_by_side({k: partial(epoch, model, each, device) for k, each in loaders.items()})
    print(", ".join(f"{name} {seconds:.3f} s" for name, seconds in times.items()))
    return {name: seconds / times["limit"] for name, seconds in times.items()}


def watching(device):
    """Steps that are bound by their launches, so that the GPU hides none of the cost."""
    layers = [layer for _ in range(30) for layer in (nn.Linear(64, 64), nn.ReLU())]
    model = nn.Sequential(*layers).to(device)
    batch = torch.rand(32, 64, device=device), torch.arange(32, device=device)
    loader, bare, watched = DataLoader([batch] * 150, batch_size=None), [], []
    run = {"epoch": partial(epoch, model, loader, device)}
    for _ in range(15):
        bare.append(side_by_side(run, 1)["epoch"] / len(loader))
        with nbgpu.watch(show=False):
            watched.append(side_by_side(run, 1)["epoch"] / len(loader))
    added = [100 * (after / before - 1) for before, after in zip(bare, watched, strict=True)]
    low, middle, high = statistics.quantiles(added)
    print(
        f"       watching adds {middle:.1f}% to steps of {statistics.median(bare) * 1e3:.2f} ms "
        f"(quartiles {low:.1f}% and {high:.1f}%)"
    )


def small_images(targets, device, count=60_000):
    """Workload 1's sizes and network."""
    images = torch.randint(256, (count, 784), dtype=torch.uint8) / 255
    plain = DataLoader(TensorDataset(images, torch.arange(count) % 10), 256, shuffle=True)
    model = nn.Sequential(nn.Linear(784, 30), nn.ReLU(), nn.Linear(30, 10)).to(device)
    loaders = {"DataLoader": plain, "preload": nbgpu.preload(plain, device=device)}
    ratios = compare(model, loaders, device)
    targets.check("preload over the limit", ratios["preload"], at_most=1.25)


def large_copies(targets, device, size=512):
    """Workload 4, with batches ready on the host, so that only the copies are left to hide."""
    ready = [(torch.rand(16, 3, size, size), torch.arange(16)) for _ in range(4)] * 16
    plain = DataLoader(ready, batch_size=None)
    body = [layer for _ in range(6) for layer in (nn.Conv2d(64, 64, 3), nn.ReLU())]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(nn.Conv2d(3, 64, 3, 2), *body, *head).to(device)
    loaders = {
        "DataLoader": plain,
        "pinned": DataLoader(ready, batch_size=None, pin_memory=True),
        "prefetch": nbgpu.prefetch(plain, device=device),
    }
    ratios = compare(model, loaders, device)
    targets.check("prefetch over the limit", ratios["prefetch"], at_most=1.1)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        sys.exit()
    with Targets() as targets:
        monitor.per_step(targets)
        watching("cuda")
        small_images(targets, "cuda")
        large_copies(targets, "cuda")

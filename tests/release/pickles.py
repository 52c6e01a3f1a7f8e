"""What the fixes return, as users may have saved it with `torch.save`."""

from functools import partial

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import FakeData

import nbgpu
from tests.feed.helpers import seed

preload = partial(nbgpu.preload, device="cpu")


def rows():
    return TensorDataset(torch.arange(96.0).view(6, 16) / 255, torch.arange(6))


def loader():
    return DataLoader(rows(), 4, shuffle=True)


def pictures(*steps):
    return FakeData(6, (3, 4, 4), transform=transforms.Compose([*steps, transforms.ToTensor()]))


FIXED = {
    "preloaded": lambda: preload(pictures()),
    "preloaded-augmented": lambda: preload(pictures(transforms.RandomHorizontalFlip())),
    "preloaded-ragged": lambda: preload([(torch.arange(n + 1), f"{n}") for n in range(6)]),
    "preloaded-subset": lambda: preload(Subset(preload(rows()), [4, 1])),
    "preloaded-loader": lambda: preload(loader(), batch_transform=tuple),
    "cached": lambda: nbgpu.cache(rows()),
    "cached-loader": lambda: nbgpu.cache(loader()),
    "prefetched": lambda: nbgpu.prefetch(loader(), device="cpu", batch_transform=tuple),
}


def served(fixed):
    """A seeded pass over a loader or a dataset."""
    seed(0)
    return (
        [fixed[i] for i in range(len(fixed))] if hasattr(type(fixed), "__getitem__") else [*fixed]
    )

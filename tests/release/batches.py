"""Seeded loaders under each fix and pair of fixes, and a hash of what they serve."""

import hashlib
from functools import partial
from itertools import permutations

import torch
from fastai.data.core import DataLoaders, TfmdDL
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

import nbgpu
from tests.feed.helpers import Items, seed

FIXES = {
    "preload": partial(nbgpu.preload, device="cpu"),
    "cache": nbgpu.cache,
    "prefetch": partial(nbgpu.prefetch, device="cpu"),
    "echo": partial(nbgpu.echo, passes=2),
    "tune": partial(nbgpu.tune, seconds=0.01),
    "speed_up": nbgpu.speed_up,
}
# These choose workers by the clock, which may change every draw but the first epoch's order.
TIMED = {"tune", "speed_up"}
CHAINS = [(), *((fix,) for fix in FIXES), *permutations([f for f in FIXES if f != "speed_up"], 2)]
CASES = [
    "-".join((framework, data, *chain))
    for framework in ("torch", "fastai")
    for data in ("fixed", "augmented")
    for chain in CHAINS
    if data == "fixed" or not TIMED & {*chain}
]


def pictures(*, augmented):
    random_steps = [transforms.RandomCrop(3), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*(random_steps if augmented else []), transforms.ToTensor()])

    def item(index):
        content = bytes((48 * index + place) % 251 for place in range(48))
        return transform(Image.frombytes("RGB", (4, 4), content)), index

    return Items(item, length=22)


def batch_hash(case):
    """Of the training batches of one of `CASES`."""
    framework, data, *chain = case.split("-")
    seed(0)
    dataset = pictures(augmented=data == "augmented")
    if framework == "torch":
        source = DataLoader(dataset, batch_size=4, shuffle=True)
    else:
        train = TfmdDL(dataset, bs=4, shuffle=True, num_workers=0)
        source = DataLoaders(train, TfmdDL(dataset, bs=4, num_workers=0), device="cpu")
    for fix in chain:
        source = FIXES[fix](source)
    digest = hashlib.sha256()
    for _ in range(1 if TIMED & {*chain} else 2):
        for images, labels in source if framework == "torch" else source.train:
            levels = (images * 255).round().to(torch.uint8)  # the same however a device rounds
            facts = images.dtype, levels.tolist(), labels.dtype, labels.tolist()
            digest.update(repr(facts).encode())
    return digest.hexdigest()[:16]

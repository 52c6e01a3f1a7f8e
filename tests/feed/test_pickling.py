"""A fixed loader can be pickled if the plain one can, as a spawned rank or a checkpoint needs."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import nbgpu
from tests.feed.helpers import assert_same, epochs, write_pictures

FIXES = {
    "preload": nbgpu.preload,
    "cache": nbgpu.cache,
    "cache-gpu": partial(nbgpu.cache, gpu="10MB"),
    "prefetch": nbgpu.prefetch,
    "echo": partial(nbgpu.echo, passes=2),
    "echo-cache-gpu": lambda loader: nbgpu.echo(nbgpu.cache(loader, gpu="10MB"), passes=2),
}


def doubled(items):
    return 2 * torch.stack([image for image, _ in items])


@pytest.mark.parametrize("fix", FIXES.values(), ids=FIXES)
@pytest.mark.parametrize("crop", [transforms.CenterCrop(8), transforms.RandomCrop(8)], ids=repr)
@pytest.mark.parametrize("collate", [None, doubled])
@pytest.mark.filterwarnings("ignore:nbgpu.cache keeps nothing on the GPU")
def test_it_serves_the_same_batches_afterwards(tmp_path, fix, crop, collate):
    write_pictures(tmp_path, 8)
    pictures = datasets.ImageFolder(tmp_path, transforms.Compose([crop, transforms.ToTensor()]))
    fixed = fix(DataLoader(pictures, 4, shuffle=True, collate_fn=collate))
    served = epochs(fixed, 1)
    assert_same(epochs(pickle.loads(pickle.dumps(fixed)), 1), served)


def test_a_shallow_copy_shares_the_gpu_tier():
    cached = nbgpu.cache(DataLoader(torch.ones(8, 2), 4), gpu="1MB")
    list(copy.copy(cached))
    assert repr(cached).splitlines()[2].split()[:3] == ["GPU", "0", "8"]

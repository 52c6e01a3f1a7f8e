"""What the tests of feeding share."""

import random

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from nbgpu._adapters.registry import view_of


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def epochs(loader, count=2, with_seed=0):
    seed(with_seed)
    return [list(loader) for _ in range(count)]


def assert_same(ours, theirs):
    """Independent of nbgpu's own comparison, which is under test too."""
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        ours, theirs = (t.as_subclass(torch.Tensor).cpu() for t in (ours, theirs))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    elif isinstance(ours, np.ndarray | np.generic | Image.Image):
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)
    elif isinstance(ours, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif hasattr(ours, "__dataclass_fields__"):
        assert_same(vars(ours), vars(theirs))
    else:
        assert ours == theirs


class Items(Dataset):
    """`make(index)` as a dataset."""

    def __init__(self, make, length=20):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def pixels(index, shape=(12, 12, 3)):
    return np.random.RandomState(index).randint(0, 256, shape, np.uint8)


def write_pictures(root, count=24, shape=lambda index: (12, 12, 3)):
    """Noise in two class folders. Gives the paths."""
    paths = [root / "ab"[index % 2] / f"{index:03}.png" for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(pixels(index, shape(index))).save(path)
    return paths


def fixes_of(loader):
    return view_of(loader).fixes

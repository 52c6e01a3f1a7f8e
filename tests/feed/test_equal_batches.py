"""Preloaded equals original, over generated items and samplers."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils import data

import nbgpu
from tests.feed.helpers import Items, assert_same, epochs, pixels

pytestmark = pytest.mark.usefixtures("few_rereads")

Pair = namedtuple("Pair", "left right")
LENGTH = 23
REPEATABLE = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],  # it has no state to reset
)


def unit(index):
    return torch.from_numpy(pixels(index, (3, 4, 5))) / 255


# Each strategy below gives a function from an index to a part of that item.
LEAVES = st.sampled_from(
    [
        lambda i: i,
        lambda i: i / 7,
        lambda i: i % 2 == 0,
        lambda i: f"id-{i}",
        lambda i: b"x" * i,
        lambda i: np.float32(i / 3),
        lambda i: np.int16(-i),
        lambda i: np.arange(3) / (i + 1),
        lambda i: pixels(i, (4, 5)),
        lambda i: pixels(i, (4, 5)).astype(np.int64),
        lambda i: torch.tensor(i),
        lambda i: torch.empty(0, 4),
        lambda i: torch.tensor([i, torch.nan, -0.0], dtype=torch.bfloat16),
        lambda i: torch.full((20,), i % 2 == 0),
        unit,
        lambda i: unit(i).permute(2, 1, 0),
        lambda i: (unit(i) - 0.4) / 0.3,
        lambda i: unit(i) + (1e-4 if i == 17 else 0),
        lambda i: i if i != 13 else 0.5,
    ]
)


def container(kind, parts):
    named = {f"k{n}": part for n, part in enumerate(parts)}
    if kind is Pair:
        return lambda i: Pair(parts[0](i), parts[-1](i))
    if kind in (dict, OrderedDict):
        return lambda i: kind((key, part(i)) for key, part in named.items())
    return lambda i: kind(part(i) for part in parts)


KINDS = st.sampled_from([tuple, list, dict, OrderedDict, Pair])
ITEMS = st.recursive(
    LEAVES,
    lambda inner: st.builds(container, KINDS, st.lists(inner, min_size=1, max_size=3)),
    max_leaves=6,
)


class Backwards(data.Sampler):
    def __len__(self):
        return LENGTH

    def __iter__(self):
        return iter(-1 - np.random.permutation(LENGTH) + LENGTH)


ORDERS = st.sampled_from(
    [
        lambda d: {},
        lambda d: {"shuffle": True},
        lambda d: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
        lambda d: {"sampler": data.RandomSampler(d, replacement=True, num_samples=40)},
        lambda d: {"sampler": data.RandomSampler(d, num_samples=9)},
        lambda d: {"sampler": data.WeightedRandomSampler(range(1, LENGTH + 1), 31)},
        lambda d: {"sampler": data.SubsetRandomSampler(np.arange(3, LENGTH, 2))},
        lambda d: {"sampler": data.DistributedSampler(d, num_replicas=3, rank=1)},
        lambda d: {"sampler": [5, 5, 0]},
        lambda d: {"sampler": Backwards()},
    ]
)


@settings(REPEATABLE, max_examples=100)
@given(ITEMS, ORDERS, st.integers(1, 30), st.booleans())
def test_batches_equal_the_originals(make, order, batch_size, drop_last):
    dataset = Items(make, LENGTH)

    def loader():
        return data.DataLoader(dataset, batch_size, drop_last=drop_last, **order(dataset))

    try:
        expected = epochs(loader())
    except (RuntimeError, TypeError):  # torch cannot collate a mixture of types
        return
    preloaded = nbgpu.preload(loader(), device="cpu")
    assert len(preloaded) == len(expected[0])
    assert_same(epochs(preloaded), expected)


@settings(REPEATABLE, max_examples=30)
@given(ITEMS)
def test_items_equal_the_originals(make):
    preloaded = nbgpu.preload(Items(make, LENGTH), device="cpu")
    assert_same(list(preloaded), [make(index) for index in range(LENGTH)])

"""Windows are gathered on the device, from one copy of their series."""

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import nbgpu
from nbgpu._items import changes
from tests.feed.helpers import Items, assert_same, epochs

pytestmark = pytest.mark.gpu
SERIES, COUNT, WINDOW = torch.arange(4000.0).view(1000, 4) / 7, 960, 32


def forecast(i):
    return SERIES[i : i + WINDOW].T, SERIES[i + WINDOW]


def padded_and_labelled(i):
    window = SERIES[max(i - WINDOW, 0) : i]
    window = torch.cat([torch.zeros(WINDOW - i, 4), window]) if i < WINDOW else window
    return window, SERIES[i : i + WINDOW].max()


DATASETS = {
    "evenly spaced": (Items(forecast, COUNT), 2),
    "shuffled": (Subset(Items(forecast, COUNT), [i * 7 % COUNT for i in range(COUNT)]), 4),
    "partly read": (Items(padded_and_labelled, COUNT), 3),
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_field_takes_two_launches_at_most_and_no_samples_are_uploaded(counts, monkeypatch, name):
    monkeypatch.setattr(changes, "_HEAD_START", 0.0)  # no item is read again as an epoch starts
    dataset, launches = DATASETS[name]
    plain, before = DataLoader(dataset, 96, shuffle=True), torch.cuda.memory_allocated()
    fixed = nbgpu.preload(plain)
    assert torch.cuda.memory_allocated() - before < 3 * SERIES.nbytes
    assert_same(epochs(fixed, 1), epochs(plain, 1))
    with counts() as asked:
        assert all(x.is_cuda and y.is_cuda for x, y in fixed)
    assert (asked.launches, asked.syncs, asked.uploads) == (launches * len(plain), 0, 1)
    assert asked.upload_bytes <= 8 * COUNT
    fixed.release()
    assert torch.cuda.memory_allocated() == before


def test_a_series_on_the_gpu_is_gathered_whatever_the_default_device():
    series = SERIES.cuda()
    plain = DataLoader(Items(lambda i: (series[i : i + WINDOW].flip(0), i), COUNT), 96)
    expected, before = epochs(plain, 1), torch.cuda.memory_allocated()
    with torch.device("cuda"):
        fixed = nbgpu.preload(plain)
    assert torch.cuda.memory_allocated() - before < 2 * SERIES.nbytes
    assert_same(epochs(fixed, 1), expected)

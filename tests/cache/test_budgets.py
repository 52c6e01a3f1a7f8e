"""Budgets, hit rates and the GPU tier, which here lives on the CPU."""

import gc
from types import SimpleNamespace
from weakref import WeakSet

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._batches import arrays_in, same
from nbgpu._errors import NbgpuWarning
from nbgpu._machine import host
from nbgpu._stores.cache.options import parse_size
from tests.cache.helpers import Numbers, row, shared_bytes
from tests.feed.helpers import epochs

pytestmark = pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")


@pytest.fixture(autouse=True)
def no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_sizes():
    sizes = ["8GB", "1.5 mb", "2GiB", "512K", "100", 2e9, np.int64(7), 0, "auto"]
    expected = [8 * 10**9, 1_500_000, 2**31, 512_000, 100, 2 * 10**9, 7, 0, None]
    assert [parse_size("ram", size) for size in sizes] == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_half_the_data_hits_half_the_time(workers):
    loader = DataLoader(Numbers(200, width=10_000), 20, shuffle=True, num_workers=workers)
    cached = nbgpu.cache(loader, ram="4MB")
    epochs(cached, 3)
    assert row(cached, "RAM") == (2 * 99, 99)
    assert repr(cached).splitlines() == [
        "Cache of Numbers: 198 hits in 600 reads (33%)",
        "tier         hits       items      size  budget",
        "RAM           198          99      4 MB  4 MB",
    ]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("other", ["GPU", "disk"])
def test_budgets_add_up(workers, other, tmp_path):
    def loader():
        return DataLoader(Numbers(200, width=10_000), 16, shuffle=True, num_workers=workers)

    options = {"gpu": "2MB"} if other == "GPU" else {"folder": tmp_path, "disk": "2MB"}
    cached = nbgpu.cache(loader(), ram="2MB", **options)
    assert same(epochs(cached, 3), epochs(loader(), 3))
    assert row(cached, "RAM") == row(cached, other) == (98, 49)


@pytest.fixture
def small_machine(monkeypatch):
    """20 MB of RAM, of which the caches take what they really hold."""
    gc.collect()
    machine, before = SimpleNamespace(others=0), shared_bytes()
    used = lambda: machine.others + shared_bytes() - before  # noqa: E731
    monkeypatch.setattr(host, "ram", lambda: host.Space(used(), 20_000_000))
    monkeypatch.setattr("nbgpu._stores.cache.room.ram_pool._allowance", 0)
    monkeypatch.setattr("nbgpu._stores.cache.room.ram_pool._files", WeakSet())
    return machine


def fill(count, **options):
    cached = nbgpu.cache(lambda n: np.full(1_000_000, n, np.uint8), **options)
    assert [cached(n)[-1] for n in range(count)] == list(range(count))
    return cached


def test_auto_budgets_share_one_pool(small_machine):
    first, second = fill(9), fill(9)
    assert (row(first, "RAM")[1], row(second, "RAM")[1]) == (9, 4)
    del first
    assert row(fill(30), "RAM")[1] == 9


def test_ranks_each_get_a_part_of_the_pool(small_machine, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert row(fill(9), "RAM")[1] == 6


def test_filling_stops_before_the_machine_is_full(small_machine):
    small_machine.others = 12_000_000
    with pytest.warns(NbgpuWarning, match="stopped filling RAM") as caught:
        cached = fill(30, ram="1TB")
    assert len(caught) == 1
    assert 3 <= row(cached, "RAM")[1] <= 5


def test_a_change_makes_room_in_a_full_cache():
    cached = nbgpu.cache(Numbers(20, width=1000), ram="50kB")
    list(cached)
    cached.width = 1001
    assert [len(item[0]) for _ in range(2) for item in cached] == [1001] * 40
    assert row(cached, "RAM") == (12, 12)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_gpu_tier_survives_breaks_edits_and_changes(workers):
    plain = DataLoader(Numbers(50), 8, shuffle=True, num_workers=workers)
    cached = nbgpu.cache(plain, gpu=30 * 72)
    next(iter(cached))
    for batch, _ in zip(cached, cached, strict=True):
        for array in arrays_in(batch):
            array.zero_()
    assert same(epochs(cached, 2), epochs(plain, 2))
    assert row(cached, "GPU")[1] == 30
    cached.dataset.width = 4
    assert same(epochs(cached, 2), epochs(plain, 2))
    assert row(cached, "GPU")[1] == 50
    cached.release()
    assert row(cached, "GPU") == (0, 0)
    assert same(epochs(cached, 2), epochs(plain, 2))


class Noisy(Numbers):
    def __getitem__(self, index):
        values = torch.full((4,), float(index)).sqrt()
        return values + torch.rand(())


def test_augmented_items_are_not_frozen_on_the_gpu():
    plain = DataLoader(Noisy(20), 8)
    with pytest.warns(NbgpuWarning, match="random steps"):
        cached = nbgpu.cache(plain, gpu="auto")
    assert same(epochs(cached, 3), epochs(plain, 3))
    assert row(cached, "RAM") == (40, 20)

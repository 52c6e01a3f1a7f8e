"""The cache's GPU tier on a real device."""

import pytest
import torch
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._batches import arrays_in, same
from tests.cache.helpers import Numbers, row
from tests.feed.helpers import epochs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("prefetched", [False, True])
def test_batches_are_joined_on_the_device(workers, prefetched):
    plain = DataLoader(Numbers(100), 16, shuffle=True, num_workers=workers, pin_memory=True)
    cached = nbgpu.cache(plain, gpu=50 * 72)
    served = epochs(nbgpu.prefetch(cached) if prefetched else cached, 3)
    assert all(array.is_cuda for array in arrays_in(served))
    for ours, theirs in zip(sum(served, []), sum(epochs(plain, 3), []), strict=True):  # noqa: RUF017
        assert same(ours[:2], theirs[:2])
        assert list(ours[2]) == list(theirs[2])
    assert row(cached, "GPU") == row(cached, "RAM") == (100, 50)


def test_the_budget_holds_and_release_gives_it_back():
    before = torch.cuda.memory_allocated()
    cached = nbgpu.cache(DataLoader(Numbers(100, width=100_000), 10), gpu="20MB")
    assert sum(len(batch[1]) for batch in cached) == 100
    assert 19e6 < torch.cuda.memory_allocated() - before < 22e6
    cached.release()
    assert torch.cuda.memory_allocated() == before


def test_forked_workers_fill_after_cuda_has_started():
    torch.rand(1, device="cuda")
    cached = nbgpu.cache(DataLoader(Numbers(40), 8, num_workers=2))
    epochs(cached, 2)
    assert row(cached, "RAM") == (40, 40)


def test_a_function_may_return_tensors_on_the_device():
    cached = nbgpu.cache(lambda n: torch.full((3,), n, device="cuda"))
    assert [(cached(2).is_cuda, cached(2).tolist()) for _ in range(2)] == [(True, [2, 2, 2])] * 2

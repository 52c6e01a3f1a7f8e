"""`preload(shrink=n)` on a card."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms as T

import nbgpu
from tests.feed.helpers import Items
from tests.feed.test_shrink import NOISE, gap, photo, small

pytestmark = pytest.mark.gpu


def test_photos_from_workers_are_kept_small_on_the_card(monkeypatch, few_rereads):
    monkeypatch.setattr("nbgpu._stores.preload.filling.workers_for", lambda probe, seconds: 2)
    steps = T.Compose([T.RandomResizedCrop(16), T.ToTensor()])
    loader = nbgpu.preload(DataLoader(Items(lambda i: steps(photo(i % 6)), 60), 6), shrink=24)
    batch, (stored,) = next(iter(loader)), loader.dataset._store.data.storage.tensors
    assert (batch.is_cuda, batch.shape) == (True, (6, 3, 16, 16))
    assert (stored.is_cuda, stored.nbytes) == (True, 60 * 24 * 32 * 3)


def test_images_that_are_on_the_card_already_are_shrunk_there(few_rereads):
    images = torch.tensor(NOISE).permute(0, 3, 1, 2).cuda()
    (stored,) = nbgpu.preload(TensorDataset(images), shrink=24).tensors
    assert gap(stored[4].permute(1, 2, 0).cpu(), small(4)) <= 1

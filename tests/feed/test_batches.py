"""Batches that are more than tuples of dense tensors."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._batches import same
from nbgpu._feed.ahead.upload import receive
from nbgpu._sources.deferring import Deferred
from tests.feed.helpers import Items, assert_same, pixels


def packed_loader():
    return DataLoader(Items(lambda i: torch.ones(20 - i)), 4, collate_fn=pack_sequence)


def test_a_preloaded_packed_sequence_keeps_its_sizes_on_the_host():
    batch = next(iter(nbgpu.preload(packed_loader(), device="meta")))
    assert (batch.data.device.type, batch.batch_sizes.device.type) == ("meta", "cpu")


def test_strings_are_gathered_without_reading_from_the_device():
    named = DataLoader(Items(lambda i: (torch.ones(2), str(i))), 8)
    batches = list(nbgpu.preload(named, device="meta", freeze=True))  # which cannot be read
    assert all(x.is_meta for x, _ in batches)
    assert [names for _, names in batches] == [names for _, names in named]


def test_a_collate_fn_that_uses_a_device_gets_no_workers_unasked(monkeypatch):
    monkeypatch.setattr("nbgpu._feed.resident.usable_cores", lambda: 3)

    def noisy(index):
        values = torch.from_numpy(pixels(index)).float().sqrt()
        return values + torch.rand(())

    dataset = nbgpu.preload(Items(noisy), device="cpu")
    assert dataset.loader(4, collate_fn=torch.stack).num_workers == 2
    assert dataset.loader(4, collate_fn=lambda x: torch.stack(x).to("meta")).num_workers == 0


def test_an_echoed_packed_sequence_is_safe_to_edit():
    for batch in nbgpu.echo(list(packed_loader()), passes=3):
        assert batch.data.all()
        batch.data.zero_()


def test_sparse_items_are_preloaded_and_tuned():
    loader = DataLoader(Items(lambda i: torch.eye(20)[i].to_sparse()), 4, collate_fn=torch.stack)
    for fixed in (nbgpu.preload(loader, device="cpu"), nbgpu.tune(loader, seconds=0.1)):
        assert_same(torch.cat([batch.to_dense() for batch in fixed]), torch.eye(20))


def test_a_batch_sampler_may_be_an_array():
    loader = DataLoader(range(6), batch_sampler=np.arange(6).reshape(2, 3))
    assert [batch.tolist() for batch in nbgpu.preload(loader)] == [[0, 1, 2], [3, 4, 5]]


def test_objects_with_slots_are_compared_by_their_contents():
    """Or a cache takes an item for random whenever the loop draws while a thread makes it."""
    first, equal, other = (Deferred(None, 0, torch.tensor([n])) for n in (1, 1, 2))
    assert (same(first, equal), same(first, other)) == (True, False)


def test_conjugate_views_are_kept():
    items = Items(lambda i: torch.full((i + 1,), 1j).conj())
    assert_same(nbgpu.preload(items, device="cpu")[3], items[3].resolve_conj())


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_a_copy_is_handed_to_the_loops_stream_however_its_device_is_named(device, monkeypatch):
    """fastai's `dls.to("cuda")` leaves a device with no index."""
    with FakeTensorMode():
        x = torch.empty(2, device="cuda:0")
    seen = []
    x.record_stream, x.to = seen.append, lambda _: x
    monkeypatch.setattr(torch.cuda, "current_stream", lambda d: SimpleNamespace(device=d))
    assert receive([x], torch.device(device))[0] is x
    assert [stream.device for stream in seen] == [x.device]

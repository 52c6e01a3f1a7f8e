"""Batches that are more than tuples of dense tensors."""

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._batches import same
from nbgpu._items.split.deferring import Deferred
from tests.feed.helpers import Items, assert_same


def packed_loader():
    return DataLoader(Items(lambda i: torch.ones(20 - i)), 4, collate_fn=pack_sequence)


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

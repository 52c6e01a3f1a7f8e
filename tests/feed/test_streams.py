"""Streams: one pass is kept, if it ends, fits, and is what every pass would be."""

import itertools
import multiprocessing
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import nbgpu
from nbgpu._adapters import streams as adapter
from nbgpu._adapters.registry import view_of
from nbgpu._errors import NbgpuWarning
from nbgpu._items import streams
from nbgpu._stores.budget import Budget
from tests.feed.helpers import assert_same, epochs
from tests.feed.text import pad


class Of(IterableDataset):
    """`make(self)` as a stream."""

    epoch = passes = 0

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        self.passes += 1
        return iter(self.make(self))


class Shards(IterableDataset):
    count, offset = 23, 0

    def __iter__(self):
        worker = get_worker_info()
        numbers = range(self.count)
        for n in (numbers[:5], numbers[5:])[worker.id] if worker else numbers:
            yield self.item(n + self.offset)

    def item(self, n):
        return torch.full((3,), n / 2), n


class Sentences(Shards):
    def item(self, n):
        return torch.arange(1, 2 + n % 7), n


def shift(worker):
    get_worker_info().dataset.offset = 100 * worker


def one_buffer(_):
    buffer = np.zeros(2)
    return (np.add(buffer, 1, out=buffer) for _ in range(5))


LOADERS = {
    "in this process": lambda: DataLoader(Shards(), 4),
    "each worker's short batch": lambda: DataLoader(Shards(), 4, num_workers=2),
    "dropped": lambda: DataLoader(Shards(), 4, num_workers=2, drop_last=True),
    "worker_init_fn": lambda: DataLoader(Shards(), 4, num_workers=2, worker_init_fn=shift),
    "persistent": lambda: DataLoader(Shards(), 4, num_workers=2, persistent_workers=True),
    "padded": lambda: DataLoader(Sentences(), 4, num_workers=2, collate_fn=pad),
    "random collation": lambda: DataLoader(Shards(), 4, collate_fn=lambda _: torch.rand(1)),
    "whole batches": lambda: DataLoader(Of(lambda _: torch.arange(10).split(4)), None),
    "a seeded shuffle": lambda: DataLoader(Of(lambda _: random.Random(0).sample(range(9), 9)), 4),
    "one buffer for all items": lambda: DataLoader(Of(one_buffer), 2),
    "empty": lambda: DataLoader(Of(lambda _: ()), 4),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_preloaded_stream_gives_the_loaders_own_batches_and_draws(name):
    loader = nbgpu.preload(LOADERS[name](), device="cpu")
    ours = epochs(loader), torch.rand(1)
    theirs = epochs(LOADERS[name]()), torch.rand(1)
    assert_same(ours, theirs)
    assert len(loader) == len(theirs[0][0])
    assert nbgpu.preload(loader) is loader


def test_batches_are_gathered_and_no_worker_is_left():
    before = set(multiprocessing.active_children())
    for name in ("persistent", "padded"):
        loader = nbgpu.preload(LOADERS[name](), device="cpu")
        assert view_of(loader).gathers
        assert_same(epochs(pickle.loads(pickle.dumps(loader))), epochs(loader))
    assert set(multiprocessing.active_children()) <= before


def test_a_bare_stream_becomes_a_dataset_that_can_be_shuffled():
    dataset = nbgpu.preload(stream := Of(one_buffer), device="cpu")
    assert [item[0] for item in dataset] == [1, 2, 3, 4, 5]
    assert sorted(next(iter(dataset.loader(5, shuffle=True)))[:, 0].tolist()) == [1, 2, 3, 4, 5]
    assert stream.passes == 0


def test_a_memo_of_numbers_is_no_count_of_passes():
    stream = Of(lambda stream: [stream.ids.setdefault(word, len(stream.ids)) for word in "abac"])
    stream.ids = {}
    assert list(nbgpu.preload(stream, device="cpu")) == [0, 1, 0, 2]


def held(values):
    return Of(lambda _: values)


DIFFERING = {
    "a shuffle": lambda: Of(lambda _: random.sample(range(9), 9)),
    "a late draw": lambda: Of(lambda _: (n + (n == 700 and random.random()) for n in range(701))),
    "an unseeded generator": lambda: Of(lambda _: np.random.default_rng().random(9)),
    "a count of passes": lambda: Of(lambda stream: [stream.passes % 2] * 9),
    "a count that shows late": lambda: Of(lambda stream: [stream.passes // 5] * 9),
    "a generator": lambda: held(n for n in range(9)),
}


@pytest.mark.parametrize("name", DIFFERING)
def test_a_stream_that_differs_is_refused_or_frozen_on_request(name):
    plain = DataLoader(DIFFERING[name](), 4)
    with pytest.raises(nbgpu.NbgpuError, match=r"(?s)differs from pass to pass.*freeze=True"):
        nbgpu.preload(plain)
    first, second = epochs(nbgpu.preload(plain, freeze=True))
    assert len(first) >= 3
    assert_same(first, second)


@pytest.mark.parametrize("make", [lambda _: [torch.rand(1)], lambda _: [get_worker_info().seed]])
def test_so_is_one_that_differs_in_its_workers(make):
    with pytest.raises(nbgpu.NbgpuError, match=r"from pass to pass: it [a-z ,]+\. Ways out"):
        nbgpu.preload(DataLoader(Of(make), num_workers=1))


def test_a_refusal_uses_up_neither_a_generator_nor_an_open_file(tmp_path):
    (path := tmp_path / "lines").write_text("a\nb\n")
    with path.open() as file:
        for stream, values in [(held(file), ["a\n", "b\n"]), ((n for n in (1, 2)), [1, 2])]:
            with pytest.raises(nbgpu.NbgpuError, match="used up"):
                nbgpu.preload(stream)
            assert list(nbgpu.preload(stream, freeze=True, device="cpu")) == values


class ForEver(IterableDataset):
    def __iter__(self):
        while True:
            yield 1


class Vast(Of):
    def __len__(self):
        return 10**13


def test_a_stream_that_does_not_end_or_fit_is_refused(monkeypatch):
    with pytest.raises(nbgpu.NbgpuError, match=r"never ends.*islice"):
        nbgpu.preload(ForEver())
    with pytest.raises(nbgpu.NbgpuError, match="will not fit"):
        nbgpu.preload(Vast(lambda _: itertools.count()))
    monkeypatch.setattr(adapter, "budget_on", lambda _: Budget(10**6, 10**6))
    with pytest.raises(nbgpu.NbgpuError, match="will not fit"):
        nbgpu.preload(Of(lambda _: itertools.repeat(torch.ones(1000))))
    with pytest.raises(nbgpu.NbgpuError, match=r"will not fit.*islice"):
        nbgpu.preload(DataLoader(Of(lambda _: itertools.count()), 512, num_workers=1))


def test_only_a_stream_of_known_length_is_read_for_long(monkeypatch):
    class Roughly(Of):
        def __len__(self):
            return 30

    monkeypatch.setattr(streams, "_PATIENCE_SECONDS", 0)
    with pytest.raises(nbgpu.NbgpuError, match=r"has not ended.*__len__"):
        nbgpu.preload(Of(lambda _: itertools.count()))
    assert list(nbgpu.preload(Roughly(lambda _: iter(range(40))), device="cpu")) == [*range(40)]


def test_items_that_are_packed_in_either_way_may_alternate():
    ids = torch.arange(6)
    items = [(ids[::2], "a"), (ids, torch.ones(2)), ("b" * 70_000, np.ones(2)), (ids[:0], ids[3])]
    assert_same(list(nbgpu.preload(held(items * 2), device="cpu")), items * 2)


def test_a_stream_that_fails_is_named():
    with pytest.raises(nbgpu.NbgpuError, match="Of cannot be read: ZeroDivisionError"):
        nbgpu.preload(Of(lambda _: (1 / n for n in (1, 0))))


def test_later_changes_are_followed(tmp_path):
    class Lines(IterableDataset):
        def __iter__(self):
            with self.path.open() as file:
                yield from (int(line) + self.epoch for line in file)

        def set_epoch(self, epoch):
            self.epoch = epoch

    stream = Lines()
    stream.path, stream.epoch = tmp_path / "lines", 0
    stream.path.write_text("1\n2\n3\n")
    loader = nbgpu.preload(plain := DataLoader(stream, 2), device="cpu")
    for change in (loader.dataset.set_epoch, lambda _: stream.path.write_text("1\n2\n3\n4\n5\n")):
        change(1)
        with pytest.warns(NbgpuWarning, match="read again"):
            assert_same(epochs(loader), epochs(plain))
    plain.collate_fn = sum
    assert list(loader) == [5, 9, 6]


def test_the_net_meets_a_change_that_no_object_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(adapter.Allowance, "is_left", lambda _: True)
    (tmp_path / "text").write_text("abc")
    loader = nbgpu.preload(DataLoader(Of(lambda _: (tmp_path / "text").read_text()), 3))
    (tmp_path / "text").write_text("xyz")
    with pytest.warns(NbgpuWarning, match="first batch"):
        assert list(loader) == [["x", "y", "z"]]


def test_none_is_a_change_unless_it_frees_what_the_stream_reads():
    stream = Of(lambda stream: stream.values[: stream.limit])
    stream.values, stream.limit = [1, 2, 3], 2
    loader = nbgpu.preload(DataLoader(stream, 4), device="cpu")
    stream.limit = None
    with pytest.warns(NbgpuWarning, match="limit has changed"):
        assert next(iter(loader)).tolist() == [1, 2, 3]
    stream.values = None
    assert next(iter(loader)).tolist() == [1, 2, 3]

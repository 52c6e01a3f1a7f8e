import gc
import itertools
import pickle
import random
import signal
import sqlite3
import threading
import time
import traceback
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
)

import nbgpu
from nbgpu._errors import NbgpuWarning
from tests.feed.helpers import Items, assert_same, epochs, seed
from tests.feed.leaks import assert_stopped, running

pytestmark = [
    pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning"),
    pytest.mark.usefixtures("nothing_is_left_running"),
]


def prefetch(loader, **options):
    return nbgpu.prefetch(loader, **{"device": "cpu", **options})


def numbers(length=23):
    return TensorDataset(torch.arange(length * 4.0).view(length, 4) / 50, torch.arange(length) % 2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "drop_last": True},
        {"shuffle": True, "num_workers": 2},
        {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"sampler": WeightedRandomSampler([1.0] * 23, 40)},
        {"batch_size": None},
        {"batch_size": 100},
    ],
    ids=lambda options: "-".join(options),
)
def test_batches_are_the_loaders_own(options):
    plain, inner = (DataLoader(numbers(), **{"batch_size": 4, **options}) for _ in range(2))
    loader = prefetch(inner)
    assert_same(epochs(loader), epochs(plain))
    assert (len(loader), loader.batch_size) == (len(plain), plain.batch_size)
    assert loader.dataset is inner.dataset
    assert loader.sampler is inner.sampler
    assert loader.drop_last == plain.drop_last


def test_empty_loaders_streams_and_plain_iterables():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(7))

    assert list(prefetch(DataLoader([]))) == []
    assert list(prefetch([None, 0, (), "a"])) == [None, 0, (), "a"]
    assert list(prefetch(i * i for i in range(5))) == [0, 1, 4, 9, 16]
    stream = prefetch(DataLoader(Stream(), 3))
    assert [batch.tolist() for batch in stream] == [[0, 1, 2], [3, 4, 5], [6]]
    with pytest.raises(TypeError):
        len(stream)


@pytest.mark.parametrize("draws", [False, True])
def test_the_next_batch_is_fetched_during_a_step_and_no_further_than_two(draws):
    read = [threading.Event() for _ in range(12)]
    draw = torch.rand if draws else torch.ones
    dataset = Items(lambda i: (read[i].set(), draw(1))[1], 12)
    for step, _ in enumerate(prefetch(DataLoader(dataset))):
        if 2 * draws <= step < 8:
            assert read[step + 2].wait(10)
            assert not read[step + 3].wait(0.02)


def trained(loader):
    seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for x, y in loader:
            time.sleep(0.001)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return list(model.state_dict().values())


def noisy(index):
    return torch.rand(4) + random.random() + np.random.rand(), index % 2


def noisy_late(index):
    return torch.rand(4) if index > 14 else torch.ones(4), index % 2


@pytest.mark.parametrize("make", [noisy, noisy_late])
def test_dropout_over_a_random_dataset_trains_exactly_as_without(make):
    loader = DataLoader(Items(make, 32), 4, shuffle=make is noisy)
    with pytest.warns(NbgpuWarning, match="same random generator"):
        weights = trained(prefetch(loader))
    assert_same(weights, trained(loader))


@pytest.mark.parametrize(("dataset", "workers"), [(numbers(), 0), (Items(noisy), 1)])
def test_dropout_needs_no_taking_turns_where_nothing_is_shared(dataset, workers):
    loader = DataLoader(dataset, 4, shuffle=True, num_workers=workers)
    assert_same(trained(prefetch(loader)), trained(loader))


def test_a_random_dataset_gives_the_same_draws_from_the_thread():
    loader = DataLoader(Items(noisy, 40), 4, shuffle=True)
    assert_same(epochs(prefetch(loader)), epochs(loader))


def test_the_streams_after_a_break_do_not_depend_on_timing():
    def after_break(pause):
        seed(0)
        slow = Items(lambda i: (time.sleep(0.002), torch.rand(1))[1], 40)
        for step, _ in enumerate(prefetch(DataLoader(slow, 2))):
            if step == 5:
                time.sleep(pause)
                break
        return torch.rand(1)

    assert after_break(0) == after_break(0.1)


def test_a_random_batch_transform_draws_as_in_a_plain_loop():
    def jitter(batch):
        return batch[0] + torch.rand(1), batch[1]

    class Plain:
        def __iter__(self):
            return map(jitter, loader)

    loader = DataLoader(numbers(), 4, shuffle=True)
    assert_same(trained(prefetch(loader, batch_transform=jitter)), trained(Plain()))


@pytest.mark.parametrize("bad", [0, 9])
@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_arrives_in_its_place_with_its_traceback(bad, workers):
    def read_photo(index):
        if index == bad:
            raise OSError("truncated")
        return index

    seen, before = [], running()
    with pytest.raises(OSError, match="truncated") as caught:
        seen.extend(map(int, prefetch(DataLoader(Items(read_photo), num_workers=workers))))
    assert seen == list(range(bad))
    assert "read_photo" in "".join(traceback.format_exception(caught.value))
    assert_stopped(before)  # though the traceback is still held


@pytest.mark.parametrize("workers", [0, 2])
def test_break_and_peeking_leave_nothing_behind(workers):
    loader, before, batches = prefetch(DataLoader(numbers(), num_workers=workers)), running(), []
    gc.disable()
    try:
        for _ in range(3):
            batches.append(weakref.ref(next(iter(loader))[0]))
            batches += [weakref.ref(x) for x, _ in itertools.islice(loader, 5)]
            iter(loader)
        assert_stopped(before)
        assert not any(batch() is not None for batch in batches)
    finally:
        gc.enable()
    assert len(list(loader)) == 23


def test_two_loaders_side_by_side_draw_as_without():
    first, second = (DataLoader(numbers(), 4, shuffle=True) for _ in range(2))
    seed(0)
    expected = list(zip(first, second, strict=True))
    seed(0)
    assert_same(list(zip(prefetch(first), second, strict=True)), expected)


def test_dropping_an_unused_iterator_never_repeats_the_draws_made_since():
    unused = iter(prefetch(DataLoader(numbers(), 4, shuffle=True)))
    torch.rand(1)
    state = torch.get_rng_state()
    del unused
    assert torch.equal(torch.get_rng_state(), state)


def test_a_kept_iterator_has_no_thread_and_can_go_on():
    before, batches = running(), iter(prefetch(range(9)))
    assert next(batches) == 0
    assert_stopped(before)
    assert list(batches) == list(range(1, 9))


def test_passes_do_not_disturb_each_other():
    slow = Items(lambda i: (time.sleep(0.005), i)[1], 12)
    loader = prefetch(DataLoader(slow, num_workers=1, persistent_workers=True))
    kept = iter(loader)
    next(kept)
    assert list(map(int, loader)) == list(range(12))
    loader = prefetch(DataLoader(slow))
    assert [(int(a), int(b)) for a, b in zip(loader, loader, strict=True)] == [
        (i, i) for i in range(12)
    ]


def test_an_interrupt_is_not_held_up_by_a_stuck_fetch():
    freed, main = threading.Event(), threading.get_ident()

    def stuck():
        yield 0
        signal.pthread_kill(main, signal.SIGINT)
        freed.wait(60)
        yield 1

    with pytest.raises(KeyboardInterrupt):
        list(prefetch(stuck()))
    assert any(thread.name == "nbgpu-fetch" for thread in threading.enumerate())
    freed.set()


def test_what_belongs_to_the_training_thread_still_works():
    database = sqlite3.connect(":memory:")
    rows = Items(lambda i: database.execute("select ?", (i,)).fetchone()[0], 8)
    assert list(map(int, prefetch(DataLoader(rows)))) == list(range(8))
    database.close()
    encoder = nn.Linear(1, 1)
    with torch.no_grad():
        encoded = list(prefetch(encoder(torch.ones(1)) for _ in range(6)))
    assert not any(batch.requires_grad for batch in encoded)


def test_running_the_cell_again_replaces_the_transform():
    loader = prefetch([torch.ones(1)], batch_transform=torch.neg)
    assert list(prefetch(loader, batch_transform=torch.neg)) == [-1]
    assert list(pickle.loads(pickle.dumps(prefetch(loader)))) == [-1]


def test_set_epoch_reaches_the_sampler():
    sampler = DistributedSampler(range(20), num_replicas=2, rank=1)
    loader = prefetch(DataLoader(range(20), 5, sampler=sampler))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        assert torch.cat(list(loader)).tolist() == list(sampler)


def test_over_preloaded_data():
    plain = DataLoader(numbers(), 4, shuffle=True)
    assert_same(trained(prefetch(nbgpu.preload(plain, device="cpu"))), trained(plain))


def test_a_watch_counts_each_batch_once():
    with nbgpu.watch(show=False) as run:
        trained(prefetch(DataLoader(numbers(), 4)))
    assert (run.steps, run.samples) == (12, 46)


@pytest.mark.parametrize("source", [numbers(), torch.ones(3), "train", 3, None, {"train": []}])
def test_what_is_no_loader_is_refused(source):
    with pytest.raises(nbgpu.NbgpuError, match="DataLoader"):
        nbgpu.prefetch(source)


def test_bad_options_are_refused():
    with pytest.raises(nbgpu.NbgpuError, match="batch_transform"):
        prefetch([], batch_transform=[torch.neg])
    with pytest.raises(nbgpu.NbgpuError, match="device"):
        prefetch([], device="abacus")


def test_dropping_an_unused_pass_leaves_a_later_one_its_persistent_workers():
    loader = prefetch(DataLoader(range(40), 4, num_workers=1, persistent_workers=True))
    unused, batches = iter(loader), iter(loader)
    del unused
    assert len(list(batches)) == len(list(loader)) == 10

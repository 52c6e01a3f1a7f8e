"""What has to change from epoch to epoch is never frozen, however it hides."""

import itertools
import os
import random
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import nbgpu
from nbgpu._fixes.tuning.trials import Trials
from tests.feed.helpers import Items, assert_same, epochs

pytestmark = pytest.mark.usefixtures("few_rereads")
keeping = pytest.mark.parametrize(
    "fix", [partial(nbgpu.preload, device="cpu"), nbgpu.cache], ids=["preload", "cache"]
)
CALLS = 0


def by_worker(index):
    info = get_worker_info()
    return np.random.default_rng([info.seed if info else 0, index]).random()


def by_initial_seed(index):
    return np.random.default_rng([torch.initial_seed(), index]).random()


def by_clock(index):
    return random.Random(int(time.time()) + index).random()


def by_global_count(index):
    global CALLS
    CALLS += 1
    return CALLS // 5000


class Warmup(Items):
    seen = 0

    def __getitem__(self, index):
        self.seen += 1
        return float(self.seen > 30 * len(self))


class Visits(Items):
    def __init__(self):
        super().__init__(None)
        self.visits = np.zeros(20, int)

    def __getitem__(self, index):
        self.visits[index] += 1
        return self.visits[index] // 50


def by_iterator():
    partners = itertools.cycle(range(7))
    return Items(lambda index: next(partners))


HIDDEN = {
    "worker": (lambda: Items(by_worker), "the worker that makes them"),
    "initial seed": (lambda: Items(by_initial_seed), "differs between readings"),
    "clock": (lambda: Items(by_clock), "the clock|differs between readings"),
    "global count": (lambda: Items(by_global_count), "how many items have been read"),
    "count": (lambda: Warmup(None), "how many items have been read"),
    "count for each item": (Visits, "how many items have been read"),
    "iterator": (by_iterator, "from an iterator"),
}


@keeping
@pytest.mark.parametrize("kind", HIDDEN)
def test_it_is_refused_with_its_cause(fix, kind):
    make, cause = HIDDEN[kind]
    with pytest.raises(nbgpu.NbgpuError, match=cause):
        fix(DataLoader(make(), 4, num_workers=1))
    assert CALLS == 0


@keeping
def test_counting_and_timing_that_alter_no_item_are_accepted(fix):
    class Reporting(Items):
        reads = seconds = 0

        def __getitem__(self, index):
            started = time.time()
            self.reads += 1
            if self.reads % 1000 == 0:
                print(self.reads, get_worker_info())
            self.seconds += time.time() - started
            return index

    assert torch.cat(list(fix(DataLoader(Reporting(None), 4, num_workers=1)))).tolist() == [
        *range(20)
    ]


class Offset(Items):
    offset = 0

    def __getitem__(self, index):
        return index + self.offset


def set_offset(worker):
    get_worker_info().dataset.offset = 5


def test_what_worker_init_fn_sets_is_kept_or_refused():
    plain = DataLoader(Offset(None), 4, num_workers=1, worker_init_fn=set_offset)
    assert_same(epochs(nbgpu.cache(plain)), epochs(plain))
    with pytest.raises(nbgpu.NbgpuError, match="worker_init_fn"):
        nbgpu.preload(plain)


def test_what_worker_init_fn_sets_is_no_excuse_for_items_that_go_by_their_worker():
    class Both(Offset):
        def __getitem__(self, index):
            return self.offset + by_worker(index)

    with pytest.raises(nbgpu.NbgpuError, match="depend on the worker"):
        nbgpu.cache(DataLoader(Both(None), 4, num_workers=2, worker_init_fn=set_offset))


@keeping
def test_a_worker_init_fn_that_seeds_is_run(fix):
    class Noisy(Items):
        def __getitem__(self, index):
            x = np.full(2, float(index))
            return x + self.rng.random()

    def seed(worker):
        info = get_worker_info()
        assert type(info.dataset).__name__.endswith(("Noisy", "Dataset"))
        info.dataset.rng = np.random.default_rng(info.seed)

    dataset = Noisy(None)
    dataset.rng = np.random.default_rng(0)
    plain = DataLoader(dataset, 4, num_workers=2, worker_init_fn=seed)
    assert_same(epochs(fix(plain)), epochs(plain))


@pytest.mark.parametrize(
    ("make", "workers"),
    [
        (lambda: Warmup(None), 0),
        (by_iterator, 0),
        (lambda: Items(by_worker), 1),
        (lambda: Items(by_initial_seed), 1),
    ],
)
def test_tune_keeps_the_workers_that_items_depend_on(make, workers, monkeypatch):
    cost = lambda _, s, __: 9 - min(4, s.num_workers) - s.persistent_workers  # noqa: E731
    monkeypatch.setattr(Trials, "epoch_seconds", cost)
    tuned = nbgpu.tune(DataLoader(make(), 4, num_workers=workers))
    assert (tuned.num_workers, tuned.persistent_workers) == (workers, False)


def test_tune_takes_nothing_from_an_iterator_that_only_workers_read():
    numbers = itertools.count()
    nbgpu.tune(DataLoader(Items(lambda _: next(numbers)), 4, num_workers=1), seconds=0.1)
    assert next(numbers) == 0


def test_a_cached_function_that_goes_by_a_seed_or_a_count_is_stopped():
    by_seed = nbgpu.cache(by_initial_seed)
    torch.manual_seed(1)
    assert by_seed(0) == by_seed(0)
    torch.manual_seed(2)
    with pytest.raises(nbgpu.NbgpuError, match="a worker's seed"):
        by_seed(0)
    ticks = [0]

    @nbgpu.cache
    def counted(index):
        ticks[0] += 1
        return index + ticks[0]

    with pytest.raises(nbgpu.NbgpuError, match="count of calls"):
        [counted(index) for index in range(3)]


def test_a_cached_function_that_goes_by_its_process_is_stopped():
    by_process = nbgpu.cache(lambda index: index + os.getpid())
    assert by_process(0) == os.getpid()
    with pytest.raises(nbgpu.NbgpuError, match="a worker's seed"):
        list(DataLoader(Items(by_process), num_workers=1))


@pytest.mark.filterwarnings("ignore::nbgpu._errors.NbgpuWarning")
def test_a_rare_coin_is_not_frozen_on_another_thread():
    seen, rare = [], range(7, 1000, 50)
    coins = nbgpu.cache(Items(lambda i: i in rare and random.random() < 0.5, 1000))
    thread = threading.Thread(
        target=lambda: seen.extend({coins[i] for _ in range(40)} for i in rare)
    )
    thread.start()
    thread.join()
    assert seen == [{False, True}] * 20


def test_the_refusal_names_the_line_that_draws_and_not_one_that_it_calls():
    class Retrying(Items):
        def __getitem__(self, index):
            return self[random.randrange(1, len(self))] if index == 0 else index

    with pytest.raises(nbgpu.NbgpuError, match="randrange"):
        nbgpu.preload(Retrying(None))

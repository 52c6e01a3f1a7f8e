import gc
import itertools
import math
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

import nbgpu
from nbgpu._errors import NbgpuWarning
from nbgpu._fixes.tune import tuned
from nbgpu._fixes.tuning import choices, search
from nbgpu._fixes.tuning.trials import Trials
from nbgpu._items.workers import WorkerSettings
from nbgpu._machine.host import Space
from tests.feed.helpers import Items, assert_same, epochs, fixes_of, seed
from tests.feed.leaks import assert_stopped, running

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.usefixtures("nothing_is_left_running"),
]


@pytest.fixture
def costs(monkeypatch):
    """Puts a function of the setting in place of the trials, on a machine with four cores."""

    def install(cost):
        tried = []

        def epoch_seconds(trials, setting, seconds):
            trials.batch_bytes = 1e6
            tried.append(setting)
            return cost(setting)

        monkeypatch.setattr(Trials, "epoch_seconds", epoch_seconds)
        monkeypatch.setattr(search, "usable_cores", lambda: 4)
        return tried

    return install


def more_is_better(setting):
    return 1 / min(2, setting.num_workers + 0.1) + 0.2 * (not setting.persistent_workers)


def blocked(index):
    time.sleep(0.02)
    return index


def test_blocked_reads_get_workers_and_the_same_batches(capsys):
    plain = DataLoader(Items(blocked, 64), 2, shuffle=True)
    before = running()
    loader = nbgpu.tune(plain, seconds=3)
    assert_stopped(before)
    assert isinstance(loader, DataLoader)
    assert loader.num_workers >= 2
    assert plain.num_workers == 0
    assert (loader.batch_size, loader.sampler, len(loader)) == (2, plain.sampler, 32)
    assert_same(epochs(loader, 1), epochs(plain, 1))
    table = capsys.readouterr().out
    assert all(word in table for word in ("yours", "chosen", f"num_workers={loader.num_workers}"))


def test_rows_in_memory_lose_their_workers_in_silence(capsys):
    loader = tuned(DataLoader(torch.zeros(64, 4), 2, num_workers=4, timeout=9), 30)
    assert (loader.num_workers, loader.prefetch_factor, len(list(loader))) == (0, None, 32)
    assert capsys.readouterr() == ("", "")


def test_trials_leave_no_trace():
    class Counting(Items):
        reads, handle = 0, None

        def __getitem__(self, index):
            self.reads, self.handle = self.reads + 1, "opened"
            return torch.rand(1) + random.random() + np.random.rand() + self.make.random()

    def state():
        generators = [torch.default_generator, plain.generator]
        shared = [random.getstate(), np.random.get_state(), dataset.make.getstate()]
        return [generator.get_state() for generator in generators] + shared

    dataset = Counting(random.Random(0))
    plain = DataLoader(dataset, 4, shuffle=True, generator=torch.Generator())
    before, seen = state(), []
    nbgpu.tune(plain, step=lambda batch: seen.append(batch + torch.rand(1)), seconds=1)
    assert_same(state(), before)
    assert (dataset.reads, dataset.handle) == (0, None)
    assert {batch.shape for batch in seen} == {(4, 1)}


def test_slow_batches_are_tried_in_part():
    reads = multiprocessing.Value("i", 0)

    def counted(index):
        reads.value += 1
        return blocked(index)

    loader = DataLoader(Items(counted, 5000), 500)
    trials = Trials(loader, lambda: loader, None, needs_whole=False)
    trials.shorten(0.02)
    seconds = trials.epoch_seconds(WorkerSettings(0, None, False, False), 0.2)
    assert reads.value < 100
    assert seconds >= 99  # 5,000 sleeps of 20 ms


@pytest.mark.parametrize("best", [0, 1, 2, 3, 4, 6, 8, 12, 16, 32])
@pytest.mark.parametrize("own", [0, 4, 128])
def test_the_search_lands_near_the_best(costs, best, own):
    def cost(setting):
        distance = abs(math.log2((setting.num_workers + 1) / (best + 1)))
        return 1 + 0.4 * distance + 0.3 * (setting.num_workers and not setting.persistent_workers)

    costs(cost)
    loader = tuned(DataLoader(range(9), num_workers=own), 10)
    assert cost(WorkerSettings.of(loader)) <= 1.1


def test_noise_is_no_reason_to_change(costs, capsys):
    noise = random.Random(0)
    costs(lambda setting: noise.uniform(1, 1.08))
    plain = DataLoader(range(9), num_workers=3)
    assert all(nbgpu.tune(plain) is plain for _ in range(20))
    assert "Kept your settings" in capsys.readouterr().out


def test_a_cold_first_trial_is_no_reason_to_change(costs):
    tried = costs(lambda setting: 9 if len(tried) == 1 else 1)
    plain = DataLoader(range(9), num_workers=3)
    assert tuned(plain, 10) is plain


def test_everything_else_is_kept(costs):
    class Mine(DataLoader):
        pass

    costs(more_is_better)
    sampler = DistributedSampler(range(20), num_replicas=2, rank=0)
    kept = {"sampler": sampler, "collate_fn": tuple, "worker_init_fn": abs, "drop_last": True}
    loader = tuned(Mine(range(20), 3, **kept), 10)
    assert (isinstance(loader, Mine), loader.num_workers, loader.persistent_workers) == (
        True,
        2,
        True,
    )
    assert all(getattr(loader, name) is value for name, value in kept.items())
    for epoch in range(2):
        sampler.set_epoch(epoch)
        assert list(sum(loader, ())) == list(sampler)[:9]


def test_new_workers_do_not_repeat_a_datasets_own_generator(costs):
    costs(lambda setting: (1 + setting.persistent_workers) / (1 + min(2, setting.num_workers)))
    own = np.random.default_rng(0)
    loader = tuned(DataLoader(Items(lambda i: own.random(), 8), 2), 10)
    assert loader.num_workers == 2
    assert len(set(torch.cat([*loader, *loader]).tolist())) == 16


def test_persistent_workers_survive_a_notebooks_interrupt(costs):
    costs(more_is_better)
    loader = tuned(DataLoader(Items(lambda i: os.getpid(), 4)), 10)
    workers = set(map(int, loader))
    for worker in workers:
        os.kill(worker, signal.SIGINT)
    assert set(map(int, loader)) == workers


def test_persistent_workers_are_restarted_by_set_epoch(costs):
    class Curriculum(Items):
        def set_epoch(self, epoch):
            self.make = lambda index: epoch

    costs(more_is_better)
    loader = tuned(DataLoader(Curriculum(int, 4), 4), 10)
    for epoch in range(2):
        loader.dataset.set_epoch(epoch)
        assert (loader.num_workers, next(iter(loader))[0]) == (2, epoch)


def test_persistent_workers_are_restarted_by_a_new_collate_fn(costs):
    costs(more_is_better)
    loader = tuned(DataLoader(range(4), 4, collate_fn=min), 10)
    assert (loader.persistent_workers, list(loader)) == (True, [0])
    loader.collate_fn = max
    assert list(loader) == [3]


def test_deleting_a_loader_stops_its_workers_without_a_garbage_collection(costs):
    costs(more_is_better)
    before, loader = running(), tuned(DataLoader(range(4)), 10)
    gc.disable()
    try:
        assert (len(list(loader)), len(running() - before)) == (4, 2)
        del loader
        assert_stopped(before)
    finally:
        gc.enable()


def test_an_open_file_gets_no_workers(costs, tmp_path, capsys):
    costs(more_is_better)
    with (tmp_path / "rows").open("wb+") as file:
        plain = DataLoader(Items(lambda i: file.seek(i)))
        assert nbgpu.tune(plain) is plain
    assert "open file" in capsys.readouterr().out


def test_shared_memory_is_not_overrun(costs, monkeypatch):
    tried = costs(lambda setting: 1 / (1 + setting.num_workers))
    monkeypatch.setattr(choices, "shared_memory", lambda: Space(0, 13_000_000))
    assert tuned(DataLoader(range(9)), 10).num_workers == 2
    assert max(setting.num_workers for setting in tried) == 2


class Stream(IterableDataset):
    def __init__(self, shards):
        self.shards = shards

    def __iter__(self):
        info = get_worker_info()
        mine = slice(info.id, None, info.num_workers) if info and self.shards else slice(None)
        return map(blocked, range(8)[mine])


@pytest.mark.parametrize(("shards", "workers"), [(False, 0), (False, 1), (True, 2)])
def test_a_stream_is_never_duplicated(shards, workers):
    loader = nbgpu.tune(DataLoader(Stream(shards), 2, num_workers=workers), seconds=0.5)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(8))


def test_an_endless_stream():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.count()

    plain = DataLoader(Endless(), num_workers=1, persistent_workers=True)
    assert next(iter(nbgpu.tune(plain, seconds=0.3))) == 0


def test_a_stream_that_is_duplicated_already_is_mended():
    with pytest.warns(NbgpuWarning, match="whole of its IterableDataset"):
        loader = nbgpu.tune(DataLoader(Stream(False), 2, num_workers=2), seconds=0.5)
    assert torch.cat(list(loader)).tolist() == list(range(8))


def test_a_setting_that_fails_is_listed_and_not_chosen(capsys):
    plain = DataLoader(Items(lambda i: 1 / 0 if get_worker_info() else blocked(i), 4))
    assert nbgpu.tune(plain, seconds=2) is plain
    assert "failed  ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_the_users_own_errors_come_through(error):
    def fail(*_):
        torch.rand(1)
        raise error

    seed(0)
    state, before = torch.get_rng_state(), running()
    with pytest.raises(error):
        nbgpu.tune(DataLoader(Items(fail)))
    with pytest.raises(error) as caught:
        nbgpu.tune(DataLoader(range(9), num_workers=2), step=fail)
    assert_stopped(before)
    assert caught.traceback[-1].name == "fail"
    assert torch.equal(state, torch.get_rng_state())


def test_a_sampler_with_weights_on_the_gpu_does_not_rule_workers_out(costs):
    costs(lambda setting: 1 + abs(setting.num_workers - 2))
    sampler = torch.utils.data.SequentialSampler(range(8))
    sampler.weights = torch.ones(8, device="meta")
    assert tuned(DataLoader(range(8), 2, sampler=sampler), 10).num_workers == 2


def test_it_goes_beneath_other_fixes(costs):
    costs(more_is_better)
    loader = tuned(nbgpu.prefetch(nbgpu.echo(DataLoader(range(8), 2), passes=2)), 10)
    assert (loader.num_workers, len(list(loader)), fixes_of(loader)) == (2, 8, ["echo", "prefetch"])
    resident = nbgpu.preload(DataLoader(torch.ones(8, 2), 2))
    assert nbgpu.tune(resident) is resident


def test_the_step_gets_what_the_loader_serves():
    seen = set()
    loader = nbgpu.prefetch(DataLoader(range(4), 2), batch_transform=type)
    nbgpu.tune(loader, step=seen.add, seconds=0.01)
    assert seen == {torch.Tensor}


def test_tiny_loaders():
    for plain in (DataLoader([]), DataLoader([1]), DataLoader([1, 2], None)):
        assert_same(list(nbgpu.tune(plain, seconds=0.3)), list(plain))


@pytest.mark.parametrize(
    ("loader", "options"),
    [(Items(int), {}), ([1], {}), (DataLoader([]), {"step": 3}), (DataLoader([]), {"seconds": 0})],
)
def test_bad_input_is_refused(loader, options):
    with pytest.raises(nbgpu.NbgpuError, match="Pass"):
        nbgpu.tune(loader, **options)

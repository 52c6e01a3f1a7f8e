"""`speed_up` picks a fix, says which, and changes no batch."""

import random
import time

import numpy as np
import pytest
import torch
from fastai.vision import all as vision
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import nbgpu
from nbgpu._adapters.torch_source import TorchSource
from nbgpu._fixes import speed_up
from nbgpu._fixes.choose import Situation, choose_fix
from nbgpu._items.probe import Probe
from nbgpu._stores.budget import Budget
from tests.feed.helpers import Items, assert_same, epochs, fixes_of, seed, write_pictures

NOT_KEPT = {"preloaded_bytes": None, "cached_bytes": None}


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(speed_up, "_TUNING_SECONDS", 0.3)


def slow(index):
    time.sleep(0.002)
    return torch.arange(250).sqrt() + index, index


def code_in(capsys):
    return [
        line.strip() for line in capsys.readouterr().out.partition("written out:\n")[2].splitlines()
    ]


def states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    ("facts", "fix"),
    [
        ({}, "preload"),
        ({"preloaded_bytes": 200}, "cache"),
        ({"preloaded_bytes": 200, "items_matter": False}, "tune"),
        ({"preloaded_bytes": 200, "cached_bytes": 800}, "tune"),
        ({**NOT_KEPT, "workers_wrong": False}, "prefetch"),
        ({**NOT_KEPT, "workers_wrong": False, "overlap_helps": False}, None),
        ({"ruled_out": {"preload"}}, "cache"),
        ({"ruled_out": {"preload", "tune"}, "applied": {"cache"}}, "prefetch"),
        ({"applied": {"preload"}}, None),
        ({"applied": {"preload"}, "by_item": True}, "tune"),
    ],
)
def test_the_choice(facts, fix):
    usual = vars(
        Situation(50, 100, 50, 100, items_matter=True, workers_wrong=True, overlap_helps=True)
    )
    assert choose_fix(Situation(**usual | facts)) == fix


def test_data_that_fits_is_preloaded_by_the_code_that_is_printed(capsys):
    train_dl = DataLoader(Items(slow), 6, shuffle=True)
    fast = nbgpu.speed_up(train_dl)
    assert code_in(capsys) == ["train_dl = nbgpu.preload(train_dl)"]
    assert fixes_of(fast) == fixes_of(DataLoader(fast.dataset)) == ["preload"]
    assert_same(epochs(fast), epochs(train_dl))
    assert nbgpu.speed_up(fast) is fast
    assert "preloaded already" in capsys.readouterr().out


def test_data_that_half_fits_is_cached(capsys, monkeypatch):
    monkeypatch.setattr(speed_up, "budget_on", lambda _: Budget(20_000, 100_000))
    loader = DataLoader(Items(slow), 6, shuffle=True)
    fast = nbgpu.speed_up(loader)
    out = capsys.readouterr().out
    assert "Too large to preload: about 20 kB, and RAM has room for 10 kB" in out
    assert "loader = nbgpu.cache(loader)" in out
    assert_same(epochs(fast, 1), epochs(loader, 1))


def test_a_cache_is_sized_by_the_floats_that_it_keeps(capsys, monkeypatch):
    """`preload` would keep these in 20 kB."""
    monkeypatch.setattr(speed_up, "budget_on", lambda _: Budget(30_000, 100_000))
    images = Items(lambda index: time.sleep(0.002) or torch.full((1000,), float(index)))
    nbgpu.speed_up(DataLoader(images, 6))
    assert not [line for line in code_in(capsys) if "cache" in line]


def test_ranks_share_the_machines_ram(capsys, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(10**12))
    nbgpu.speed_up(DataLoader(Items(slow), 6))
    assert "Too large to preload" in capsys.readouterr().out


def test_a_fix_that_refuses_gives_way_to_the_next(capsys):
    def one_is_broken(index):
        return 1 / 0 if index == broken else slow(index)

    broken = None
    broken = min(set(range(20)) - set(Probe(TorchSource(Items(slow))).sample))
    loader = DataLoader(Items(one_is_broken), 4, sampler=[i for i in range(20) if i != broken])
    fast = nbgpu.speed_up(loader)
    out = capsys.readouterr().out
    assert f"nbgpu.preload does not apply: Item {broken} cannot be read" in out
    assert "nbgpu.cache(loader)" in out
    assert_same(epochs(fast), epochs(loader))


def test_augmentation_is_never_frozen_and_probing_leaves_no_trace(capsys):
    class Noise(Items):
        def __getitem__(self, index):
            self.last = index
            return torch.rand(3) + random.random() + np.random.rand() + self.own.random()

    dataset, generator = Noise(None), torch.Generator()
    dataset.own = random.Random(0)
    before = states(), dataset.own.getstate(), generator.get_state().tolist()
    fast = nbgpu.speed_up(DataLoader(dataset, 20, generator=generator))
    assert (states(), dataset.own.getstate(), generator.get_state().tolist()) == before
    assert not hasattr(dataset, "last")
    assert "draws random numbers" in capsys.readouterr().out
    assert not torch.equal(*fast, *fast)


def test_preloading_leaves_the_random_streams():
    before = states()
    nbgpu.speed_up(DataLoader(Items(slow), 6, shuffle=True))
    assert states() == before


def test_items_in_memory_are_not_copied_only_to_be_collated_again(capsys):
    nbgpu.speed_up(DataLoader([[0] * length for length in range(40)], 4, collate_fn=list))
    assert not [line for line in code_in(capsys) if "preload" in line or "cache" in line]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, loaders are prefetched")
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Stream(), 2, num_workers=2),
        lambda: DataLoader(Items(lambda _: 1 / 0), 2),
        lambda: TensorDataset(torch.zeros(9)),
        lambda: torch.zeros(9),
        lambda: iter([1, 2]),
        lambda: {"a": 1},
        list,
    ],
)
def test_what_cannot_be_helped_comes_back_itself(make, capsys):
    source = make()
    assert nbgpu.speed_up(source) is source
    assert "Nothing helps: source is unchanged." in capsys.readouterr().out


@pytest.mark.parametrize("source", [None, 3, "mnist", torch.nn.Linear(1, 1), Items])
def test_what_is_not_data_is_refused(source):
    with pytest.raises(nbgpu.NbgpuError, match="takes a DataLoader"):
        nbgpu.speed_up(source)


def test_a_dataset_is_cached(capsys):
    dataset = Items(slow)
    fast = nbgpu.speed_up(dataset)
    assert code_in(capsys) == ["dataset = nbgpu.cache(dataset)"]
    assert_same(epochs(DataLoader(fast, 6)), epochs(DataLoader(dataset, 6)))


def test_a_fold_of_preloaded_data_needs_no_room(monkeypatch):
    whole = nbgpu.preload(Items(slow))
    monkeypatch.setattr(speed_up, "budget_on", lambda _: Budget(0, 100_000))
    fold = nbgpu.speed_up(DataLoader(Subset(whole, range(10)), 4))
    assert fold.dataset._store.data is whole._store.data


def test_it_goes_beneath_other_fixes():
    fast = nbgpu.speed_up(nbgpu.echo(DataLoader(Items(slow), 5), passes=2))
    assert (fixes_of(fast), len(list(fast))) == (["echo", "preload"], 8)


@pytest.mark.parametrize("first", [lambda dls: dls, nbgpu.prefetch])
def test_fastai(tmp_path, capsys, first):
    def from_folder():
        seed(0)
        return vision.ImageDataLoaders.from_folder(tmp_path, valid_pct=0.25, bs=6, num_workers=0)

    write_pictures(tmp_path)
    fast = nbgpu.speed_up(first(from_folder()))
    assert code_in(capsys) == ["dls = nbgpu.preload(dls)"]
    for ours, theirs in zip(fast.loaders, from_folder().loaders, strict=True):
        assert "preload" in fixes_of(ours)
        assert_same(epochs(ours), epochs(theirs))
    assert nbgpu.speed_up(fast) is fast

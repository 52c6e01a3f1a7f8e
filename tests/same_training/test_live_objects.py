"""The user's objects are never altered, not even for a moment."""

import gc
import random
import sys
import time
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import nbgpu
from nbgpu._fixes import speed_up
from nbgpu._items import reader
from nbgpu._items.replica import Replica
from nbgpu._stores.budget import Budget
from tests.feed.helpers import Items, assert_same, epochs

pytestmark = [
    pytest.mark.filterwarnings("ignore::nbgpu._errors.NbgpuWarning"),
    pytest.mark.usefixtures("few_rereads"),
]
FIXES = {
    "preload": partial(nbgpu.preload, device="cpu"),
    "cache": nbgpu.cache,
    "echo": partial(nbgpu.echo, passes=2),
    "tune": partial(nbgpu.tune, seconds=0.05),
    "speed_up": nbgpu.speed_up,
}


def augmentation():
    return transforms.Compose([transforms.CenterCrop(4), transforms.RandomHorizontalFlip()])


GLOBAL = augmentation()


def picture(index):
    return torch.arange(64.0).view(1, 8, 8) + index


class Busy(Dataset):
    """Reading it changes everything that it has."""

    shared, total = augmentation(), 0

    def __init__(self):
        self.own, self.rng = augmentation(), random.Random(0)
        self.reads, self.visits, self.log = 0, np.zeros(12), []

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads += 1
        type(self).total += 1
        self.visits[index] += 1
        self.log.append(index)
        x = picture(index)
        return self.own(x), self.shared(x), GLOBAL(x), self.rng.random()


def state(dataset):
    steps = [[*map(id, each.transforms)] for each in (dataset.own, Busy.shared, GLOBAL)]
    counts = dataset.reads, Busy.total, dataset.visits.sum(), len(dataset.log)
    return steps, counts, [*vars(dataset)], dataset.rng.getstate()[1][-3:]


@pytest.mark.parametrize("fix", FIXES.values(), ids=FIXES)
def test_at_no_call_does_a_fix_have_them_otherwise(fix, monkeypatch):
    monkeypatch.setattr(speed_up, "_TUNING_SECONDS", 0.05)
    dataset = Busy()
    before, seen = state(dataset), []

    def look(frame, event, argument):
        if frame.f_code.co_name in ("__getitem__", "forward") and state(dataset) != before:
            seen.append(frame.f_code.co_qualname)

    sys.settrace(look)
    try:
        fix(DataLoader(dataset, 4))
    finally:
        sys.settrace(None)
    assert (seen, state(dataset)) == ([], before)


def homes():
    enclosed = augmentation()

    class Config:
        transform = augmentation()

    class Base(Items):
        def __getitem__(self, index):
            return self.make(index), index

    class InClass(Items):
        transform = augmentation()

        def __getitem__(self, index):
            return self.transform(picture(index))

    return {
        "global": (Items(lambda index: GLOBAL(picture(index))), GLOBAL),
        "closure": (Base(lambda index: enclosed(picture(index))), enclosed),
        "config": (Items(lambda index: Config.transform(picture(index))), Config.transform),
        "class": (InClass(None), InClass.transform),
    }


@pytest.mark.parametrize("home", homes())
def test_a_pipeline_is_reached_wherever_it_is_and_keeps_its_steps_while_a_cache_fills(home):
    dataset, pipeline = homes()[home]
    steps, seen = pipeline.transforms, set()
    live, before = weakref.ref(pipeline), id(steps)  # or a replica would copy what the hook sees
    hook = steps[0].register_forward_hook(lambda *_: seen.add(id(live().transforms) == before))
    try:
        cached = nbgpu.cache(DataLoader(dataset, 5), key="hooked")
        assert_same(epochs(cached), epochs(DataLoader(dataset, 5)))
    finally:
        hook.remove()
    assert (seen, len(steps)) == ({True}, 2)
    assert nbgpu.preload(dataset).tensors  # only a split of the pipeline itself gives a table


def test_a_cache_that_fills_still_counts_on_the_users_dataset():
    class Counting(Items):
        reads, transform = 0, augmentation()

        def __getitem__(self, index):
            self.reads += 1
            return self.transform(picture(index))

    epochs(nbgpu.cache(DataLoader(dataset := Counting(None), 5)), 3)
    assert dataset.reads == 20


def test_a_replica_closes_nothing_and_shares_the_data(tmp_path):
    class Closing(Dataset):
        __slots__ = ("name",)

        def __init__(self):
            self.file, self.name = (tmp_path / "rows").open("wb"), "rows"
            self.data, self.paths = np.zeros(10**6), ["a"] * 1000

        def __del__(self):
            self.file.close()

    dataset = Closing()
    copy = Replica(dataset).root
    assert (copy is not dataset, isinstance(copy, Closing), copy.name) == (True, True, "rows")
    assert (copy.data is dataset.data, copy.paths is dataset.paths) == (True, True)
    del copy
    gc.collect()
    assert not dataset.file.closed


@pytest.mark.parametrize("room", ["preload", "cache"])
def test_speed_up_probes_once(room, monkeypatch, capsys):
    monkeypatch.setattr(speed_up, "_TUNING_SECONDS", 0.05)
    if room == "cache":
        monkeypatch.setattr(speed_up, "budget_on", lambda _: Budget(20_000, 100_000))
    splits, find = [], reader.ItemReader._find_split
    monkeypatch.setattr(reader.ItemReader, "_find_split", lambda *a: splits.append(1) or find(*a))
    slow = Items(lambda index: time.sleep(0.002) or torch.arange(250).sqrt())
    nbgpu.speed_up(DataLoader(slow, 4))
    assert (len(splits), f"nbgpu.{room}(" in capsys.readouterr().out) == (1, True)


def divided(dataset, index):
    x = dataset.data[index]
    x /= 255
    return x


def cut_out(dataset, index):
    row = dataset.data[index]
    x = torch.from_numpy(row)
    x[:10] = 0
    return x


def scaled(dataset, index):
    x, label = torch.from_numpy(dataset.data[index]), index
    return x.div_(255), label


@pytest.mark.parametrize("read", [divided, cut_out, scaled])
def test_probing_spares_a_large_array_that_is_edited_through_a_variable(read):
    class InPlace(Dataset):
        data = None
        __getitem__ = read

        def __len__(self):
            return 300

    dataset = InPlace()
    dataset.data = np.full((300, 1000), 255, np.float32)
    nbgpu.tune(DataLoader(dataset, 10, num_workers=1), seconds=0.05)
    assert (dataset.data == 255).all()


def test_a_replicas_class_stays_out_of_the_users_registry():
    registry = []

    class Registered(Dataset):
        def __init_subclass__(cls):
            registry.append(cls)

    class Counted(Registered):
        reads = 0

        def __len__(self):
            return 20

        def __getitem__(self, index):
            self.reads += 1
            return torch.ones(2)

    nbgpu.preload(Counted(), device="cpu")
    assert registry == [Counted]


def test_checking_kept_items_takes_nothing_from_the_random_stream():
    def rarely_random(index):
        return torch.rand(1) if index in (5, 22, 44, 61, 66, 83) else torch.zeros(1)

    def next_draw(fix):
        loader = fix(DataLoader(Items(rarely_random, 100), 10))
        torch.manual_seed(0)
        for _ in range(4):
            list(loader)
        return torch.rand(1)

    assert next_draw(nbgpu.cache) == next_draw(lambda plain: plain)


def test_a_fixed_loader_does_not_keep_the_original_and_its_workers_alive():
    original = DataLoader(Items(float), 4)
    alive, fixed = weakref.ref(original), nbgpu.preload(original, device="cpu")
    del original
    gc.collect()
    assert alive() is None
    assert len(list(fixed)) == 5


@pytest.mark.parametrize("fix", ["preload", "cache"])
def test_a_vocabulary_that_grows_is_refused_and_left_empty(fix):
    vocabulary = {}
    dataset = Items(lambda index: vocabulary.setdefault(index % 7, len(vocabulary)))
    with pytest.raises(reader.RandomItemsError, match="which items were read before it"):
        FIXES[fix](DataLoader(dataset, 4))
    assert vocabulary == {}

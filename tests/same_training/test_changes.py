"""A fix follows what the user changes after it."""

import os
import time
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchvision import transforms

import nbgpu
from nbgpu._errors import NbgpuWarning
from nbgpu._fixes.tuning.trials import Trials
from nbgpu._items import changes
from nbgpu._stores.batched.call import BatchedCall
from tests.feed.helpers import Items, assert_same, epochs

pytestmark = [
    pytest.mark.filterwarnings("ignore::nbgpu._errors.NbgpuWarning"),
    pytest.mark.usefixtures("few_rereads"),
]
KEEPING = {
    "preload": partial(nbgpu.preload, device="cpu"),
    "cache": nbgpu.cache,
    "cache-gpu": partial(nbgpu.cache, gpu="10MB"),
}
keeping = pytest.mark.parametrize("fix", KEEPING.values(), ids=KEEPING)
LENGTH = 5000


def labelled(labels, read):
    return DataLoader(Items(lambda index: float(read(labels, index)), len(labels)), 1000)


def set_entry(labels):
    labels[1234] = 7


def set_field(records):
    records[1234]["label"] = 7


def set_cell(frame):
    frame.loc[1234, "label"] = 7


EDITS = {
    "list": (lambda: [0] * LENGTH, lambda x, i: x[i], set_entry),
    "dict": (lambda: dict.fromkeys(range(LENGTH), 0), lambda x, i: x[i], set_entry),
    "array": (lambda: np.zeros(LENGTH), lambda x, i: x[i], set_entry),
    "records": (
        lambda: [{"label": 0} for _ in range(LENGTH)],
        lambda x, i: x[i]["label"],
        set_field,
    ),
    "frame": (lambda: pd.DataFrame({"label": [0] * LENGTH}), lambda x, i: x.iat[i, 0], set_cell),
    "tensor through NumPy": (
        lambda: torch.zeros(LENGTH),
        lambda x, i: x[i],
        lambda x: set_entry(x.numpy()),
    ),
    "rows": (lambda: [*np.zeros((LENGTH, 2))], lambda x, i: x[i][0], lambda x: x[1234].fill(7)),
}


@pytest.mark.parametrize("kind", EDITS)
@pytest.mark.parametrize("fix", ["preload", "cache"])
def test_one_entry_in_thousands_edited_in_place(kind, fix):
    make, read, edit = EDITS[kind]
    loader = KEEPING[fix](labelled(labels := make(), read))
    assert sum(loader).sum() == 0
    edit(labels)
    assert sum(loader).sum() == 7


class Shifted(Dataset):
    transform = None

    def __init__(self):
        self.config, self.values = SimpleNamespace(nested={"shift": 0}), list(range(12))

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        value = torch.tensor(self.values[index] + self.config.nested["shift"])
        return self.transform(value) if self.transform else value


@keeping
@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: setattr(dataset, "transform", torch.neg),
        lambda dataset: dataset.config.nested.update(shift=5),
        lambda dataset: dataset.values.extend([20, 30]),
        lambda dataset: dataset.values.pop(),
    ],
    ids=["over a class attribute", "nested", "growth", "shrinking"],
)
def test_settings_and_lengths(fix, change):
    plain = DataLoader(Shifted(), 5, shuffle=True)
    fixed = fix(plain)
    before = epochs(fixed)
    change(fixed.dataset)
    assert_same(epochs(fixed), epochs(plain))
    assert torch.cat(epochs(plain)[0]).tolist() != torch.cat(before[0]).tolist()


@keeping
def test_a_setting_changed_between_batches(fix):
    def seen(loader):
        served = []
        for _ in range(2):
            for step, batch in enumerate(loader):
                loader.dataset.config.nested["shift"] = 100 * step
                served.append(batch.tolist())
        return served

    assert seen(fix(DataLoader(Shifted(), 4))) == seen(DataLoader(Shifted(), 4))


@pytest.mark.parametrize("fix", ["preload", "cache"])
def test_a_table_under_a_batch_sampler_that_never_asks_the_dataset(fix):
    frame = pd.DataFrame({"label": [0] * LENGTH})
    dataset = KEEPING[fix](Items(lambda index: int(frame.iat[index + 1230, 0]), 8))
    loader = DataLoader(dataset, batch_sampler=[[4, 5], [6]])
    assert sum(map(sum, loader)) == 0
    set_cell(frame)
    assert sum(map(sum, loader)) == 7


@pytest.mark.parametrize("fix", ["preload", "cache"])
def test_a_new_pass_is_checked_though_no_index_has_come_again(fix, monkeypatch):
    monkeypatch.setattr(changes, "_SHORTEST_PATIENCE", 600.0)
    labels = np.zeros(LENGTH)
    dataset = KEEPING[fix](Items(lambda index: float(labels[index + 1230]), 8))
    fold = Subset(dataset, range(8))
    assert sum(DataLoader(fold, sampler=[4, 5, 5])) == 0
    set_entry(labels)
    assert sum(DataLoader(fold, sampler=[4])) == 7


@pytest.mark.parametrize("fix", ["preload", "cache"])
def test_a_fold_whose_sampler_never_asks_the_dataset(fix):
    original = Shifted()
    loader = DataLoader(Subset(KEEPING[fix](original), [1, 2]), 2, num_workers=1)
    assert next(iter(loader)).tolist() == [1, 2]
    original.config.nested["shift"] = 5
    assert next(iter(loader)).tolist() == [6, 7]


class Border:
    def __init__(self, width):
        self.width = width

    def add(self, sample, width):
        sample["x"] += width


class Mutating(Dataset):
    """Its statements look like logging, and are not."""

    def __init__(self):
        self.border, self.scale = Border(1), 1

    def __len__(self):
        return 4

    def update(self, sample):
        sample["x"] *= self.scale

    def __getitem__(self, index):
        sample = {"x": index}
        self.border.add(sample, self.border.width)
        self.update(sample)
        return sample["x"]


def test_methods_that_are_named_like_logging_are_part_of_the_key(tmp_path):
    dataset = Mutating()
    for dataset.border.width, dataset.scale in ((1, 1), (2, 1), (2, 3)):
        with warnings.catch_warnings(action="error"):  # the key has to see it, and not the net
            cached = nbgpu.cache(dataset, folder=tmp_path)
            assert [cached[i] for i in range(4)] == [dataset[i] for i in range(4)]


@pytest.mark.parametrize(
    ("step", "name", "value", "look", "expected"),
    [
        (transforms.RandomCrop(4), "size", (6, 6), lambda x: x.shape[-1], 6),
        (transforms.RandomHorizontalFlip(0), "p", 1.0, lambda x: int(x[0, 0, 0, 0]), 7),
        (transforms.RandomRotation((90, 90)), "expand", True, lambda x: x.shape[-1], 8),
    ],
)
def test_the_settings_of_steps_that_run_on_the_device(
    monkeypatch, step, name, value, look, expected
):
    reads, transform = [], transforms.Compose([step])
    images = Items(lambda i: reads.append(i) or transform(torch.arange(8.0).repeat(1, 8, 1)), 40)
    monkeypatch.setattr(BatchedCall, "seconds", lambda _: 0)
    loader = nbgpu.preload(DataLoader(images, 40))
    assert loader.dataset.tensors
    reads.clear()
    setattr(step, name, value)
    assert look(next(iter(loader))) == expected
    assert (len(reads) >= 40) == (name == "expand")  # which has no batched version


def test_a_setting_that_only_the_random_steps_read_costs_no_reading():
    class Ramped(Items):
        strength = 0

        def __getitem__(self, index):
            x = torch.zeros(3) + self.make(index)
            noise = torch.rand(3)
            return x + self.strength * noise

    loader = nbgpu.preload(DataLoader(Ramped(int), 20))
    loader.dataset.strength = 1
    with warnings.catch_warnings(action="error"):
        assert (next(iter(loader)) % 1).all()


def test_tensors_that_are_shared_need_no_second_reading():
    x = torch.zeros(8, 2)
    loader = nbgpu.preload(DataLoader(TensorDataset(x), 8), device="cpu")
    x[3] = 1
    with warnings.catch_warnings(action="error"):
        assert next(iter(loader))[0].sum() == 2


@pytest.mark.parametrize(
    "fix",
    [*KEEPING.values(), nbgpu.prefetch, partial(nbgpu.echo, passes=1)],
    ids=[*KEEPING, "prefetch", "echo"],
)
@pytest.mark.parametrize("whose", ["fixed", "original"])
def test_assignments_to_a_loader(fix, whose):
    plain = DataLoader(Shifted(), 4)
    fixed = fix(plain)
    list(fixed)
    (fixed if whose == "fixed" else plain).collate_fn = len
    assert list(fixed) == [4, 4, 4]


def test_the_verdicts_one_worker_mends_a_prefetched_stream():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    loader = nbgpu.prefetch(DataLoader(Stream(), 4, num_workers=2), device="cpu")
    loader.num_workers = 1
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]


def test_workers_that_tune_keeps_see_changes_and_leave_the_shuffles_alone(monkeypatch):
    cost = lambda _, s, __: 3 - min(1, s.num_workers) - s.persistent_workers  # noqa: E731
    monkeypatch.setattr(Trials, "epoch_seconds", cost)
    plain = DataLoader(Shifted(), 4, shuffle=True)
    tuned = nbgpu.tune(plain)
    assert tuned.persistent_workers
    assert_same(epochs(tuned, 3), epochs(plain, 3))
    workers = tuned._iterator
    list(tuned)
    assert tuned._iterator is workers
    plain.dataset.values[3] = 99
    assert_same(epochs(tuned, 3), epochs(plain, 3))


def test_an_interrupted_second_reading_is_taken_up_again():
    class Interrupted(Shifted):
        def __getitem__(self, index):
            if index == 1234 and armed:
                raise armed.pop()
            return super().__getitem__(index)

    armed, dataset = [], Interrupted()
    dataset.values = list(range(2000))
    loader = nbgpu.preload(DataLoader(dataset, 2000))
    dataset.config.nested["shift"] = 1
    armed.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    armed.clear()
    assert next(iter(loader)).tolist() == list(range(1, 2001))


class Unseen(Dataset):
    """Its items are in a file of which it knows only the descriptor."""

    def __init__(self, file):
        self.descriptor = file.fileno()
        os.pwrite(self.descriptor, bytes(len(self)), 0)

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return os.pread(self.descriptor, 1, index)[0]


def write_numbers(folder, count):
    paths = [folder / f"{index}.txt" for index in range(count)]
    for path in paths:
        path.write_text("0")
    return paths


@pytest.fixture
def time_to_check(monkeypatch):
    """On a busy machine the allowance could be used up."""
    monkeypatch.setattr(changes, "_HEAD_START", 60.0)


@keeping
@pytest.mark.usefixtures("time_to_check")
def test_the_net_catches_what_no_detector_sees(fix, tmp_path):
    with (tmp_path / "bytes").open("wb+") as file:
        loader = fix(DataLoader(Unseen(file), 30))
        assert next(iter(loader)).sum() == 0
        os.pwrite(file.fileno(), bytes([1] * 30), 0)
        with pytest.warns(NbgpuWarning, match=r"Item \d+ "):
            assert next(iter(loader)).sum() == 30
        os.pwrite(file.fileno(), bytes([2]), 17)
        assert [int(next(iter(loader)).sum()) for _ in range(16)][-1] == 31  # two items an epoch


@pytest.mark.parametrize("is_on_dataset", [False, True])
@pytest.mark.usefixtures("time_to_check")
def test_persistent_workers_hear_of_what_the_net_has_caught(is_on_dataset, tmp_path):
    load = partial(DataLoader, batch_size=30, num_workers=1, persistent_workers=True)
    with (tmp_path / "bytes").open("wb+") as file:
        dataset = Unseen(file)
        loader = load(nbgpu.cache(dataset)) if is_on_dataset else nbgpu.cache(load(dataset))
        assert sum(loader).sum() == 0
        os.pwrite(file.fileno(), bytes([1] * 30), 0)
        assert sum(loader).sum() == 30


def read_or_give_up(path):
    try:
        return int(path.read_text())
    except OSError:
        return -1


@pytest.mark.parametrize(
    ("fix", "read"),
    [*((fix, Path.read_text) for fix in [*KEEPING, "cache-folder"]), ("preload", read_or_give_up)],
)
@pytest.mark.usefixtures("time_to_check")
def test_files_that_were_removed_are_no_mismatch(fix, read, tmp_path):
    paths = write_numbers(tmp_path, 30)
    fix = KEEPING.get(fix, partial(nbgpu.cache, folder=tmp_path / "cache"))
    loader = fix(DataLoader(Items(lambda index: int(read(paths[index])), 30), 30))
    list(loader)
    for path in paths:
        path.unlink()
    with warnings.catch_warnings(action="error"):
        assert [int(next(iter(loader)).sum()) for _ in range(3)] == [0, 0, 0]


@keeping
def test_one_of_the_listed_files_is_replaced(fix, tmp_path):
    paths = write_numbers(tmp_path, 300)
    loader = fix(DataLoader(Items(lambda index: int(paths[index].read_text()), 300), 300))
    list(loader)
    paths[123].write_text("10")
    assert next(iter(loader)).sum() == 10


def test_the_net_takes_half_a_percent_of_the_time(monkeypatch):
    clock = SimpleNamespace(now=0.0, reading=0.0)

    def slow(index):
        clock.now, clock.reading = clock.now + 0.5, clock.reading + 0.5
        return index

    fake = SimpleNamespace(perf_counter=lambda: clock.now, thread_time=time.thread_time)
    monkeypatch.setattr(changes, "time", fake)
    loader = nbgpu.preload(DataLoader(Items(slow, 40), 40))
    clock.reading = 0
    for _ in range(200):
        clock.now += 3
        list(loader)
    assert 0.0025 * 600 < clock.reading <= 0.005 * (600 + clock.reading) + 0.6


@keeping
def test_slow_items_are_not_read_again_until_the_time_is_earned(fix, monkeypatch, tmp_path):
    def slow(index):
        time.sleep(0.006)
        with (tmp_path / "reads").open("a") as log:
            log.write(".")
        return index

    monkeypatch.setattr(changes, "CHECKING_SHARE", 1e-9)
    list(loader := fix(DataLoader(Items(slow, 4), 4)))
    (tmp_path / "reads").write_text("")
    assert sum(len(batch) for _ in range(3) for batch in loader) == 12
    assert not (tmp_path / "reads").read_text()


def test_a_check_that_is_begun_reads_an_item(monkeypatch, tmp_path):
    """Though making the replica may have used up the little that had been earned."""
    monkeypatch.setattr(changes, "_HEAD_START", 1e-9)
    with (tmp_path / "bytes").open("wb+") as file:
        loader = KEEPING["preload"](DataLoader(Unseen(file), 30))
        os.pwrite(file.fileno(), bytes([1] * 30), 0)
        assert sum(loader).sum() == 30


class Labelled(Dataset):
    def __init__(self, *, is_random=False, seconds=0.0):
        self.labels, self.scale, self.is_random, self.seconds = [0] * 200, 1, is_random, seconds

    def __len__(self):
        return 200

    def __getitem__(self, index):
        x, label = torch.full((4,), float(index * self.scale)), self.labels[index]
        time.sleep(self.seconds)
        return (x + torch.rand(4) if self.is_random else x), label


@pytest.mark.parametrize(
    ("fix", "options"),
    [
        (KEEPING["preload"], {"is_random": True}),
        (lambda loader: nbgpu.prefetch(nbgpu.cache(loader)), {"seconds": 0.001}),
    ],
    ids=["random steps", "fetched ahead"],
)
def test_an_edit_in_an_epoch_is_not_taken_for_the_datasets_own(fix, options):
    dataset = Labelled(**options)
    loader = fix(DataLoader(dataset, 10))
    for step, _ in enumerate(loader):
        time.sleep(0.003)
        dataset.labels[7] = int(step >= 8)
    assert next(iter(loader))[1][7] == 1


def test_a_change_during_a_fetch_ahead_leaves_the_loops_draws_alone():
    def draws(fix):
        dataset = Labelled(seconds=0.001)
        loader = fix(DataLoader(dataset, 10))
        list(loader)
        torch.manual_seed(0)
        drawn = []
        for step, (x, _) in enumerate(loader):
            dataset.scale = 1 + (step >= 8)
            time.sleep(0.01)
            drawn.append((torch.rand(1).item(), x.sum().item() if step > 12 else None))
        return drawn

    assert draws(lambda loader: nbgpu.prefetch(nbgpu.cache(loader))) == draws(lambda plain: plain)


def test_data_that_was_freed_is_followed_again_once_it_is_replaced():
    dataset = Labelled()
    loader = nbgpu.preload(DataLoader(dataset, 200), device="cpu")
    dataset.labels = None
    assert next(iter(loader))[1].sum() == 0
    dataset.labels = [1] * 200
    assert next(iter(loader))[1].sum() == 200


def test_a_subset_of_preloaded_data_follows_its_indices():
    subset = Subset(nbgpu.preload(Labelled(), device="cpu"), [0, 1, 2])
    loader = nbgpu.preload(DataLoader(subset, 10), device="cpu")
    subset.indices = [5, 6, 7, 8]
    assert next(iter(loader))[0][:, 0].tolist() == [5, 6, 7, 8]


def test_a_rewritten_file_is_seen_behind_a_change_that_alters_no_key(tmp_path):
    paths = [tmp_path / f"{index}.txt" for index in range(200)]
    for path in paths:
        path.write_text("0")
    holder = SimpleNamespace(paths=paths)
    dataset = Items(lambda index: int(holder.paths[index].read_text()), 200)
    loader = nbgpu.cache(DataLoader(dataset, 200))
    list(loader)
    paths[7].write_text("11")
    holder.paths = list(paths)
    assert next(iter(loader))[7] == 11


@dataclass(slots=True)
class Slotted:
    label: int


@keeping
@pytest.mark.parametrize("kind", [Slotted, SimpleNamespace])
@pytest.mark.parametrize("count", [1, 400])
def test_a_field_of_one_record_is_followed(fix, kind, count):
    records = [kind(label=0) for _ in range(count)]
    loader = fix(DataLoader(Items(lambda i: records[7 % count].label * (i == 7), 400), 400))
    list(loader)
    records[7 % count].label = 5
    assert next(iter(loader)).sum() == 5


@keeping
def test_a_config_that_answers_to_any_name_is_followed(fix):
    class Dotted(dict):
        __getattr__ = dict.get

    config = Dotted(scale=1)
    loader = fix(DataLoader(Items(lambda index: config.scale), 20))
    list(loader)
    config["scale"] = 2
    assert next(iter(loader)).sum() == 40

import itertools
import multiprocessing
import threading
import time
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import nbgpu
from nbgpu._errors import NbgpuWarning
from tests.feed.helpers import Items, assert_same, epochs, fixes_of, write_pictures
from tests.feed.leaks import assert_stopped, running
from tests.feed.test_prefetch import noisy, numbers, trained

pytestmark = [
    pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning"),
    pytest.mark.filterwarnings("ignore:.*take longer than its loading"),  # on a busy machine
    pytest.mark.usefixtures("nothing_is_left_running"),
]


def counts(batches):
    return Counter(torch.cat(list(batches)).tolist())


def versions(loader):
    """For each label, how many different inputs an epoch gave it."""
    seen = {
        (int(i), x.numpy().tobytes()) for xs, ids in loader for x, i in zip(xs, ids, strict=True)
    }
    return set(Counter(index for index, _ in seen).values())


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 150), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_each_sample_comes_passes_times_and_the_length_is_true(length, size, passes, drop_last):
    plain = DataLoader(range(length), size, drop_last=drop_last)
    loader = nbgpu.echo(plain, passes=passes)
    batches = list(loader)
    assert len(batches) == len(loader) == passes * len(plain)
    assert sorted(map(len, batches)) == sorted([*map(len, plain)] * passes)
    served = sorted(value for batch in batches for value in batch.tolist())
    assert served == sorted([value for batch in plain for value in batch.tolist()] * passes)


@pytest.mark.parametrize("workers", [0, 2])
def test_repeats_are_regrouped_and_their_fields_stay_together(workers):
    def item(i):
        return {
            "x": np.full(3, i, np.float32),
            "meta": (f"file{i}", i),
            "y": torch.tensor(i).short(),
        }

    plain = DataLoader(Items(item, 64), 8, shuffle=True, num_workers=workers)
    batches, like = list(nbgpu.echo(plain, passes=3)), next(iter(plain))
    assert len({frozenset(batch["y"].tolist()) for batch in batches}) > 20
    for batch in batches:
        names, ids = batch["meta"]
        assert list(names) == [f"file{i}" for i in ids] == [f"file{i}" for i in batch["y"]]
        assert torch.equal(batch["x"][:, 0], ids.float())
        assert (batch["y"].dtype, type(names)) == (torch.int16, type(like["meta"][0]))


def test_each_item_is_read_once_and_during_the_steps():
    reads = []
    loader = nbgpu.echo(DataLoader(Items(lambda i: (reads.append(i), i)[1], 40), 4), passes=3)
    reads.clear()
    batches = iter(loader)
    list(itertools.islice(batches, 1))
    deadline = time.monotonic() + 10
    while len(reads) < 16 and time.monotonic() < deadline:  # the first chunk and two batches
        time.sleep(0.01)
    assert len(reads) == 16
    list(batches)
    assert reads == list(range(40))


@pytest.mark.parametrize("workers", [0, 2])
def test_augmentation_is_fresh_for_each_repeat_and_files_are_read_once(tmp_path, workers):
    write_pictures(tmp_path / "photos")
    log = tmp_path / "reads"

    class Photos(ImageFolder):
        def __getitem__(self, index):
            with log.open("a") as file:
                file.write(".")
            return self.transform(self.loader(self.samples[index][0])), index

    jitter = transforms.Compose([transforms.ColorJitter(0.9, 0.9), transforms.ToTensor()])
    photos = Photos(tmp_path / "photos", jitter)
    loader = nbgpu.echo(DataLoader(photos, 4, shuffle=True, num_workers=workers), passes=3)
    log.write_text("")
    assert versions(loader) == {3}
    assert len(log.read_text()) == 24
    assert_same(epochs(loader, 1), epochs(loader, 1))
    photos.transform = transforms.ToTensor()
    assert versions(loader) == {1}


@pytest.mark.parametrize("options", [{}, {"gpu": "1MB"}])
@pytest.mark.parametrize("noise", [False, True])
def test_over_a_cache_which_it_fills(noise, options):
    reads = multiprocessing.RawValue("i")

    def item(index):
        reads.value += 1
        x = np.full(4, index, np.float32)
        return x + np.random.rand(4) if noise else x, index

    warnings.filterwarnings("ignore", "nbgpu.cache keeps nothing on the GPU")
    cached = nbgpu.cache(DataLoader(Items(item), 4), key="test", **options)
    loader = nbgpu.prefetch(nbgpu.echo(cached, passes=3), device="cpu")
    assert versions(loader) == {3 if noise else 1}
    reads.value = 0
    assert versions(loader) == {3 if noise else 1}
    assert reads.value < 20  # the cache reads a few items again, to check them


def test_inline_randomness_after_the_reading_is_fresh_too():
    def item(index):
        x = np.full(4, index, np.float32)
        return x + np.random.rand(4), index

    assert versions(nbgpu.echo(DataLoader(Items(item), 4), passes=4)) == {4}


def test_a_slow_look_up_counts_as_loading():
    rows = torch.zeros(8, 4)

    def item(index):
        time.sleep(0.005)
        return rows[index] + torch.rand(4), index

    assert versions(nbgpu.echo(DataLoader(Items(item, 8), 4), passes=3)) == {3}


def test_randomness_that_cannot_be_split_is_named_and_new_each_epoch():
    own = np.random.default_rng(0)
    with pytest.warns(NbgpuWarning, match="repeats are the same"):
        loader = nbgpu.echo(DataLoader(Items(lambda i: (own.random(2), i)), 4), passes=2)
    assert versions(loader) == {1}
    assert versions([*loader, *loader]) == {2}


def test_seeded_training_with_dropout_repeats():
    with pytest.warns(NbgpuWarning, match="repeats are the same"):
        random_items = nbgpu.echo(DataLoader(Items(noisy), 4, shuffle=True), passes=2)
    fixed_items = nbgpu.echo(DataLoader(numbers(), 4, shuffle=True), passes=2)
    for loader in (random_items, fixed_items, nbgpu.prefetch(fixed_items, device="cpu")):
        assert_same(trained(loader), trained(loader))


def shaken(batch):
    return batch[0] + torch.rand(batch[0].shape), batch[1]


@pytest.mark.parametrize(
    "build",
    [
        lambda dl, options: nbgpu.prefetch(nbgpu.echo(dl, passes=3), **options),
        lambda dl, options: nbgpu.echo(nbgpu.prefetch(dl, **options), passes=3),
        lambda dl, options: nbgpu.echo(nbgpu.preload(dl, **options), passes=3),
        lambda dl, options: nbgpu.preload(nbgpu.echo(dl, passes=3), **options),
        lambda dl, options: nbgpu.echo(
            nbgpu.prefetch(nbgpu.echo(dl, passes=2), **options), passes=3
        ),
    ],
)
def test_a_batch_transform_sees_each_repeat_whatever_the_order_of_the_lines(build):
    plain = DataLoader(Items(lambda i: (torch.zeros(2), i)), 4)
    loader = build(plain, {"device": "cpu", "batch_transform": shaken})
    assert versions(loader) == {3}
    assert len(loader) == 15
    assert "echo" in fixes_of(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_function_is_given_regrouped_items(workers):
    ragged = Items(lambda i: torch.full((i % 5 + 1,), i + 1), 32)
    loader = nbgpu.echo(
        DataLoader(ragged, 4, collate_fn=pad_sequence, num_workers=workers), passes=3
    )
    batches = list(loader)  # time comes first in these
    assert counts(batch[0] for batch in batches) == dict.fromkeys(range(1, 33), 3)
    assert len({frozenset(batch[0].tolist()) for batch in batches}) > 12
    for batch in batches:
        assert torch.equal((batch > 0).sum(0), (batch[0] - 1) % 5 + 1)


def test_batches_that_belong_together_stay_together():
    groups = [[0, 1, 2], [3, 4], [5, 6, 7], [8]]
    bucketed = DataLoader(range(9), batch_sampler=groups)
    uneven = [torch.tensor(group)[None] for group in groups]
    for plain in (bucketed, uneven):
        served = [sorted(batch.flatten().tolist()) for batch in nbgpu.echo(plain, passes=2)]
        assert sorted(served) == sorted(groups * 2)


@pytest.mark.parametrize("options", [{}, {"collate_fn": torch.stack}, {"batch_size": None}])
def test_editing_a_batch_reaches_neither_its_repeats_nor_the_data(options):
    data = torch.zeros(12, 2)
    for batch in nbgpu.echo(DataLoader(data, **{"batch_size": 3, **options}), passes=3):
        assert not batch.any()
        batch += 1
    assert not data.any()


def test_large_batches_which_are_gathered_ahead():
    large = DataLoader(Items(lambda i: (torch.full((200_000,), float(i)), i), 10), 2)
    loader, before = nbgpu.echo(large, passes=3), running()
    assert counts(x[:, -1] for x, _ in loader) == dict.fromkeys(range(10), 3)
    assert_same(epochs(loader, 1), epochs(loader, 1))
    next(iter(loader))
    assert_stopped(before)


def test_an_endless_stream():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.count()

    loader = nbgpu.echo(DataLoader(Endless(), 2), passes=2)
    assert counts(itertools.islice(loader, 16)) == dict.fromkeys(range(16), 2)
    with pytest.raises(TypeError):
        len(loader)


def test_ranks_cover_the_data_and_follow_set_epoch():
    def shares(epoch):
        for rank in range(2):
            sampler = DistributedSampler(range(40), num_replicas=2, rank=rank)
            loader = nbgpu.echo(DataLoader(range(40), 4, sampler=sampler), passes=2)
            loader.sampler.set_epoch(epoch)
            yield counts(loader)

    first, second = list(shares(0)), list(shares(1))
    assert first != second
    assert first[0] + first[1] == second[0] + second[1] == dict.fromkeys(range(40), 2)


def test_errors_and_breaks_leave_nothing_running():
    broken = threading.Event()
    dataset = Items(lambda i: 1 / 0 if broken.is_set() and i == 30 else i, 40)
    loader, before = nbgpu.echo(DataLoader(dataset, 2, num_workers=1), passes=2), running()
    next(iter(loader))
    assert_stopped(before)
    broken.set()
    with pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    assert_stopped(before)
    assert "lambda" in str(caught.value)


def test_building_it_leaves_the_random_streams_alone():
    state = torch.get_rng_state()
    with pytest.warns(NbgpuWarning):
        nbgpu.echo(DataLoader(Items(noisy), 4, shuffle=True), passes=2)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("passes", [0, -1, 2.5, "3", None, True])
def test_bad_passes_are_refused(passes):
    with pytest.raises(nbgpu.NbgpuError, match="whole number"):
        nbgpu.echo(DataLoader(range(4)), passes=passes)

"""Reading once, sharing, and giving memory back."""

import copy
import gc
import multiprocessing
import os
import pickle
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import datasets, transforms

import nbgpu
from nbgpu._adapters.datasets import from_tensors
from nbgpu._machine import host
from nbgpu._stores.budget import Budget
from tests.feed.helpers import Items, assert_same, epochs, write_pictures


def rows(length=20):
    return Items(lambda index: (torch.full((3,), index / 2), index), length)


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collection")
def test_deleting_or_releasing_frees_the_memory():
    loader = nbgpu.preload(data.DataLoader(rows(), 4))
    stored = weakref.ref(loader.dataset.tensors[0])
    next(iter(loader))
    del loader
    assert stored() is None

    loader = nbgpu.preload(data.DataLoader(rows(), 4))
    stored, midway = weakref.ref(loader.dataset.tensors[0]), iter(loader)
    next(midway)
    loader.release()
    assert stored() is None
    for batches in (midway, loader):
        with pytest.raises(nbgpu.NbgpuError, match="released"):
            list(batches)


def test_folds_share_one_copy_and_release_only_themselves():
    whole = nbgpu.preload(rows())
    whole._store.source.read = None  # nothing may be read from here on
    for fold in ([3, 1, 4], np.array([15, 9])):
        loader = nbgpu.preload(data.DataLoader(data.Subset(whole, fold), 4))
        assert loader.dataset._store.data is whole._store.data
        assert next(iter(loader))[1].tolist() == list(fold)
        loader.release()
    inner = nbgpu.preload(data.Subset(nbgpu.preload(data.Subset(whole, range(10, 20))), [-1, 2]))
    assert inner.tensors[1].tolist() == [19, 12]
    whole.release()
    with pytest.raises(nbgpu.NbgpuError, match="released"):
        inner[0]


def test_running_the_cell_again_is_harmless():
    loader = nbgpu.preload(data.DataLoader(rows(), 20))
    assert nbgpu.preload(loader) is loader
    assert nbgpu.preload(loader.dataset) is loader.dataset
    for _ in range(2):
        loader = nbgpu.preload(loader, batch_transform=lambda batch: batch[1] + 1)
    assert next(iter(loader)).tolist() == list(range(1, 21))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_takes_a_transform_of_its_own(tmp_path, duplicate):
    write_pictures(tmp_path)
    train = nbgpu.preload(datasets.ImageFolder(tmp_path, transforms.ToTensor()))
    valid = duplicate(train)
    valid.transform = transforms.PILToTensor()
    with pytest.warns(UserWarning, match="read again"):
        assert (train[0][0].dtype, valid[0][0].dtype) == (torch.float32, torch.uint8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", [transforms.Resize(8), transforms.RandomRotation(9)])
def test_a_preloaded_dataset_can_be_pickled(tmp_path, step):
    write_pictures(tmp_path)
    original = datasets.ImageFolder(tmp_path, transforms.Compose([step, transforms.ToTensor()]))
    preloaded = nbgpu.preload(original)
    assert_same(epochs(pickle.loads(pickle.dumps(preloaded))), epochs(original))


@pytest.mark.filterwarnings("error")
def test_a_preloaded_dataset_can_be_wrapped_and_preloaded_again(tmp_path):
    write_pictures(tmp_path)
    original = datasets.ImageFolder(tmp_path, transforms.Compose([transforms.ToTensor()]))
    preloaded, noisy = nbgpu.preload(original), transforms.Compose([transforms.ColorJitter(0.5)])
    wrapped = [Items(lambda i, d=d: noisy(d[i][0].cpu())) for d in (preloaded, original)]
    assert_same(epochs(nbgpu.preload(wrapped[0])), epochs(data.Subset(wrapped[1], range(20))))


@pytest.mark.parametrize("fix", [nbgpu.preload, nbgpu.cache])
def test_a_dataset_may_hold_a_dead_weak_reference(fix):
    dataset = rows()
    dataset.trainer = weakref.proxy(rows())
    assert fix(dataset)[3][1] == 3


def test_data_that_will_not_fit_is_refused_from_a_sample():
    read = []
    huge = Items(lambda index: read.append(index) or torch.full((1000,), 0.1), 10**12)
    with pytest.raises(nbgpu.NbgpuError, match=r"needs 4,000 TB, and there is room for .*Subset"):
        nbgpu.preload(huge)
    assert len(set(read)) <= 8


def test_room_is_left_for_the_model():
    assert Budget(free=1000, total=1000).room == 700
    assert Budget(free=200, total=1000).room == 100
    assert Budget(free=900, total=1000, model_needs=700).room == 130
    assert Budget(free=900, total=1000, model_needs=950).room == 0


def test_ranks_each_get_a_part_of_the_ram(monkeypatch):
    monkeypatch.setattr(host, "ram", lambda: host.Space(0, 10_000))
    assert len(nbgpu.preload(np.zeros(4000, np.uint8), device="cpu")) == 4000
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(nbgpu.NbgpuError, match=r"room for 3\.5 kB.*divided among 2 ranks"):
        nbgpu.preload(np.zeros(4000, np.uint8), device="cpu")


def test_a_failing_item_is_named_with_its_file(tmp_path):
    paths = write_pictures(tmp_path, 60)
    paths[31].write_bytes(paths[31].read_bytes()[:90])
    with pytest.raises(nbgpu.NbgpuError, match=r"Item 45 \(.*031\.png\) cannot be read") as caught:
        nbgpu.preload(datasets.ImageFolder(tmp_path, transforms.ToTensor()))
    assert isinstance(caught.value.__cause__, OSError)


def slowly(make):
    return lambda index: time.sleep(0.004) or make(index)


@pytest.mark.skipif(host.usable_cores() < 2, reason="needs two cores")
def test_slow_items_are_read_in_workers_with_a_progress_bar(capsys):
    readers = nbgpu.preload(Items(slowly(lambda i: os.getpid()), 200), freeze=True).tensors[0]
    assert len(set(readers.tolist()) - {os.getpid()}) > 1
    assert "200/200" in capsys.readouterr().err


def preloaded_length():
    return len(nbgpu.preload(Items(slowly(int), 200), device="cpu"))


def test_a_process_that_cannot_have_children_reads_by_itself():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(preloaded_length).get(60) == 200


def test_a_file_that_is_open_already_is_not_shared_with_workers(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(200)))
    with (tmp_path / "bytes").open("rb", buffering=0) as file:

        def read(index):
            file.seek(index)
            time.sleep(0.003)
            return file.read(1)[0]

        assert nbgpu.preload(Items(read, 200)).tensors[0].tolist() == list(range(200))


@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interrupt_or_error_leaves_nothing_behind(error):
    parent, threads = os.getpid(), set(threading.enumerate())

    def read(index):
        if index == 190:
            raise error if os.getpid() == parent else ValueError
        return torch.full((7, 11), 0.1)

    with pytest.raises((KeyboardInterrupt, nbgpu.NbgpuError)) as caught:
        nbgpu.preload(Items(slowly(read), 203))
    assert caught.traceback  # held, as a notebook holds it
    assert not [o for o in gc.get_objects() if type(o) is torch.Tensor and o.shape == (203, 7, 11)]
    assert not multiprocessing.active_children()
    assert not [thread for thread in {*threading.enumerate()} - threads if "tqdm" in thread.name]


def test_from_tensors_serves_floats_without_a_copy():
    x = torch.arange(256, dtype=torch.uint8).view(4, 1, 8, 8)
    dataset = from_tensors(x, torch.arange(4), scaled=True)
    assert dataset.tensors[0] is x
    assert_same(next(iter(dataset.loader(4))), [x / 255, torch.arange(4)])

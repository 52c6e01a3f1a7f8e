"""Cached datasets and loaders give what the originals give, with fresh augmentation."""

import copy
import pickle
import random
from contextlib import nullcontext

import albumentations
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

import nbgpu
from nbgpu import NbgpuError
from nbgpu._batches import same
from nbgpu._errors import NbgpuWarning
from tests.cache.helpers import Numbers, row
from tests.feed.helpers import epochs

pytestmark = pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")


class Photos(Dataset):
    def __init__(self, paths, transform):
        self.table = pd.DataFrame({"path": paths, "label": range(len(paths))})
        self.transform, self.reads = transform, 0

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        self.reads += 1
        entry = self.table.iloc[index]
        image = Image.open(entry.path).convert("RGB")
        return {"image": self.transform(image), "label": entry.label, "path": entry.path}


class Inline(Photos):
    def __getitem__(self, index):
        entry = self.table.iloc[index]
        pixels = np.array(Image.open(entry.path), np.float32)
        start = random.randrange(8)
        pixels *= np.random.rand()
        return pixels[start : start + 8], entry.label


class Albumented(Photos):
    def __getitem__(self, index):
        image = np.array(Image.open(self.table.path[index]))
        result = self.transform(image=image, mask=image[..., 0])
        return result["image"], result["mask"]


def compose(*steps):
    return transforms.Compose([transforms.Resize(16), *steps, transforms.ToTensor()])


def albumented(paths):
    steps = [albumentations.Resize(16, 16), albumentations.RandomCrop(8, 8)]
    return Albumented(paths, albumentations.Compose(steps, seed=1))


KINDS = {
    "fixed": lambda paths: Photos(paths, compose()),
    "pipeline": lambda paths: Photos(paths, compose(transforms.RandomCrop(8))),
    "v2": lambda paths: Photos(paths, v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip()])),
    "inline": lambda paths: Inline(paths, None),
    "albumentations": albumented,
    "folder": lambda paths: datasets.ImageFolder(
        paths[0].rsplit("/", 2)[0], compose(transforms.ColorJitter(0.5))
    ),
    "subset": lambda paths: data.Subset(KINDS["pipeline"](paths + paths), range(10, 34)),
    "concat": lambda paths: KINDS["pipeline"](paths[:12]) + KINDS["pipeline"](paths[12:]),
    "tensors": lambda paths: data.TensorDataset(torch.arange(48.0).view(24, 2), torch.arange(24)),
    "list": lambda paths: [(np.full(3, number), number) for number in range(24)],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_same_batches_under_the_same_seeds(kind, workers, paths):
    def loader():
        return DataLoader(KINDS[kind](paths), 5, shuffle=True, num_workers=workers)

    cached = nbgpu.cache(loader())
    assert same(epochs(cached, 3), epochs(loader(), 3))
    assert row(cached, "RAM") == (48, 24)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_dataset_finds_the_folder(kind, paths, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    list(DataLoader(nbgpu.cache(KINDS[kind](paths), folder=folder), 4))
    again = nbgpu.cache(KINDS[kind](paths), folder=folder)
    assert same(epochs(DataLoader(again, 4), 1), epochs(DataLoader(KINDS[kind](paths), 4), 1))
    assert row(again, "disk") == (24, 24)


def test_probing_leaves_no_trace(paths):
    dataset, state = KINDS["pipeline"](paths), torch.get_rng_state()
    nbgpu.cache(dataset)
    assert dataset.reads == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_it_is_a_dataset_like_the_original():
    original = Numbers(6)
    cached = nbgpu.cache(original)
    assert (len(cached), cached.width) == (6, original.width)
    for index in (-1, np.int64(5), torch.tensor(5)):
        assert same(cached[index], original[5])
    assert row(cached, "RAM") == (2, 1)
    assert len(list(cached)) == 6
    assert nbgpu.cache(cached) is cached
    assert nbgpu.cache(cached, ram="1MB").__wrapped__ is original
    assert same(pickle.loads(pickle.dumps(cached))[2], original[2])
    cached.release()
    assert row(cached, "RAM") == (0, 0)
    assert same(cached[1], original[1])
    assert len(nbgpu.cache(Numbers(0))) == 0


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "change",
    [
        lambda ds: setattr(ds, "transform", compose(transforms.RandomCrop(4))),
        lambda ds: ds.transform.transforms.insert(1, transforms.RandomVerticalFlip()),
        lambda ds: setattr(ds.transform.transforms[0], "size", 10),
        lambda ds: setattr(ds, "table", ds.table[::-1]),
        lambda ds: ds.table.loc.__setitem__((3, "label"), 99),
    ],
)
def test_changes_between_epochs_are_followed(change, workers, paths):
    dataset = KINDS["fixed"](paths)
    plain = DataLoader(dataset, 6, num_workers=workers)
    cached = nbgpu.cache(plain)
    before = epochs(cached, 2)
    change(cached.dataset)
    assert same(epochs(cached, 2), epochs(plain, 2))
    assert not same(epochs(plain, 2), before)


def test_other_random_steps_reuse_the_fixed_part(paths):
    cached = nbgpu.cache(KINDS["pipeline"](paths))
    list(cached)
    other = copy.deepcopy(cached)
    other.transform = compose(transforms.RandomCrop(4))
    assert {item["image"].shape[1] for item in other} == {4}
    assert {item["image"].shape[1] for item in cached} == {8}
    assert row(cached, "RAM") == (48, 24)


class RarelyRandom(Numbers):
    def __getitem__(self, index):
        return index + (random.random() if index == 501 else 0.0)


def test_a_rare_random_item_stays_fresh():
    cached = nbgpu.cache(RarelyRandom(1000))
    with pytest.warns(NbgpuWarning, match="Item 501"):
        assert len({cached[501] for _ in range(4)}) == 4


class Hidden(Numbers):
    def __getitem__(self, index):
        return index + (np.random.default_rng().random() < 0.1)


class RandomPairs(Numbers):
    def __getitem__(self, index):
        return super().__getitem__(random.randrange(len(self)))


@pytest.mark.parametrize("kind", [Hidden, RandomPairs])
def test_randomness_that_cannot_be_split_off_is_refused(kind):
    with pytest.raises(NbgpuError, match=r"(?s)random.*put @nbgpu.cache on it") as refusal:
        nbgpu.cache(kind(50))
    assert "freeze=True" not in str(refusal.value)


class Lazy(Numbers):
    def __init__(self, path):
        self.path, self.file, self.length = path, None, 12

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(self.path, "rb")  # noqa: PTH123, SIM115
        self.file.seek(index)
        return self.file.read(1)[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_opened_on_first_use(tmp_path, workers):
    (tmp_path / "rows.bin").write_bytes(bytes(range(12)))
    dataset = Lazy(tmp_path / "rows.bin")
    cached = nbgpu.cache(DataLoader(dataset, 3, num_workers=workers))
    assert dataset.file is None
    assert [torch.cat(epoch).tolist() for epoch in epochs(cached, 2)] == [[*range(12)]] * 2
    assert row(cached, "RAM") == (12, 12)


class Batched(Numbers):
    def __getitem__(self, index):
        return torch.arange(100.0)[index]


LOADERS = {
    "drop last": lambda: DataLoader(Numbers(23), 4, shuffle=True, drop_last=True),
    "weighted": lambda: DataLoader(Numbers(9), 4, sampler=data.WeightedRandomSampler([1] * 9, 30)),
    "batch sampler": lambda: DataLoader(Numbers(9), batch_sampler=[[1, 2], [8], [2, 2, 0]]),
    "collate": lambda: DataLoader(Numbers(9), 4, collate_fn=lambda items: items[::-1]),
    "unbatched": lambda: DataLoader(Numbers(9), None),
    "whole batches": lambda: DataLoader(
        Batched(9), None, sampler=data.BatchSampler(range(9), 4, False)
    ),
    "persistent": lambda: DataLoader(Numbers(9), 2, True, num_workers=2, persistent_workers=True),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("gpu", [0, 5 * 72])
def test_kinds_of_loader(kind, gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    plain = LOADERS[kind]()
    unstacked = gpu and kind in ("collate", "unbatched")
    with pytest.warns(NbgpuWarning, match="nothing on the GPU") if unstacked else nullcontext():
        cached = nbgpu.cache(LOADERS[kind](), gpu=gpu)
    assert (len(cached), cached.batch_size) == (len(plain), plain.batch_size)
    assert same(epochs(cached, 3), epochs(plain, 3))
    assert row(cached, "GPU" if gpu and not unstacked else "RAM")[0] > 0
    assert nbgpu.cache(cached, gpu=gpu) is cached


@pytest.mark.parametrize("gpu", [0, 500])
def test_distributed_sampler_and_set_epoch(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(fix, rank):
        dataset = Numbers(21)
        loader = fix(DataLoader(dataset, 4, sampler=data.DistributedSampler(dataset, 2, rank)))
        return [loader.sampler.set_epoch(epoch) or list(loader) for epoch in range(3)]

    for rank in range(2):
        assert same(run(lambda dl: nbgpu.cache(dl, gpu=gpu), rank), run(lambda dl: dl, rank))


@pytest.mark.parametrize("kind", ["fixed", "pipeline"])
@pytest.mark.parametrize("outer", ["preload", "prefetch"])
def test_it_composes_in_either_order(kind, outer, paths):
    def fix(loader):
        return getattr(nbgpu, outer)(loader, device="cpu")

    def loader():
        return DataLoader(KINDS[kind](paths), 5, shuffle=True)

    for both in (fix(nbgpu.cache(loader())), nbgpu.cache(fix(loader()))):
        assert same(epochs(both, 2), epochs(fix(loader()), 2))


def test_the_watch_sees_it():
    loader = nbgpu.cache(DataLoader(Numbers(40), 4))
    with nbgpu.watch(show=False) as run:
        list(loader)
    assert (run.steps, run._read().loaders[0].fixes) == (10, ["cache"])

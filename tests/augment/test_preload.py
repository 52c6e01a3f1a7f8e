"""When `preload` batches the random steps, and what it says when it does not."""

import pickle
import re
import threading
import time

import albumentations as A
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms as T
from torchvision.transforms import v2

import nbgpu
from nbgpu._augment.pipeline import Augmentation
from nbgpu._errors import NbgpuWarning
from nbgpu._stores.batched import rest
from nbgpu._stores.batched.call import BatchedCall
from tests.feed.helpers import Items, assert_same, pixels, seed


class Photos(Dataset):
    """They differ in size, and in colour."""

    def __init__(self, *steps, length=24, size=lambda index: (20 + index % 7, 30 - index % 5)):
        self.transform, self.length, self.size = T.Compose([*steps, T.ToTensor()]), length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        colour = index % 256, 255 - index % 256, 7
        return self.transform(Image.new("RGB", self.size(index), colour)), index


class Slow:
    def __call__(self, image):
        time.sleep(0.02)
        return image


def crop():
    return T.RandomResizedCrop(8)


def is_batched(loader):
    return not loader.dataset._store.data.is_unfinished


def assert_own_colours(loader):
    served = 0
    for x, y in loader:
        assert torch.equal(
            (x[:, 0] * 255).round().long(), (y % 256).view(-1, 1, 1).expand_as(x[:, 0])
        )
        served += len(y)
    assert served == len(loader.dataset)


def test_photos_of_differing_sizes_are_served_with_their_labels(capsys):
    loader = nbgpu.preload(DataLoader(Photos(crop()), 5, shuffle=True), batch_augment=True)
    assert is_batched(loader)
    assert_own_colours(loader)
    assert_own_colours(pickle.loads(pickle.dumps(nbgpu.preload(loader.dataset).loader(5))))
    assert_own_colours(nbgpu.preload(DataLoader(Subset(loader.dataset, [9, 3, 20]), 2)))
    assert capsys.readouterr().out == ""


def test_photos_larger_than_the_samples_still_fit_in():
    def size(index):
        return (200, 150) if index in (151, 152, 290) else (10 + index % 2, 10)

    photos = Photos(crop(), length=300, size=size)
    loader = nbgpu.preload(DataLoader(photos, 64), batch_augment=True)
    assert_own_colours(loader)


def test_one_stray_size_among_photos_keeps_them_batched():
    photos = Photos(crop(), length=90, size=lambda index: (200, 190 if index == 46 else 200))
    assert_own_colours(nbgpu.preload(DataLoader(photos, 64), batch_augment=True))


def test_a_single_item_of_them_equals_the_original_under_equal_seeds():
    steps = T.Compose([crop(), T.ColorJitter(0.4, hue=0.1), T.ToTensor()])
    dataset = Items(lambda i: steps(Image.fromarray(pixels(i, (20 + i, 30, 3)))), 6)
    preloaded = nbgpu.preload(dataset, batch_augment=True)
    seed(4)
    item = preloaded[3]
    seed(4)
    assert_same(item, dataset[3])


def test_switched_off_it_makes_the_originals_draws():
    steps = T.Compose([T.RandomHorizontalFlip(), T.RandomCrop(4), T.ToTensor()])
    original = DataLoader(Items(lambda i: steps(Image.fromarray(pixels(i))), 12), 4, shuffle=True)
    loader = nbgpu.preload(nbgpu.preload(original), batch_augment=False)
    seed(1)
    ours = list(loader)
    seed(1)
    assert_same(ours, list(original))


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([crop(), Slow()], r"Slow has no batched version; it takes \d\d+ ms of their \d\d+ ms"),
        ([crop(), T.RandomApply([Slow()], 1)], r"Slow has no .* its RandomApply takes \d\d+ ms"),
        ([T.ColorJitter(0.2), crop()], "ColorJitter comes before the images have one size"),
        ([crop(), T.RandomApply([T.Grayscale()]), T.Grayscale()], "another size or type"),
    ],
)
def test_a_step_that_cannot_be_batched_is_named_with_its_cost(capsys, steps, words):
    original = DataLoader(Photos(*steps, length=3), 3)
    loader = nbgpu.preload(original)
    assert not is_batched(loader)
    assert re.search(words, capsys.readouterr().out)
    with pytest.raises(nbgpu.NbgpuError, match=words):
        nbgpu.preload(original, batch_augment=True)


def test_an_unknown_step_of_albumentations_is_named(capsys):
    steps = A.Compose([A.HorizontalFlip(), A.OneOf([A.CLAHE(), A.VerticalFlip()])])
    nbgpu.preload(Items(lambda index: steps(image=pixels(index))["image"], 4))
    assert "CLAHE has no batched version; its OneOf takes" in capsys.readouterr().out


@pytest.mark.parametrize(("own", "workers", "batches"), [(9, 0, True), (3, 0, True), (3, 2, False)])
def test_a_cpu_takes_the_quicker_way(monkeypatch, own, workers, batches):
    monkeypatch.setattr(rest, "usable_cores", lambda: 2)
    monkeypatch.setattr(BatchedCall, "seconds", lambda *_: 2)
    monkeypatch.setattr(Augmentation, "own_seconds", lambda _: own)
    loader = nbgpu.preload(DataLoader(Photos(crop()), 4, num_workers=workers), device="cpu")
    assert is_batched(loader) == batches


def test_a_changed_setting_is_followed_and_an_unknown_step_is_run(monkeypatch):
    monkeypatch.setattr(BatchedCall, "seconds", lambda _: 0)
    photos = Photos(crop())
    loader = nbgpu.preload(DataLoader(photos, 24))
    assert is_batched(loader)
    photos.transform.transforms[0].size = 5, 6
    assert next(iter(loader))[0].shape == (24, 3, 5, 6)
    photos.transform.transforms.append(torch.neg)
    with pytest.warns(NbgpuWarning, match="has changed"):
        assert next(iter(loader))[0].max() <= 0


@pytest.mark.parametrize("value", ["yes", 1.5])
def test_the_option_is_checked(value):
    with pytest.raises(nbgpu.NbgpuError, match="batch_augment"):
        nbgpu.preload(Photos(crop()), batch_augment=value)


def test_a_seeded_batch_is_the_same_with_any_threads_and_leaves_none():
    noise = [v2.RandomErasing(1, value="random"), v2.GaussianNoise()]
    steps = T.Compose([T.RandomResizedCrop(200), T.ColorJitter(0.4), T.ToTensor(), *noise])
    dataset = Items(lambda _: steps(Image.fromarray(pixels(0))), 40)
    loader = nbgpu.preload(DataLoader(dataset, 40), batch_augment=True)
    before, running, batches = torch.get_num_threads(), threading.active_count(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            seed(0)
            batches.append(next(iter(loader)))
            assert (torch.get_num_threads(), threading.active_count()) == (threads, running)
    finally:
        torch.set_num_threads(before)
    assert_same(*batches)
    assert len(batches[0].flatten(1)[:, :100].unique(dim=0)) == 40


def test_an_unused_iterator_of_a_batching_cache_leaves_the_order_alone():
    def order(fix):
        generator, flip = torch.Generator().manual_seed(2), T.Compose([T.RandomHorizontalFlip()])
        images = Items(lambda index: (index, flip(torch.ones(3, 4, 4) * index)), 12)
        loader = fix(DataLoader(images, 12, shuffle=True, generator=generator))
        iter(loader)
        return next(iter(loader))[0].tolist()

    assert order(lambda dl: nbgpu.cache(dl, gpu="1MB", batch_augment=True)) == order(lambda dl: dl)

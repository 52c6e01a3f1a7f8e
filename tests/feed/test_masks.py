"""Masks, and what `__getitem__` does after its pipeline, run on whole batches."""

import pickle
from functools import partial

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from torch.utils.data import DataLoader

import nbgpu
from nbgpu import NbgpuError
from nbgpu._batches import flatten, same
from nbgpu._errors import NbgpuWarning
from tests.split import shapes
from tests.split.shapes import READINGS, Shapes, overlap


def batched(dataset, **options):
    loader = DataLoader(dataset, batch_size=40)
    return nbgpu.preload(loader, device="cpu", batch_augment=True, **options)


@pytest.mark.parametrize("reading", READINGS)
def test_where_nothing_is_left_to_chance_batches_are_the_originals(reading):
    dataset = Shapes(reading, p=1.0, crop=14)
    (ours,), (theirs,) = batched(dataset), DataLoader(dataset, batch_size=40)
    assert same(ours, theirs, tolerance=1e-6)
    assert all(field.is_contiguous() for field in flatten(ours)[0])


@pytest.mark.parametrize("reading", [shapes.by_numpy, shapes.second_compose, shapes.v2_target])
def test_masks_follow_their_images_through_fresh_draws(reading):
    loader = batched(Shapes(reading))
    (first,), (second,) = loader, loader
    assert overlap(first) == overlap(second) == 1
    assert not same(first, second)


@pytest.mark.parametrize("reading", [shapes.with_questions, shapes.v2_mask])
@pytest.mark.parametrize("fix", [nbgpu.prefetch, partial(nbgpu.cache, gpu="10kB")])
def test_the_other_fixes_batch_masks_too(fix, reading):
    loader = fix(DataLoader(Shapes(reading), batch_size=40), batch_augment=True)
    (first,), (second,) = loader, loader
    assert overlap(first) == overlap(second) == 1
    assert not same(first, second)


def test_two_views_have_their_own_draws():
    ((first, second),) = batched(Shapes(shapes.two_views))
    assert (first != second).flatten(1).any(1).sum() > 20


@pytest.mark.parametrize("reading", [shapes.v2_mask, shapes.single_steps, shapes.two_views])
def test_an_item_is_the_original_under_equal_seeds(reading):
    dataset = Shapes(reading)
    items = []
    for source in (dataset, nbgpu.preload(dataset, device="cpu", batch_augment=True)):
        torch.manual_seed(0)
        items.append([source[index] for index in range(10)])
    assert same(*items)


def test_a_step_with_no_batched_equal_leaves_the_epoch_as_it_was():
    def epoch(fix):
        dataset = Shapes(shapes.long_mask)
        steps = [A.RandomCrop(12, 12), A.RandomGridShuffle(), ToTensorV2()]
        dataset.tensors = A.Compose(steps, seed=1)
        return list(fix(DataLoader(dataset, batch_size=8)))

    assert same(epoch(lambda loader: nbgpu.preload(loader, device="cpu")), epoch(iter))


def test_masks_follow_photos_of_differing_sizes():
    def reading(self, image, mask, index):
        out = self.arrays(
            image=image[index % 3 :, index % 4 :], mask=mask[index % 3 :, index % 4 :]
        )
        return out["image"].transpose(2, 0, 1) / 255, out["mask"]

    dataset = Shapes(reading)
    dataset.arrays = A.Compose([A.VerticalFlip(), A.RandomCrop(10, 10), A.HorizontalFlip()])
    (batch,) = batched(dataset)
    assert overlap(batch) == 1


def test_an_operation_that_copies_is_named():
    def reading(self, image, mask, index):
        return self.arrays(image=image)["image"][..., [2, 1, 0]]

    with pytest.raises(NbgpuError, match=r"getitem\(...\) after them has no batched version"):
        batched(Shapes(reading))


@pytest.mark.parametrize(
    "operation",
    [
        np.sort,
        lambda image: image + np.uint8(1),
    ],
    ids=["untraceable", "traceable"],
)
def test_an_item_outside_the_sample_may_take_another_branch(operation):
    def reading(self, image, mask, index):
        image = self.arrays(image=image)["image"]
        return torch.tensor(operation(image) if index == 17 else image)

    dataset = Shapes(reading, p=1.0, crop=14)
    loader = DataLoader(dataset, batch_size=40)
    assert same(list(nbgpu.preload(loader, device="cpu")), list(loader))


@pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")
def test_later_changes_are_followed():
    dataset = Shapes(shapes.mask_with_a_channel, p=0.0, crop=14)
    del dataset.arrays  # it has the same steps, and is never called
    loader, plain = batched(dataset), DataLoader(dataset, batch_size=40)
    dataset.tensors.transforms[2].p = 1.0  # which needs no reading, and so no warning
    assert same(list(loader), list(plain), tolerance=1e-6)
    dataset.scale = 1000
    with pytest.warns(NbgpuWarning, match="has changed"):
        assert same(list(loader), list(plain), tolerance=1e-6)


def test_it_can_be_pickled():
    data = nbgpu.preload(Shapes(shapes.with_questions), device="cpu", batch_augment=True)
    (batch,) = pickle.loads(pickle.dumps(data)).loader(40)
    assert overlap(batch) == 1

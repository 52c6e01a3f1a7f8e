"""Masks and the operations after a pipeline, on the card."""

import pytest
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._batches import flatten, same
from tests.split import shapes
from tests.split.shapes import Shapes, overlap

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("reading", [shapes.by_numpy, shapes.second_compose, shapes.v2_mask])
def test_masks_follow_their_images_with_no_wait(reading, counts):
    loader = nbgpu.preload(DataLoader(Shapes(reading), batch_size=20))
    batches = iter(loader)
    next(batches)
    with counts() as asked:
        batch = next(batches)
    assert (asked.syncs, overlap(batch)) == (0, 1)
    assert asked.launches <= 40
    assert all(field.is_cuda for field in flatten(batch)[0])


@pytest.mark.parametrize("reading", [shapes.by_hand, shapes.with_questions])
def test_operations_give_what_they_do_on_the_host(reading):
    plain = DataLoader(Shapes(reading, p=1.0, crop=14), batch_size=20)
    assert same(list(nbgpu.preload(plain, batch_augment=True)), list(plain), tolerance=1e-6)

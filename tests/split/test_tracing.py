"""Masks and the operations after a pipeline are recorded, and any other use rules that out."""

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from nbgpu._adapters.torch_source import TorchSource
from nbgpu._items.probe import Probe
from nbgpu._items.reader import ItemReader
from nbgpu._items.split.pausing import PausingSplit
from nbgpu._items.split.tracing import TracingSplit
from tests.split.shapes import READINGS, Shapes, long_mask


def split_of(dataset, traces=True):
    """A reader takes a split only if it gives the sample's items under equal seeds."""
    return ItemReader(Probe(TorchSource(dataset)), traces=traces).split


@pytest.mark.parametrize("reading", READINGS)
def test_what_people_write_is_traced(reading):
    assert isinstance(split_of(Shapes(reading)), TracingSplit)


def test_nothing_is_traced_unasked():
    assert isinstance(split_of(Shapes(long_mask), traces=False), PausingSplit)


def branches_on_values(self, image, mask, index):
    out = self.arrays(image=image, mask=mask)
    return out["image"], out["mask"] if out["mask"].any() else 1 - out["mask"]


def branches_on_size(self, image, mask, index):
    image = self.arrays(image=image)["image"]
    return image if image.shape[0] == 3 else image / 255


def joins_two(self, image, mask, index):
    out = self.arrays(image=image, mask=mask)
    return out["image"] * out["mask"][..., None]


def assigns(self, image, mask, index):
    out = self.arrays(image=image, mask=mask)
    out["mask"][out["mask"] == 255] = 0  # it changes nothing in this data
    return out


def edits_an_alias(self, image, mask, index):
    image = self.tensors(image=image)["image"]
    first = image[0]
    image *= 1 + (index == 17)
    return image, first


def swallows_errors(self, image, mask, index):
    out = self.arrays(image=image, mask=mask)
    try:
        is_large = bool(out["mask"].sum() > 1000)
    except Exception:
        return image, mask
    return out["image"], is_large


def with_boxes(self, image, mask, index):
    return self.boxes(image=image, bboxes=[[2, 2, 9, 9, 1]])


def with_a_changed_label(self, image, mask, index):
    return self.relabels(Image.fromarray(image), index)


def rarely_swapped(label):
    return -1 if label == 17 else label


@pytest.mark.parametrize(
    "reading",
    [
        *(branches_on_values, branches_on_size, joins_two, assigns, edits_an_alias),
        *(swallows_errors, with_boxes, with_a_changed_label),
    ],
)
def test_any_other_use_is_left_to_pausing(reading):
    dataset = Shapes(reading)
    dataset.boxes = A.Compose([A.HorizontalFlip()], bbox_params=A.BboxParams("pascal_voc"))
    dataset.relabels = v2.Compose([v2.RandomHorizontalFlip(), v2.Lambda(rarely_swapped, int)])
    assert isinstance(split_of(dataset), PausingSplit)


def test_a_branch_outside_the_sample_shows_its_draws():
    def reading(self, image, mask, index):
        image = self.arrays(image=image)["image"]
        return torch.from_numpy(np.sort(image) if index == 17 else image)

    probe = Probe(TorchSource(Shapes(reading)))
    split = ItemReader(probe, traces=True).split_of(probe)
    with probe.quietly():
        assert [index for index in range(40) if probe.draws(index, split.fixed)] == [17]

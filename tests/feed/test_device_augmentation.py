"""Crop, flip, erase and normalize run on the device, with a draw for each sample."""

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import v2

import nbgpu
from tests.feed.helpers import Items, assert_same, pixels, seed

COUNT = 500
COLOUR, GREY = pixels(0, (5, 6, 3)), pixels(0, (5, 6))
STATISTICS = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)


def torchvision(image, module, *steps):
    pipeline = module.Compose(steps)
    return Items(lambda index: (pipeline(image), index), COUNT)


def albumentations(image, *steps):
    pipeline = A.Compose(steps)
    for number, step in enumerate(steps):  # Compose's own seed would make all steps draw alike
        step.set_random_seed(number)
    return Items(lambda index: (pipeline(image=image)["image"], index), COUNT)


def picture(*steps, module=v1, image=COLOUR):
    return torchvision(Image.fromarray(image), module, *steps)


DATASETS = {
    "cifar": picture(
        v1.RandomCrop((5, 6), padding=1, fill=(9, 8, 7)),
        v1.RandomHorizontalFlip(),
        v1.ToTensor(),
        v1.Normalize(*STATISTICS),
    ),
    "grey": picture(v1.RandomVerticalFlip(), v1.CenterCrop(4), v1.ToTensor(), image=GREY),
    "after a resize": picture(v1.Resize((4, 4)), v1.RandomCrop(3), v1.PILToTensor()),
    "after normalizing": picture(v1.ToTensor(), v1.Normalize(*STATISTICS), v1.RandomCrop(5, 1)),
    **{
        f"{mode} {module.__name__}": picture(
            module.RandomCrop((5, 6), padding=(2, 1, 0, 3), padding_mode=mode),
            module.PILToTensor(),
            module=module,
        )
        for mode, module in [("edge", v1), ("reflect", v1), ("symmetric", v2), ("constant", v2)]
    },
    "v2": picture(
        v2.ToImage(),
        v2.RandomCrop(5, padding=(1, 2)),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(*STATISTICS),
        module=v2,
    ),
    "albumentations": albumentations(
        COLOUR, A.RandomCrop(4, 4), A.HorizontalFlip(), A.Normalize(), ToTensorV2()
    ),
    "arrays out": albumentations(GREY, A.VerticalFlip(), A.HorizontalFlip()),
}


def whole_batch(loader):
    seed(0)
    return next(iter(loader))[0]


@pytest.mark.parametrize("name", DATASETS)
def test_one_batch_has_exactly_the_originals_variants(name):
    original = data.DataLoader(DATASETS[name], COUNT)
    preloaded = nbgpu.preload(original)
    assert preloaded.dataset.tensors[0].dtype == torch.uint8
    ours, theirs = whole_batch(preloaded), whole_batch(original)
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    ours, theirs = (batch.cpu().flatten(1).double().unique(dim=0) for batch in (ours, theirs))
    assert len(ours) > 1
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["cifar", "grey", "v2", "after normalizing"])
def test_a_single_item_equals_the_original_under_equal_seeds(name):
    preloaded = nbgpu.preload(DATASETS[name])
    seed(4)
    item = preloaded[7]
    seed(4)
    assert_same(item, DATASETS[name][7])


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("value", [0, "random"])
def test_erasing_covers_rectangles_as_the_original_does(module, value):
    dataset = torchvision(torch.ones(3, 16, 16), module, module.RandomErasing(0.7, value=value))
    original = data.DataLoader(dataset, COUNT)
    preloaded = nbgpu.preload(original)
    assert preloaded.dataset.tensors
    ours, theirs = ((whole_batch(dl)[:, 0] != 1).cpu() for dl in (preloaded, original))
    assert torch.equal(ours, ours.any(2, keepdim=True) & ours.any(1, keepdim=True))
    assert ours.flatten(1).any(1).float().mean() == pytest.approx(0.7, abs=0.07)
    np.testing.assert_allclose(ours.float().mean(0), theirs.float().mean(0), atol=0.1)
    assert abs(ours.float().mean() - theirs.float().mean()) < 0.02


def test_a_subclass_of_a_known_step_is_run_as_it_is():
    class Inverting(v1.RandomHorizontalFlip):
        def forward(self, image):
            return 1 - super().forward(image)

    preloaded = nbgpu.preload(torchvision(torch.ones(1, 4, 4), v1, Inverting()))
    assert not whole_batch(preloaded.loader(8, num_workers=0)).any()

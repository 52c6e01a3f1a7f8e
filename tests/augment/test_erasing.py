"""Batched erasing covers what the libraries cover, with what they cover it with."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from timm.data.random_erasing import RandomErasing as TimmErasing
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbgpu._augment.effects import erasing, recognising
from nbgpu._augment.images import Images
from nbgpu._augment.step import Form

COUNT, BLANK = 600, 7
STEPS = {
    "v1": v1.RandomErasing(0.7, value=(1, 2, 3)),
    "v1 that often finds no place": v1.RandomErasing(1, scale=(0.6, 0.9)),
    "v2 noise": v2.RandomErasing(0.7, value="random"),
    "timm const": TimmErasing(0.7, device="cpu"),
    "timm rand": TimmErasing(0.7, mode="rand", max_count=3, device="cpu"),
    "timm pixel": TimmErasing(0.7, mode="pixel", min_count=2, device="cpu"),
    "Erasing": A.Erasing(fill="random", p=0.7),
    "fractions": A.CoarseDropout((1, 12), (0.1, 0.3), (0.05, 0.2), fill=(1, 2, 3), p=0.7),
    "pixels": A.CoarseDropout((2, 4), (2, 6), (3, 40), fill="random_uniform", p=1),
}


@pytest.fixture(params=["erase_each", "erase_all"], autouse=True)
def kernel(request, monkeypatch):
    monkeypatch.setattr(erasing, "erase_each", getattr(erasing, request.param))


def summary(images):
    covered = (images != BLANK).any(1).float()
    rows, columns, values = covered.sum(2), covered.sum(1), images.flatten(1).float()
    place = (rows.argmax(1), columns.argmax(1))
    colours = torch.tensor([len(image.unique()) for image in values])
    return rows.sum(1), rows.amax(1), columns.amax(1), *place, *values.aminmax(dim=1), colours


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_holes_and_fills_have_the_originals_distribution(step):
    random.seed(0)
    torch.manual_seed(0)
    if isinstance(step, A.BasicTransform):
        step.set_random_seed(0)
        form, blank = Form("array", torch.uint8, 3), np.full((20, 28, 3), BLANK, np.uint8)
        plain = [torch.from_numpy(step(image=blank)["image"]).movedim(2, 0) for _ in range(COUNT)]
    else:
        form = Form("tensor", torch.float32, 3)
        plain = [step(torch.full((3, 20, 28), float(BLANK))) for _ in range(COUNT)]
    blanks = torch.full((COUNT, 3, 20, 28), BLANK, dtype=form.dtype)
    batched = recognising.recognise(step, form)(Images(blanks)).pixels
    assert batched.dtype == form.dtype
    for ours, theirs in zip(summary(batched), summary(torch.stack(plain)), strict=True):
        assert ks_2samp(ours, theirs, method="asymp").pvalue > 1e-3


@pytest.mark.parametrize("fill_mask", [None, 9])
def test_a_mask_is_erased_with_its_image_only_if_asked(fill_mask):
    step = A.CoarseDropout((1, 10), fill_mask=fill_mask)
    batched = recognising.recognise(step, Form("array", torch.float32, 3, has_masks=True))
    out = batched(Images(torch.ones(40, 3, 20, 28), [torch.ones(40, 1, 20, 28).long()]))
    covered = out.pixels[:, :1] == 0
    assert covered.any()
    assert torch.equal(out.masks[0], torch.where(covered, fill_mask or 1, 1))


def test_inpainting_is_left_to_the_library():
    step = A.CoarseDropout(fill="inpaint_ns")
    assert recognising.recognise(step, Form("array", torch.uint8, 3)) is None

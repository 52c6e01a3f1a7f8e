"""Steps that choose among other steps do so as often as the libraries' own."""

import itertools

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import chi2_contingency
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.transforms import v2

import nbgpu
from tests.feed.helpers import Items, pixels, seed

COUNT, IMAGE = 1500, pixels(0, (4, 4, 3))


def sure(module):
    flips = module.RandomHorizontalFlip(1), module.RandomVerticalFlip(1)
    return [*flips, module.Compose([module.RandomHorizontalFlip(0.3), module.RandomVerticalFlip()])]


def likely():
    return [A.HorizontalFlip(p=0.2), A.VerticalFlip(p=0.6), A.InvertImg(p=0.3)]


STEPS = {
    "v1 RandomApply": lambda: v1.RandomApply(sure(v1)[:2], 0.3),
    "v2 RandomApply": lambda: v2.RandomApply(sure(v2), 0.8),
    "v1 RandomChoice": lambda: v1.RandomChoice(sure(v1)),
    "v1 RandomChoice with weights": lambda: v1.RandomChoice(sure(v1), [5, 1, 2]),
    "v2 RandomChoice": lambda: v2.RandomChoice(sure(v2), [1, 4, 2]),
    "OneOf": lambda: A.OneOf(likely(), p=0.7),
    "OneOf in OneOf": lambda: A.OneOf([A.OneOf(likely(), p=0.1), A.NoOp(p=0.1)], p=0.9),
    "OneOrOther": lambda: A.OneOrOther(*likely()[:2], p=0.2),
    "SomeOf": lambda: A.SomeOf(likely(), n=2, p=0.8),
    "Sequential": lambda: A.Sequential(likely(), p=0.6),
    "Compose in OneOf": lambda: A.OneOf([A.Compose(likely(), p=0.3), A.NoOp(p=0.1)], p=1),
}


def seed_apart(step, seeds):
    """Compose's own seed would make all steps draw alike."""
    step.set_random_seed(next(seeds))
    for inner in getattr(step, "transforms", ()):
        seed_apart(inner, seeds)


def dataset_with(step):
    if not isinstance(step, A.BaseCompose):
        pipeline = v1.Compose([step, v1.PILToTensor()])
        return Items(lambda index: pipeline(Image.fromarray(IMAGE)), COUNT)
    pipeline = A.Compose([step])
    seed_apart(pipeline, itertools.count())
    return Items(lambda index: pipeline(image=IMAGE)["image"], COUNT)


@pytest.mark.parametrize("name", STEPS)
def test_each_outcome_is_as_likely_as_in_the_original(name):
    original = DataLoader(dataset_with(STEPS[name]()), COUNT)
    batched = nbgpu.preload(original, batch_augment=True)
    seed(0)
    both = torch.cat([next(iter(loader)).cpu() for loader in (original, batched)])
    outcomes, numbers = both.flatten(1).unique(dim=0, return_inverse=True)
    counts = [np.bincount(half, minlength=len(outcomes)) for half in numbers.view(2, -1)]
    assert len(outcomes) > 1
    assert chi2_contingency(counts).pvalue > 0.001

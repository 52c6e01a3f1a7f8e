"""The augmentation that people commonly use, for images of a given side."""

import warnings

import numpy as np
import pytest
from torchvision import transforms as T

NORMALIZE = T.ToTensor(), T.Normalize([0.5] * 3, [0.2] * 3)


def cropped(side, *steps, before=(), after=()):
    crop = T.RandomResizedCrop(side), T.RandomHorizontalFlip()
    return T.Compose([*before, *crop, *steps, *NORMALIZE, *after])


def jitter():
    return T.ColorJitter(0.4, 0.4, 0.4, 0.1)


def reference(side):
    policy = T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR)
    return cropped(side, policy, after=[T.RandomErasing(0.1)])


def simclr(side):
    blur = T.RandomApply([T.GaussianBlur(side // 20 * 2 + 1)])
    return cropped(side, T.RandomApply([jitter()], 0.8), T.RandomGrayscale(0.2), blur)


def timm(side, interpolation):
    settings = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    create = pytest.importorskip("timm.data").create_transform
    return create(side, True, interpolation=interpolation, **settings)


def kaggle(side):
    A = pytest.importorskip("albumentations")
    with warnings.catch_warnings(action="ignore"):  # it would have us use `Affine`
        moves = A.Transpose(), A.HorizontalFlip(), A.VerticalFlip(), A.ShiftScaleRotate()
    colours = A.HueSaturationValue(), A.RandomBrightnessContrast(), A.Normalize()
    last = A.CoarseDropout(), A.ToTensorV2()
    return A.Compose([A.RandomResizedCrop((side, side)), *moves, *colours, *last])


def on_pil(make, *settings):
    def recipe(side):
        transform = make(side, *settings)
        return lambda image, label: (transform(image), label)

    return recipe


def on_arrays(make, *, has_mask):
    def recipe(side):
        transform = make(side)

        def item(image, label):
            array = np.array(image)
            if not has_mask:
                return transform(image=array)["image"], label
            both = transform(image=array, mask=array[..., 0] // 64)
            return both["image"], both["mask"].long()

        return item

    return recipe


RECIPES = {  # each gives a function from a PIL image and its label to an item
    "resized crop, flip and `ColorJitter`": on_pil(lambda side: cropped(side, jitter())),
    "`RandomRotation`, and then the same": on_pil(
        lambda side: cropped(side, jitter(), before=[T.RandomRotation(30)])
    ),
    "resized crop, flip and `RandAugment`": on_pil(lambda side: cropped(side, T.RandAugment())),
    "resized crop, flip, `TrivialAugmentWide` and erasing": on_pil(reference),
    "one of SimCLR's views": on_pil(simclr),
    "timm's `rand-m9-mstd0.5-inc1` with erasing, bicubic": on_pil(timm, "bicubic"),
    "the same, with random interpolation": on_pil(timm, "random"),
    "Albumentations' resized crop, flips, affine, HSV, contrast and dropout": on_arrays(
        kaggle, has_mask=False
    ),
    "the same, with a mask": on_arrays(kaggle, has_mask=True),
}

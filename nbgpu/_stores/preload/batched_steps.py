"""Which steps of torchvision and Albumentations have a batched equal."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._items.parts import package
from nbgpu._stores.preload import image_ops as ops


class Batched(NamedTuple):
    apply: Callable[[torch.Tensor], torch.Tensor]
    is_random: bool = False


def batched(step: Any) -> Batched | None:
    """None unless `step` is the library's own class: a subclass may do anything."""
    if package(step) == "torchvision":
        return _torchvision(step)
    return _albumentations(step) if package(step) == "albumentations" else None


def _torchvision(step: Any) -> Batched | None:
    match type(step).__name__:
        case "PILToTensor" | "ToImage" | "ToPureTensor":
            return Batched(_unchanged)
        case "ToTensor":
            return Batched(ops.to_unit_range)
        case "CenterCrop" | "ConvertImageDtype" | "ToDtype":
            return Batched(step)
        case "Normalize":
            return _normalize(step.mean, step.std)
        case "RandomHorizontalFlip":
            return Batched(partial(ops.flip, dim=3, p=step.p), is_random=True)
        case "RandomVerticalFlip":
            return Batched(partial(ops.flip, dim=2, p=step.p), is_random=True)
        case "RandomCrop" if not step.pad_if_needed and not isinstance(step.fill, dict):
            sides = np.ravel(step.padding or 0).tolist()
            if ".v2." in type(step).__module__ and len(sides) == 4:
                sides = [sides[0], sides[2], sides[1], sides[3]]  # v2 keeps left, right first
            return _crop(step.size, sides * (4 // len(sides)), step.padding_mode, step.fill or 0)
        case "RandomErasing":
            is_noise = step.value is None or isinstance(step.value, str)
            value = None if is_noise else ops.per_channel(step.value)
            erase = partial(ops.erase, p=step.p, scale=step.scale, ratio=step.ratio, value=value)
            return Batched(erase, is_random=True)
    return None


def _albumentations(step: Any) -> Batched | None:
    match type(step).__name__:
        case "HorizontalFlip":
            return Batched(partial(ops.flip, dim=3, p=step.p), is_random=True)
        case "VerticalFlip":
            return Batched(partial(ops.flip, dim=2, p=step.p), is_random=True)
        case _ if step.p < 1:
            return None
        case "ToTensorV2":
            return Batched(_unchanged)
        case "Normalize" if getattr(step, "normalization", "standard") == "standard":
            top = step.max_pixel_value
            return _normalize(np.multiply(step.mean, top), np.multiply(step.std, top))
        case "RandomCrop" if not getattr(step, "pad_if_needed", False):
            return _crop((step.height, step.width), [0] * 4, "constant", 0)
    return None


def _unchanged(images: torch.Tensor) -> torch.Tensor:
    return images


def _normalize(mean: Any, std: Any) -> Batched:
    return Batched(partial(ops.normalize, mean=ops.per_channel(mean), std=ops.per_channel(std)))


def _crop(size: Any, padding: list[int], mode: str, fill: Any) -> Batched:
    crop = partial(ops.crop, size=size, padding=padding, mode=mode, fill=ops.per_channel(fill))
    return Batched(crop, is_random=True)

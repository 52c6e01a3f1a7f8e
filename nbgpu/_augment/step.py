"""What every batched step offers, and what it is told of the images that it will get."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch

from nbgpu._augment.images import Images

Library = Literal["v1", "v2", "timm", "albumentations"]  # the first two are torchvision's
_LIBRARIES: dict[str, Library] = {
    "torchvision.transforms.v2.": "v2",
    "torchvision.transforms.": "v1",
    "timm.": "timm",
    "albumentations.": "albumentations",
}


class Form(NamedTuple):
    """An image as the user's step would get it. A library's arithmetic differs with each field."""

    kind: Literal["pil", "array", "tensor"]
    dtype: torch.dtype
    channels: int
    size: tuple[int, int] | None = None  # height and width, unless they differ among the images
    has_masks: bool = False


class Step(ABC):
    """The batched version of one of a library's steps. It never waits for the device.

    It may write over the pixels that it is given.
    """

    is_random = True
    is_cheap = False  # it only moves or rescales values, so batching it is quicker on any device
    takes_any_sizes = False  # the images that it gets may differ in size
    evens_sizes = False  # those that it gives never do
    has_own_chance = False  # it honours the `p` of an Albumentations step by itself
    chunk_values = 2_000_000  # how many a CPU should give it at once: what stays in the cache

    @abstractmethod
    def __call__(self, images: Images) -> Images: ...

    def fused(self, later: "Step") -> "Step | None":
        """One step with the result of this one and then `later`, if that is quicker."""
        return None


def library_of(step: object) -> Library | None:
    """The library that defines a step. None for a user's subclass, which may do anything."""
    home = type(step).__module__
    return next((name for prefix, name in _LIBRARIES.items() if home.startswith(prefix)), None)

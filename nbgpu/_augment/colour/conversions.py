"""Changes of dtype and of scale, which are the same for every image."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike

from nbgpu._augment.images import Images
from nbgpu._augment.step import Step
from nbgpu._augment.tensors import constant
from nbgpu._machine.pages import in_huge_pages

_CACHED_VALUES = 1_000_000  # on a CPU, later passes over so many find them in the cache


class Unchanged(Step):
    """Stands for a step that only puts the pixels in another kind of object."""

    is_random, is_cheap, takes_any_sizes = False, True, True

    def __call__(self, images: Images) -> Images:
        return images

    def fused(self, later: Step) -> Step:
        return later


class Convert(Step):
    """Changes the dtype. `divisor` is given if that only divides bytes by it, to give float32."""

    is_random, is_cheap = False, True

    def __init__(
        self,
        convert: Callable[[torch.Tensor], torch.Tensor],
        divisor: float | None = None,
        mask_dtype: torch.dtype | None = None,
    ) -> None:
        self.convert, self.divisor, self.mask_dtype = convert, divisor, mask_dtype

    def __call__(self, images: Images) -> Images:
        if self.mask_dtype:
            images = Images(images.pixels, [mask.to(self.mask_dtype) for mask in images.masks])
        return images.with_pixels(self.convert(images.pixels))

    def fused(self, later: Step) -> Step | None:
        if isinstance(later, Unchanged):
            return self
        if not (self.divisor and isinstance(later, Normalize)):
            return None
        both = Normalize(later.mean * self.divisor, later.std * self.divisor, torch.float32)
        return Convert(both.normalize, mask_dtype=self.mask_dtype) if self.mask_dtype else both


class Normalize(Step):
    """Subtracts each channel's mean and divides by its deviation. The result is contiguous."""

    is_random, is_cheap = False, True

    def __init__(self, mean: ArrayLike, std: ArrayLike, dtype: torch.dtype) -> None:
        self.mean, self.std, self.dtype = np.asarray(mean, float), np.asarray(std, float), dtype
        terms = np.broadcast_arrays(-self.mean / self.std, 1 / self.std)
        self._terms = constant(np.reshape(terms, (2, -1, 1, 1)), dtype)

    def __call__(self, images: Images) -> Images:
        return images.with_pixels(self.normalize(images.pixels))

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        offset, scale = self._terms(pixels.device)
        result = in_huge_pages(pixels.new_empty(pixels.shape, dtype=self.dtype))
        if not pixels.is_cpu:
            return torch.addcmul(offset, pixels, scale, out=result)
        rows = max(1, _CACHED_VALUES // pixels.shape[1:].numel())
        for some, values in zip(pixels.split(rows), result.split(rows), strict=True):
            values.copy_(some).mul_(scale).add_(offset)
        return result

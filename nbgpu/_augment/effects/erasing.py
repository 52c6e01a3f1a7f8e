"""Covering rectangles with a colour or with noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.draws import Array
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step
from nbgpu._augment.tensors import beside, suits_numpy


class Noise(NamedTuple):
    """A random fill: standard normal, or uniform over the values that an image may have."""

    is_normal: bool
    is_per_pixel: bool  # or else each hole has one colour

    def draw(self, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        generator = draws.generator()
        if self.is_normal:
            normal = like.new_empty(shape, dtype=torch.float32).normal_(generator=generator)
            return normal.to(like.dtype)
        values = like.new_empty(shape)
        fill = values.uniform_ if like.is_floating_point() else values.random_
        return fill(generator=generator)


Fill = Noise | tuple[float, ...]  # one value, or one for each channel


@dataclass
class Erase(Step):
    """Fills random holes in each image with probability `p`, and in its masks if asked to."""

    draw_holes: Callable[[int, Array], Array]
    fill: Fill
    p: float
    mask_fill: Fill | None = None
    is_cheap = True
    has_own_chance = True

    def __call__(self, images: Images) -> Images:
        holes = self.draw_holes(len(images), images.sizes[0])
        holes[~draws.chance(self.p, len(images))] = 0
        pixels, masks = _erased(images.pixels, holes, self.fill), images.masks
        if self.mask_fill is not None:
            masks = tuple(_erased(mask, holes, self.mask_fill) for mask in masks)
        return Images(pixels, masks)


def _erased(values: torch.Tensor, holes: Array, fill: Fill) -> torch.Tensor:
    return (erase_each if suits_numpy(values) else erase_all)(values, holes, fill)


def erase_each(values: torch.Tensor, holes: Array, fill: Fill) -> torch.Tensor:
    """Fills hole by hole, in place. On a CPU that beats a pass over every pixel, even at 32 px."""
    rows, places = np.nonzero(holes[..., 2] * holes[..., 3])
    holes, pixels, channels = holes[rows, places], values.numpy(), values.shape[1]
    if not isinstance(fill, Noise):
        covers = [np.reshape(fill, (-1, 1, 1)).astype(pixels.dtype)] * len(holes)
    else:
        sides = holes[:, 2:] if fill.is_per_pixel else np.ones_like(holes[:, 2:])
        counts = (channels * sides.prod(1)).tolist()
        noise, ends = fill.draw((sum(counts),), values).numpy(), np.cumsum(counts)
        covers = [
            noise[end - count : end].reshape(channels, *side)
            for count, end, side in zip(counts, ends.tolist(), sides.tolist(), strict=True)
        ]
    for row, (y, x, height, width), cover in zip(rows, holes.tolist(), covers, strict=True):
        pixels[row, :, y : y + height, x : x + width] = cover
    return values


def erase_all(values: torch.Tensor, holes: Array, fill: Fill) -> torch.Tensor:
    """Fills all holes in a few launches, however many images there are."""
    count, channels, height, width = values.shape
    if not isinstance(fill, Noise):
        cover = beside(values, np.reshape(fill, (-1, 1, 1)), values.dtype)
    elif fill.is_per_pixel:
        cover = fill.draw(values.shape, values)
    elif holes.shape[1] == 1:
        cover = fill.draw((count, channels, 1, 1), values)
    else:
        for place in range(holes.shape[1]):
            values = erase_all(values, holes[:, place, None], fill)
        return values
    crosses = np.concatenate([_within(holes, 0, height), _within(holes, 1, width)], axis=2)
    if is_many := holes.shape[1] > 1:  # a line has a bit for every hole that it may cross
        crosses = np.packbits(crosses, axis=1)
    down, across = beside(values, crosses).split([height, width], dim=2)
    covered = down[..., :, None] & across[..., None, :]
    return torch.where(covered.amax(1, keepdim=True).bool() if is_many else covered, cover, values)


def _within(holes: Array, axis: int, extent: int) -> Array:
    offsets = np.arange(extent) - holes[..., axis, None]
    return np.asarray((offsets >= 0) & (offsets < holes[..., axis + 2, None]))

"""Crops, padding and flips: steps that choose pixels, and change none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.windows import Border, Size, Windows, beside, fold
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step


class Borders(NamedTuple):
    pixels: Border = Border()
    masks: Border = Border()


@dataclass
class Crop(Step):
    """A window on each image. Where it reaches beyond the image, it shows the border."""

    place: Callable[[Array], tuple[Array, Array]]  # from the images' sizes to corners and sizes
    borders: Borders = Borders()
    is_random: bool = True
    evens_sizes: bool = True
    is_cheap = takes_any_sizes = True

    def __call__(self, images: Images) -> Images:
        return crop(images, *self.place(images.sizes), self.borders)


@dataclass
class Flip(Step):
    """With probability `p`, one of some symmetries: (upside down, mirrored, then transposed)."""

    symmetries: list[tuple[int, int, int]]
    p: float
    is_cheap = takes_any_sizes = has_own_chance = True

    def __call__(self, images: Images) -> Images:
        is_chosen, options = draws.chance(self.p, len(images)), np.array(self.symmetries, bool)
        if len(options) > 1:
            options = options[draws.integers(0, len(options), len(images))]
        chosen = options & is_chosen[:, None]
        pixels, *masks = (w.flipped(chosen[:, :2]).transposed(chosen[:, 2]) for w in images.windows)
        return Images(pixels, masks)


def anywhere(size: Size, before: Array, after: Array, sizes: Array) -> Array:
    """Random corners for windows on images that are padded by so much."""
    lows, highs = np.broadcast_arrays(-before, sizes + after - size + 1)
    if (is_small := (highs <= lows).any(1)).any():
        height, width = sizes[is_small][0]
        raise ValueError(
            f"A crop of {size[0]}×{size[1]} does not fit in an image of {height}×{width}. "
            "Resize the images first, or give the crop pad_if_needed=True."
        )
    return np.stack([draws.integers(lows[:, n], highs[:, n], len(sizes)) for n in (0, 1)], 1)


def crop(images: Images, corners: Array, sizes: Array, borders: Borders = Borders()) -> Images:
    sizes = np.broadcast_to(sizes, corners.shape)
    pixels, *masks = (
        _crop(windows, corners, sizes, borders.masks if n else borders.pixels)
        for n, windows in enumerate(images.windows)
    )
    return Images(pixels, masks)


def _crop(windows: Windows, corners: Array, sizes: Array, border: Border) -> Windows:
    margin = max(-corners.min(), (corners + sizes - windows.sizes).max())
    if margin <= 0:
        return windows.cropped(corners, sizes)
    if windows.is_even:
        padded = _padded(windows.read(), int(margin), border)
        return Windows.of(padded).cropped(corners + margin, sizes)
    height, width = sizes.max(0).tolist()
    places = torch.arange(max(height, width), device=windows.memory.device)
    ys, xs = beside(places, corners.T[..., None]) + places
    return Windows.of(windows.pick(ys[:, :height, None], xs[:, None, :width], border), sizes)


def _padded(batch: torch.Tensor, margin: int, border: Border) -> torch.Tensor:
    count, channels, height, width = batch.shape
    if border.mode == "constant":
        padded = batch.new_empty(count, channels, height + 2 * margin, width + 2 * margin)
        colour = border.colour(batch)
        padded = padded.copy_(colour) if colour.ndim else padded.fill_(colour)
        padded[..., margin:-margin, margin:-margin] = batch
        return padded
    places = torch.arange(-margin, max(height, width) + margin, device=batch.device)
    last = beside(batch, np.array([[height - 1], [width - 1]]))
    ys, xs = fold(places, 0 * last, last, border.mode)
    return batch[..., ys[: height + 2 * margin, None], xs[: width + 2 * margin]]

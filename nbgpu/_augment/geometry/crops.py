"""Crops, padding and flips: steps that choose pixels, and change none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.windows import Border, Size, Windows, largest
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step
from nbgpu._augment.tensors import beside, suits_numpy

Placing = tuple[Array, Array | Size]  # the top left corners of windows, and their sizes


class Borders(NamedTuple):
    """What lies beyond the edges of the images, and of their masks."""

    pixels: Border = Border()
    masks: Border = Border()


@dataclass
class Crop(Step):
    """A window on each image. Where it reaches beyond the image, it shows the border."""

    place: Callable[[Array], Placing]  # from the images' sizes
    borders: Borders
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
        chosen = self.draw(len(images))
        pixels, *masks = (w.flipped(chosen[:, :2]).transposed(chosen[:, 2]) for w in images.windows)
        return Images(pixels, masks)

    def draw(self, count: int) -> Array:
        is_chosen, options = draws.chance(self.p, count), np.array(self.symmetries, bool)
        if len(options) > 1:
            options = options[draws.integers(0, len(options), count)]
        return np.asarray(options & is_chosen[:, None])


def random_crop(size: Size, padding: Array, pads_to_fit: bool, sizes: Array) -> Placing:
    """torchvision's RandomCrop. `padding` is ((top, left), (bottom, right))."""
    spare = sizes + padding.sum(0) - size
    if not pads_to_fit:
        _check_fit(size, sizes + padding.sum(0))
    lows = np.minimum(spare, 0) - padding[0]
    return _between(lows, lows + abs(spare)), size


def centre_crop(size: Size, sizes: Array) -> Placing:
    """torchvision's CenterCrop."""
    halves = (sizes - size) / 2
    return np.where(halves < 0, np.ceil(halves), halves.round()).astype(np.int64), size


def pad(padding: Array, sizes: Array) -> Placing:
    return np.broadcast_to(-padding[0], sizes.shape), sizes + padding.sum(0)


def pad_if_needed(size: Size, divisors: Size, position: str, sizes: Array) -> Placing:
    """Albumentations' PadIfNeeded."""
    wanted = np.maximum(-(-sizes // divisors) * divisors, size)
    return -_at(position, wanted - sizes), wanted


def crop_or_pad(size: Size, position: str, pad_position: str | None, sizes: Array) -> Placing:
    """Albumentations' RandomCrop and CenterCrop."""
    corners = _at(position, np.maximum(sizes - size, 0))
    if pad_position:
        return corners - _at(pad_position, np.maximum(size - sizes, 0)), size
    _check_fit(size, sizes)
    return corners, size


def _at(position: str, spare: Array) -> Array:
    if position == "random":
        return _between(0 * spare, spare)
    if position == "center":
        return spare // 2
    return spare * ("bottom" in position, "right" in position)


def _between(lows: Array, highs: Array) -> Array:
    return np.stack([draws.integers(lows[:, n], highs[:, n] + 1, len(lows)) for n in (0, 1)], 1)


def _check_fit(size: Size, sizes: Array) -> None:
    for height, width in sizes[(sizes < size).any(1)]:
        raise ValueError(
            f"A crop of {size[0]} x {size[1]} does not fit in an image of {height} x {width}. "
            "Resize the images first, or give the crop pad_if_needed=True."
        )


def crop(images: Images, corners: Array, sizes: Array | Size, borders: Borders) -> Images:
    sizes = np.full(corners.shape, sizes)
    pixels, *masks = (
        _crop(windows, corners, sizes, borders.masks if n else borders.pixels)
        for n, windows in enumerate(images.windows)
    )
    return Images(pixels, masks)


def _crop(windows: Windows, corners: Array, sizes: Array, border: Border) -> Windows:
    margin = max(-corners.min(), (corners + sizes - windows.sizes).max())
    if margin <= 0:
        return windows.cropped(corners, sizes)
    if windows.is_even:  # padding them all takes less work than testing each pixel
        batch = padded(windows.read(), int(margin), int(margin), border)
        return Windows.of(batch).cropped(corners + margin, sizes)
    height, width = largest(sizes)
    places = torch.arange(max(height, width), device=windows.memory.device)
    ys, xs = beside(places, corners.T[..., None]) + places
    return Windows.of(windows.pick(ys[:, :height, None], xs[:, None, :width], border), sizes)


def padded(batch: torch.Tensor, down: int, across: int, border: Border) -> torch.Tensor:
    """The batch with these margins on both sides. They may be wider than the images."""
    count, channels, height, width = batch.shape
    if border.mode == "constant":
        framed = batch.new_empty(count, channels, height + 2 * down, width + 2 * across)
        framed.copy_(border.colour(batch))
        framed[..., down : down + height, across : across + width] = batch
        return framed
    if suits_numpy(batch):
        widths = (0, 0), (0, 0), (down, down), (across, across)
        return torch.from_numpy(np.pad(batch.numpy(), widths, border.mode))
    for dim, margin in (2, down), (3, across):
        lines = np.pad(np.arange(batch.shape[dim]), margin, border.mode)
        batch = batch.index_select(dim, beside(batch, lines))
    return batch

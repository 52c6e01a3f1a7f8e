"""Rotations, affine maps and perspectives, drawn as each library draws them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nbgpu._augment import draws
from nbgpu._augment.draws import Array, Range
from nbgpu._augment.geometry.warping import Sampling, about, inverse_affine, warp
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step

Ranges = tuple[Range, Range]  # for x and for y
NONE: Ranges = (0, 0), (0, 0)


@dataclass
class Warp(Step):
    """Warps each image by a matrix that is drawn for it."""

    draw: Callable[[Array], Array]  # from each image's width and height to its matrix
    sampling: Sampling

    def __post_init__(self) -> None:
        self.takes_any_sizes = self.sampling.mode == "constant"

    def __call__(self, images: Images) -> Images:
        return warp(images, self.draw(images.sizes[:, ::-1]), self.sampling)


@dataclass
class TorchvisionAffine:
    """Draws affine matrices as torchvision does."""

    angle: Range
    centre: tuple[float, float] | None
    shift: tuple[float, float] = (0, 0)  # at most, as a part of the width and of the height
    scale: Range = (1, 1)
    shear: Ranges = NONE

    def __call__(self, extents: Array) -> Array:
        count = len(extents)
        return inverse_affine(
            extents / 2 if self.centre is None else np.full(extents.shape, self.centre),
            draws.uniform(*self.angle, count),
            (draws.uniform(-1, 1, extents.shape) * self.shift * extents).round(),
            draws.uniform(*self.scale, count),
            _pairs(self.shear, count),
        )


@dataclass
class AlbumentationsAffine:
    """Draws affine matrices as Albumentations does."""

    angle: Range
    shift: Ranges = NONE
    scale: Ranges = ((1, 1), (1, 1))
    shear: Ranges = NONE
    shifts_in_pixels: bool = False
    keeps_ratio: bool = False
    is_balanced: bool = False  # shrinking is as likely as growing

    def __call__(self, extents: Array) -> Array:
        count = len(extents)
        if self.shifts_in_pixels:
            lows, highs = np.array(self.shift, np.int64).T
            shifts = draws.integers(lows, highs + 1, extents.shape)
        else:
            shifts = np.trunc(_pairs(self.shift, count) * extents)
        turn, ones = np.radians(draws.uniform(*self.angle, count)), np.ones(count)
        x, y = -np.tan(np.radians(_pairs(self.shear, count))).T
        shear = np.stack([ones, x, y, ones], 1).reshape(-1, 2, 2)
        rotation = np.stack([np.cos(turn), np.sin(turn), -np.sin(turn), np.cos(turn)], 1)
        forward = shear @ rotation.reshape(-1, 2, 2) * self._scales(count)[:, None]
        return about(extents / 2, np.linalg.inv(forward), shifts)

    def _scales(self, count: int) -> Array:
        lows, highs = np.transpose(self.scale)
        if self.is_balanced:
            shrinks = draws.chance(np.where(highs > 1, (lows < 1) / 2, 1), (count, 2))
            lows, highs = np.where(shrinks, np.minimum(lows, 1), 1), np.where(shrinks, 1, highs)
        scales = draws.uniform(lows, highs, (count, 2))
        return scales[:, [0, 0]] if self.keeps_ratio else scales


def random_perspective(distortion: float, extents: Array) -> Array:
    """Draws a perspective for each image.

    Each corner moves inwards, by up to `distortion` of the way to the middle.
    """
    is_far = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    corners = is_far * (extents[:, None] - 1)
    limits = (distortion * (extents[:, None] // 2)).astype(np.int64)
    inwards = (1 - 2 * is_far) * draws.integers(0, limits + 1, corners.shape)
    return perspective(corners, corners + inwards)


def perspective(corners: Array, moved: Array) -> Array:
    """The matrices that take four moved points, (B, 4, 2), back to the corners."""
    equations = np.zeros((len(moved), 4, 2, 8))
    equations[..., 0, :2] = equations[..., 1, 3:5] = moved
    equations[..., 0, 2] = equations[..., 1, 5] = 1
    equations[..., 6:] = -corners[..., None] * moved[..., None, :]
    solved = np.linalg.pinv(equations.reshape(-1, 8, 8)) @ corners.reshape(-1, 8, 1)
    return np.append(solved[..., 0], np.ones((len(moved), 1)), 1).reshape(-1, 3, 3)


def _pairs(ranges: Ranges, count: int) -> Array:
    lows, highs = np.transpose(ranges)
    return draws.uniform(lows, highs, (count, 2))

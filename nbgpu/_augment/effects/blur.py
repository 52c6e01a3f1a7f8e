"""Blurring, with a kernel for each image."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nbgpu._augment import draws
from nbgpu._augment.draws import Array, Range
from nbgpu._augment.effects.filtering import Kernels, convolve, sum_lines
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step

_NEGLIGIBLE = 1e-6  # a weight, in a kernel that sums to 1


@dataclass
class Blur(Step):
    """Correlates each image with its own kernels, mirroring it at the edges."""

    draw_kernels: Callable[[int], Kernels]
    is_clipped: bool = False  # floats are held between 0 and 1

    def __call__(self, images: Images) -> Images:
        return self.apply(images, self.draw_kernels(len(images)))

    def apply(self, images: Images, kernels: Kernels) -> Images:
        pixels = images.pixels
        is_separable = len(kernels) == 2
        pixels = (sum_lines if pixels.is_cpu and is_separable else convolve)(pixels, kernels)
        must_clip = self.is_clipped and pixels.is_floating_point()
        return images.with_pixels(pixels.clamp_(0, 1) if must_clip else pixels)


def gaussian(n: int, sigmas: Range, width: int, height: int) -> Kernels:
    """torchvision's, of one size."""
    sigma = draws.uniform(*sigmas, (n, 1))
    return [_bell(sigma, width // 2)[:, None, :], _bell(sigma, height // 2)[:, :, None]]


def gaussian_of_any_size(n: int, sigmas: Range, sizes: Range) -> Kernels:
    """Albumentations', where a size of 0 follows from sigma."""
    sigma, size = draws.uniform(*sigmas, (n, 1)), draws.integers(sizes[0], sizes[1] + 1, (n, 1))
    weights = _bell(sigma, np.where(size, size // 2, np.floor(sigma * 3.5)))
    return [weights[:, None, :], weights[:, :, None]]


def box(n: int, sizes: Range) -> Kernels:
    weights = _bell(np.full((n, 1), np.inf), _radii(n, sizes))
    return [weights[:, None, :], weights[:, :, None]]


def motion(n: int, sizes: Range, angles: Range, directions: Range, shifts: bool) -> Kernels:
    """A line of as many points as the kernel is wide. A direction shortens one of its halves."""
    radius, direction = _radii(n, sizes), draws.uniform(*directions, (n, 1))
    angle, reach = np.radians(draws.uniform(*angles, (n, 1))), radius.max()
    start, length = np.maximum(direction, 0) - 1, 2 - np.abs(direction)
    along = radius * start + length * np.minimum(np.arange(2 * reach + 1) / 2, radius)
    shift = draws.uniform(-0.5, 0.5, (2, n, 1)) * radius * shifts
    points = (radius + np.array([np.sin(angle), np.cos(angle)]) * along + shift).round()
    y, x = (points.clip(0, 2 * radius) + reach - radius).astype(int)
    kernels = np.zeros((n, 2 * reach + 1, 2 * reach + 1))
    kernels[np.arange(n)[:, None], y, x] = 1
    return [kernels / kernels.sum((1, 2), keepdims=True)]


def _radii(n: int, sizes: Range) -> Array:
    low, high = (max(1, size // 2) for size in sizes)
    return draws.integers(low, max(low, high) + 1, (n, 1))


def _bell(sigma: Array, radius: Array | int) -> Array:
    """(B, taps) weights, without the outer taps that no image needs."""
    offsets = np.arange(-np.max(radius), np.max(radius) + 1)
    weights = np.exp(-0.5 * (offsets / sigma) ** 2) * (np.abs(offsets) <= radius)
    weights /= weights.sum(1, keepdims=True)
    return np.asarray(weights[:, weights.max(0) > _NEGLIGIBLE])

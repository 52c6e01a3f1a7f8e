"""Gaussian noise, drawn on the device."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.draws import Range
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step
from nbgpu._augment.tensors import beside, white_of


@dataclass
class AddNoise(Step):
    """Adds Gaussian noise.

    Each image draws its mean and deviation from these ranges, as fractions of white.
    """

    means: Range
    deviations: Range
    is_clipped: bool = True
    is_per_channel: bool = True

    def __call__(self, images: Images) -> Images:
        pixels, white = images.pixels, white_of(images.pixels)
        low, high = zip(self.means, self.deviations, strict=True)
        drawn = beside(pixels, white * draws.uniform(low, high, (len(images), 2)), torch.float32)
        mean, deviation = drawn.T[..., None, None, None]
        noise = _standard_normal(pixels if self.is_per_channel else pixels[:, :1])
        noise = noise.mul_(deviation).add_(mean)
        noisy = pixels.add_(noise) if white == 1 else pixels.int().add_(noise.int())
        noisy = noisy.clamp_(0, white) if self.is_clipped else noisy
        return images.with_pixels(noisy.to(pixels.dtype))


def _standard_normal(like: torch.Tensor) -> torch.Tensor:
    """Noise that is laid out as `like` is, which keeps the arithmetic with it vectorized."""
    count = like.numel()
    if like.is_cpu and like.dtype == torch.uint8:
        # Bytes cannot tell a normal from its 65,536 quantiles, which are three times as quick.
        generator = np.random.SFC64(draws.integers(0, 2**62, 1))
        bits = generator.random_raw(count // 4 + 1).view(np.uint16)[:count]
        noise = _quantiles().index_select(0, torch.from_numpy(bits.astype(np.int32)))
    else:
        noise = like.new_empty(count, dtype=torch.float32).normal_(generator=draws.generator())
    if like.is_contiguous():
        return noise.view(like.shape)
    return noise.view(like.movedim(1, 3).shape).movedim(3, 1)


@functools.cache
def _quantiles() -> torch.Tensor:
    evenly = torch.from_numpy(np.arange(0.5, 2**16) / 2**15 - 1)
    return (evenly.erfinv() * 2**0.5).float()

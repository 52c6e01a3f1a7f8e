"""Gaussian noise, drawn on the device."""

from dataclasses import dataclass

import torch

from nbgpu._augment import draws
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step


@dataclass
class AddNoise(Step):
    """Each image draws its mean and deviation from these ranges, as fractions of white."""

    means: tuple[float, float]
    deviations: tuple[float, float]
    is_clipped: bool = True
    is_per_channel: bool = True

    def __call__(self, images: Images) -> Images:
        pixels, white = images.pixels, 1 if images.pixels.is_floating_point() else 255
        low, high = zip(self.means, self.deviations, strict=True)
        drawn = images.beside(white * draws.uniform(low, high, (len(images), 2)), torch.float32)
        mean, deviation = drawn.T[..., None, None, None]
        like = pixels if self.is_per_channel else pixels[:, :1]
        noise = torch.randn(like.numel(), dtype=torch.float32, device=images.device)
        # Laid out as the pixels are. torch draws several times faster into contiguous memory.
        noise = noise.as_strided(like.shape, torch.empty_like(like, device="meta").stride())
        noise = noise.mul_(deviation).add_(mean)
        noisy = pixels.float().add_(noise if pixels.is_floating_point() else noise.trunc_())
        noisy = noisy.clamp_(0, white) if self.is_clipped else noisy
        return images.with_pixels(noisy.to(pixels.dtype))

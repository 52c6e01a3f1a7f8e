"""Albumentations' steps that shift and scale values, by each image's own amounts."""

from abc import abstractmethod

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.colour import hues
from nbgpu._augment.colour.planes import table_entries
from nbgpu._augment.draws import Array, Range
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step
from nbgpu._augment.tensors import as_floats, as_pixels, beside, constant, white_of

_LEVELS = constant(np.arange(256) * (1 / 255), torch.float64)


class Tone(Step):
    """Draws an amount for each image from each of its ranges, evenly."""

    def __init__(self, *ranges: Range) -> None:
        self._low, self._high = np.array(ranges, float).T

    def __call__(self, images: Images) -> Images:
        amounts = draws.uniform(self._low, self._high, (len(images), len(self._low)))
        return images.with_pixels(self.apply(images.pixels, amounts))

    @abstractmethod
    def apply(self, pixels: torch.Tensor, amounts: Array) -> torch.Tensor: ...


class BrightnessContrast(Tone):
    """A gain, and an offset as a share of white or of the image's mean."""

    def __init__(self, contrast: Range, brightness: Range, *, by_max: bool) -> None:
        super().__init__(contrast, brightness)
        self._by_max = by_max

    def apply(self, pixels: torch.Tensor, amounts: Array) -> torch.Tensor:
        values, white = as_floats(pixels), white_of(pixels)
        terms = amounts * [1, white if self._by_max else 1] + [1, 0]
        gain, offset = _for_each_image(pixels, terms).split(1, dim=1)
        if not self._by_max:
            offset = offset * values.mean((1, 2, 3), keepdim=True)
        return as_pixels(values.mul_(gain).add_(offset).clamp_(0, white), pixels.dtype)


class ChannelShift(Tone):
    """An offset for each channel, as a share of white."""

    def apply(self, pixels: torch.Tensor, amounts: Array) -> torch.Tensor:
        white = white_of(pixels)
        offsets = _for_each_image(pixels, amounts if white == 1 else np.trunc(amounts * white))
        return as_pixels(as_floats(pixels).add_(offsets).clamp_(0, white), pixels.dtype)


class Gamma(Tone):
    """Raises values to a power, which is given in percent."""

    def apply(self, pixels: torch.Tensor, amounts: Array) -> torch.Tensor:
        if pixels.is_floating_point():
            return pixels.pow_(_for_each_image(pixels, amounts / 100))
        curves = (_LEVELS(pixels.device) ** beside(pixels, amounts / 100) * 255).to(torch.uint8)
        entries = table_entries(pixels.contiguous(), channels=1).view(-1)
        return curves.view(-1).index_select(0, entries).view(pixels.shape)


class HsvShift(Tone):
    """Offsets to OpenCV's hue, saturation and value, for bytes. Grey stays grey."""

    def apply(self, pixels: torch.Tensor, amounts: Array) -> torch.Tensor:
        steps = np.column_stack([np.floor(amounts[:, 0]) % 180, np.trunc(amounts[:, 1:])])
        turn, saturate, lighten = _for_each_image(pixels, steps).split(1, dim=1)
        values = as_floats(pixels)
        hue, saturation, value = hues.to_hsv(values, "opencv")
        saturation.add_(saturation.clamp_max(1).mul_(saturate)).clamp_(0, 255)
        hues.to_rgb(hue + turn, saturation, value.add_(lighten).clamp_(0, 255), "opencv", values)
        return as_pixels(values, pixels.dtype)


def _for_each_image(pixels: torch.Tensor, amounts: Array) -> torch.Tensor:
    return beside(pixels, amounts, torch.float32)[..., None, None]

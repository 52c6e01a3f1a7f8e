"""Steps that merge or reorder an image's channels."""

import numpy as np

from nbgpu._augment import draws
from nbgpu._augment.colour.blends import LUMAS, Arithmetic
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step
from nbgpu._augment.tensors import as_floats, beside, write


class Grey(Step):
    """The luma, in each of so many channels."""

    is_random = False

    def __init__(self, channels: int, arithmetic: Arithmetic) -> None:
        self._channels, self._arithmetic = channels, arithmetic

    def __call__(self, images: Images) -> Images:
        luma = pixels = images.pixels
        if pixels.shape[1] > 1:  # a GPU's kernels convert bytes as they read them
            luma = LUMAS[self._arithmetic](as_floats(pixels) if pixels.is_cpu else pixels)
        grey = pixels.new_empty(len(pixels), self._channels, *pixels.shape[2:])
        return images.with_pixels(write(grey, luma))


class ShuffleChannels(Step):
    """Each image's channels in a random order."""

    def __call__(self, images: Images) -> Images:
        pixels = images.pixels
        orders = draws.uniform(0, 1, pixels.shape[:2]).argsort(1)
        planes = beside(pixels, orders + pixels.shape[1] * np.arange(len(pixels))[:, None]).view(-1)
        return images.with_pixels(pixels.flatten(0, 1).index_select(0, planes).view(pixels.shape))

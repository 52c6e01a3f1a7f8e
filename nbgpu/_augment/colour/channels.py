"""Steps that merge or reorder an image's channels."""

import numpy as np

from nbgpu._augment import draws
from nbgpu._augment.colour.blends import Arithmetic, grey
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step


class Grey(Step):
    """The luma, in each of so many channels."""

    is_random = False

    def __init__(self, channels: int, arithmetic: Arithmetic) -> None:
        self._channels, self._arithmetic = channels, arithmetic

    def __call__(self, images: Images) -> Images:
        plane = grey(images.pixels, self._arithmetic)
        return images.with_pixels(plane.expand(-1, self._channels, -1, -1).contiguous())


class ShuffleChannels(Step):
    """Each image's channels in a random order."""

    def __call__(self, images: Images) -> Images:
        pixels = images.pixels
        orders = draws.uniform(0, 1, pixels.shape[:2]).argsort(1)
        planes = images.beside(orders + pixels.shape[1] * np.arange(len(pixels))[:, None]).view(-1)
        return images.with_pixels(pixels.flatten(0, 1).index_select(0, planes).view(pixels.shape))

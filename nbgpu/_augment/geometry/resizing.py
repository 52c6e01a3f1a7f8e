"""Resize and RandomResizedCrop."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nbgpu._augment import draws
from nbgpu._augment.draws import Array, Range
from nbgpu._augment.geometry.crops import Flip, Placing
from nbgpu._augment.geometry.resampling import Filter, Rule, resample, resample_nearest
from nbgpu._augment.geometry.windows import Size
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step

_ATTEMPTS = 10  # as in all three libraries


@dataclass
class Resize(Step):
    """Scales each image, or a window on it."""

    size: Size | int  # or the shorter side
    filter: Filter
    place: Callable[[Array], Placing] | None = None
    flip: Flip | None = None  # of the result
    takes_any_sizes = True

    def __post_init__(self) -> None:
        self.is_random = bool(self.place or self.flip)
        self.evens_sizes = not isinstance(self.size, int)

    def __call__(self, images: Images) -> Images:
        layers, sizes = images.windows, self._sizes(images.sizes)
        if self.place:
            corners, extents = self.place(images.sizes)
            layers = [layer.cropped(corners, np.asarray(extents)) for layer in layers]
        flips = self.flip.draw(len(images))[:, :2] if self.flip else np.zeros_like(sizes, bool)
        rule: Rule = "opencv" if self.filter.nearest == "opencv" else "torch"
        masks = [resample_nearest(mask, sizes, flips, rule) for mask in layers[1:]]
        return Images(resample(layers[0], sizes, flips, self.filter), masks)

    def fused(self, later: Step) -> Step | None:
        if self.flip or not isinstance(later, Flip) or any(turn for *_, turn in later.symmetries):
            return None
        return replace(self, flip=later)

    def _sizes(self, sizes: Array) -> Array:
        if isinstance(self.size, int):
            return np.asarray(self.size * sizes // sizes.min(1, keepdims=True))
        return np.full(sizes.shape, self.size)


def random_window(scale: Range, ratio: Range, sizes: Array) -> Placing:
    """Windows of a random area and shape: the first attempt that fits, or else the middle."""
    count = len(sizes)
    areas = draws.uniform(*scale, (count, _ATTEMPTS)) * sizes.prod(1, keepdims=True)
    aspects = np.exp(draws.uniform(np.log(ratio[0]), np.log(ratio[1]), (count, _ATTEMPTS)))
    heights, widths = np.sqrt([areas / aspects, areas * aspects]).round()
    fits = (heights > 0) & (widths > 0) & (heights <= sizes[:, :1]) & (widths <= sizes[:, 1:])
    first, is_found = (np.arange(count), fits.argmax(1)), fits.any(1, keepdims=True)
    widest = np.minimum(sizes, (sizes[:, ::-1] * (1 / min(ratio), max(ratio))).round())
    found = np.stack([heights[first], widths[first]], 1)
    extents = np.where(is_found, found, widest).astype(np.int64)
    spare = sizes - extents
    return np.where(is_found, draws.integers(0, spare + 1, spare.shape), spare // 2), extents

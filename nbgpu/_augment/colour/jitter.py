"""Brightness, contrast, saturation and hue, by each image's own factors and in its own order.

Hue takes the most kernels, so a batch passes it once, together. Each image has its blends before
or after that.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.colour import hues
from nbgpu._augment.colour.blends import GRID, Blender
from nbgpu._augment.draws import Array
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step
from nbgpu._augment.tensors import as_floats, as_pixels, beside, constant

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
_HALF = constant([0.5])
_LARGE = 96 * 96  # from so many pixels on, a CPU blends one image at a time more quickly


class Jitter(Step):
    """`ColorJitter`, with the range of a factor for each part that it uses, and at least one."""

    def __init__(self, ranges: Mapping[int, Sequence[float]], blender: Blender) -> None:
        self._parts, self._blender = np.array(list(ranges)), blender
        self._low, self._high = np.array(list(ranges.values()), float).T

    def __call__(self, images: Images) -> Images:
        return images.with_pixels(self.apply(images.pixels, *self.draw(len(images))))

    def draw(self, count: int) -> tuple[Array, Array]:
        """Each image's parts in their order, and their factors."""
        order = draws.uniform(0, 1, (count, len(self._parts))).argsort(1)
        parts, low, high = self._parts[order], self._low[order], self._high[order]
        factors = draws.uniform(low, high, order.shape)
        on_grid = np.clip(np.round(factors * GRID) / GRID, low, high)
        return parts, np.where(parts == HUE, factors, on_grid)

    def apply(self, pixels: torch.Tensor, parts: Array, factors: Array) -> torch.Tensor:
        if pixels.is_cpu and pixels.shape[2:].numel() >= _LARGE:
            return self._by_image(pixels, parts, factors)
        places = _places_of_hue(parts)
        if not np.ptp(places):
            return self._by_place(pixels, parts, factors)
        rows = places.argsort(kind="stable")
        there, back = beside(pixels, np.stack([rows, rows.argsort()]))
        result = self._by_place(pixels[there], parts[rows], factors[rows])
        return result.index_select(0, back)

    def _by_image(self, pixels: torch.Tensor, parts: Array, factors: Array) -> torch.Tensor:
        blends = self._blender.brightness, self._blender.contrast, self._blender.saturation
        values = as_floats(pixels)
        images = values.split(1)
        after_hue = np.arange(parts.shape[1]) - _places_of_hue(parts)[:, None]

        def blend(is_chosen: Array) -> None:
            for row, place in np.argwhere(is_chosen).tolist():
                blends[parts[row, place]](images[row], float(factors[row, place]))

        blend(after_hue < 0)
        self._turn(values, parts, factors)
        blend(after_hue > 0)
        return as_pixels(values, pixels.dtype)

    def _by_place(self, pixels: torch.Tensor, parts: Array, factors: Array) -> torch.Tensor:
        """Jitters images sorted by the place of hue, so those with a blend to do are a slice."""
        values, places = as_floats(pixels), _places_of_hue(parts)
        terms = np.stack([factors, parts == CONTRAST, parts == SATURATION])
        sent = beside(values, terms, torch.float32)[..., None, None, None]

        def blend(rows: slice, place: int) -> None:
            if len(some := parts[rows, place]):
                is_exact = not (factors[rows, place] * GRID % 1).any()
                self._blend(values[rows], some, sent[:, rows, place], is_exact=is_exact)

        for place in range(parts.shape[1]):
            blend(slice(np.sum(places <= place), None), place)
        self._turn(values, parts, factors)
        for place in range(parts.shape[1]):
            blend(slice(np.sum(places < place)), place)
        return as_pixels(values, pixels.dtype)

    def _blend(
        self, values: torch.Tensor, parts: Array, terms: torch.Tensor, *, is_exact: bool
    ) -> None:
        """The three blends at once. They differ only in their base."""
        blender, (factors, is_contrast, is_saturation) = self._blender, terms
        if (parts == BRIGHTNESS).all():
            blender.brightness(values, factors)
            return
        grey = blender.grey(values)
        mean = grey.mean((1, 2, 3), keepdim=True)
        if blender.arithmetic == "pil":
            mean = torch.addcmul(_HALF(mean.device), mean, is_contrast).floor_()
        else:
            mean.mul_(is_contrast)
        base = torch.addcmul(mean, grey, is_saturation)
        if is_exact:
            torch.lerp(base, values, factors, out=values)
        else:
            blender.mix(values, base, factors)
        if blender.arithmetic == "opencv" and SATURATION in parts:  # it rounds the others down
            values.lerp_(values.round(), is_saturation)
        blender.quantize(values, factors)

    def _turn(self, values: torch.Tensor, parts: Array, factors: Array) -> None:
        if HUE in self._parts:
            blender = self._blender
            hues.turn(values, factors[parts == HUE], blender.arithmetic, is_bytes=blender.is_bytes)


def _places_of_hue(parts: Array) -> Array:
    """The place of hue in each image's order, or after the last part if there is no hue."""
    return np.asarray(np.logical_and.accumulate(parts != HUE, axis=1).sum(1))

"""Brightness, contrast, saturation and hue, by each image's own factors and in its own order."""

from collections.abc import Sequence

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.colour import hues
from nbgpu._augment.colour.blends import Blender
from nbgpu._augment.colour.planes import as_floats, as_pixels
from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.windows import beside
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
NOTHING = -1
Range = Sequence[float]

# A batch passes six stages: blend, hue, blend, blend, hue, blend. They hold every order.
_HUE_STAGES = (1, 4)
_STAGES_BY_PLACE_OF_HUE = np.array(
    [[1, 2, 3, 5], [0, 1, 2, 3], [2, 3, 4, 5], [0, 2, 3, 4], [2, 3, 0, 5]]  # the last is for no hue
)
_GRID = 2**15  # with multiples of 1 / _GRID as factors, float32 blends bytes without rounding
_LARGE = 112 * 112  # from so many pixels on, a CPU is quicker with one image at a time


class Jitter(Step):
    """`ranges` are in the order of the four parts above. None leaves a part out."""

    def __init__(self, ranges: Sequence[Range | None], blender: Blender) -> None:
        self._blender = blender
        self._is_used = np.array([each is not None for each in ranges])
        self._low, self._high = np.array([each or (1, 1) for each in ranges], float).T

    def __call__(self, images: Images) -> Images:
        return images.with_pixels(self.apply(images.pixels, *self.draw(len(images))))

    def draw(self, count: int) -> tuple[Array, Array]:
        """Each image's factor for each part, and its parts in their order."""
        factors = draws.uniform(self._low, self._high, (count, 4))
        factors[:, :HUE] = np.round(factors[:, :HUE] * _GRID) / _GRID
        order = self._order(count)
        return factors.clip(self._low, self._high), np.where(self._is_used[order], order, NOTHING)

    def apply(self, pixels: torch.Tensor, factors: Array, order: Array) -> torch.Tensor:
        shifts = hues.shifts_for(factors[:, HUE], self._blender.arithmetic)
        amounts = np.take_along_axis(np.column_stack([factors[:, :HUE], shifts]), order, axis=1)
        if pixels.is_cpu and pixels.shape[2:].numel() >= _LARGE:
            return self._each(pixels, amounts, order)
        return as_pixels(self._all(as_floats(pixels), amounts, order), pixels.dtype)

    def _order(self, count: int) -> Array:
        return draws.uniform(0, 1, (count, 4)).argsort(1)

    def _each(self, pixels: torch.Tensor, amounts: Array, order: Array) -> torch.Tensor:
        blender = self._blender
        parts = blender.brightness, blender.contrast, blender.saturation, self._hue
        result = pixels.new_empty(pixels.shape)
        values = pixels.new_empty(pixels[:1].shape, dtype=torch.float32)
        for row, image in enumerate(result.numpy()):
            values.copy_(pixels[row])
            for part, amount in zip(order[row].tolist(), amounts[row].tolist(), strict=True):
                if part != NOTHING:
                    parts[part](values, amount)
            image[...] = values.numpy()[0]
        return result

    def _all(self, values: torch.Tensor, amounts: Array, order: Array) -> torch.Tensor:
        parts, amounts = _in_stages(order, amounts)
        is_served = parts != NOTHING
        if self._blender.is_bytes and not values.is_cpu:  # a factor of 1 saves picking rows
            is_served |= np.isin(parts, (BRIGHTNESS, CONTRAST, SATURATION)).any(1, keepdims=True)
        counts = is_served.sum(1).tolist()
        terms = np.stack([amounts, parts == CONTRAST, parts == SATURATION])[:, is_served]
        sent_terms = beside(values, terms, torch.float32)[..., None, None, None].split(counts, 1)
        sent_rows = beside(values, is_served.nonzero()[1]).split(counts)
        for stage in np.flatnonzero(counts):
            rows = sent_rows[stage]
            some = values if len(rows) == len(values) else values.index_select(0, rows)
            if stage in _HUE_STAGES:
                self._hue(some, sent_terms[stage][0])
            else:
                is_exact = not (amounts[stage] * _GRID % 1).any()
                self._blend(some, sent_terms[stage], parts[stage], is_exact=is_exact)
            if some is not values:
                values.index_copy_(0, rows, some)
        return values

    def _blend(
        self, values: torch.Tensor, terms: torch.Tensor, parts: Array, *, is_exact: bool
    ) -> None:
        """The three blends at once. They differ only in their base."""
        blender, (factors, is_contrast, is_saturation) = self._blender, terms
        if parts.max() == BRIGHTNESS:
            blender.brightness(values, factors)
            return
        grey = blender.grey(values)
        mean = grey.mean((1, 2, 3), keepdim=True)
        if blender.arithmetic == "pil":
            mean.add_(0.5).floor_()
        base = torch.addcmul(mean.mul_(is_contrast), grey, is_saturation)
        if is_exact:
            torch.lerp(base, values, factors, out=values)
        else:
            blender.mix(values, base, factors)
        if blender.arithmetic == "opencv" and SATURATION in parts:
            values.lerp_(values.round(), is_saturation)
        blender.settle(values)

    def _hue(self, values: torch.Tensor, shifts: torch.Tensor | float) -> torch.Tensor:
        blender = self._blender
        return hues.turn(values, shifts, blender.arithmetic, is_bytes=blender.is_bytes)


class Photometric(Jitter):
    """Each part has the chance `p`. Their order is fixed, but that contrast may come last."""

    _ORDERS = np.array([[0, 1, 2, 3], [0, 2, 3, 1]])

    def __init__(self, ranges: Sequence[Range | None], blender: Blender, p: float) -> None:
        super().__init__(ranges, blender)
        self._p = p

    def draw(self, count: int) -> tuple[Array, Array]:
        factors, order = super().draw(count)
        return factors, np.where(draws.chance(self._p, order.shape), order, NOTHING)

    def _order(self, count: int) -> Array:
        return np.asarray(self._ORDERS[draws.integers(0, 2, count)])


def _in_stages(order: Array, amounts: Array) -> tuple[Array, Array]:
    """The part and the amount that each stage has for each image: (6, B)."""
    packed = (order == NOTHING).argsort(1, kind="stable")  # so that few stages have work
    order, amounts = np.take_along_axis(order, packed, 1), np.take_along_axis(amounts, packed, 1)
    rows, places = np.nonzero(order != NOTHING)
    stages = _STAGES_BY_PLACE_OF_HUE[np.where((order == HUE).any(1), (order == HUE).argmax(1), 4)]
    parts, staged = np.full((6, len(order)), NOTHING), np.ones((6, len(order)))
    parts[stages[rows, places], rows] = order[rows, places]
    staged[stages[rows, places], rows] = amounts[rows, places]
    return parts, staged

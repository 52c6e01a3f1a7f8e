"""The operations that policies choose from, with another one for each image of a batch.

The images are sorted by operation, so that each family runs once, in place, on a slice of them:
the tone curves as one lookup, the blends as one blend, and the warps as one warp.
"""

from collections.abc import Sequence
from enum import IntEnum, auto

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.colour.blends import Arithmetic, Blender
from nbgpu._augment.draws import Array
from nbgpu._augment.effects import tones
from nbgpu._augment.effects.filtering import smooth
from nbgpu._augment.geometry.warping import Sampling, inverse_affine, warp
from nbgpu._augment.geometry.windows import beside
from nbgpu._augment.images import Images


class Op(IntEnum):
    """Each takes an amount, in the units that Pillow's function for it takes."""

    EQUALIZE = auto()
    AUTOCONTRAST = auto()
    POSTERIZE = auto()
    SOLARIZE = auto()
    SOLARIZE_ADD = auto()
    BRIGHTNESS = auto()
    COLOUR = auto()
    CONTRAST = auto()
    SHARPNESS = auto()
    IDENTITY = auto()
    SHEAR_X = auto()
    SHEAR_Y = auto()
    TRANSLATE_X = auto()
    TRANSLATE_Y = auto()
    ROTATE = auto()


_CURVES = {
    Op.POSTERIZE: tones.posterized,
    Op.SOLARIZE: tones.solarized,
    Op.SOLARIZE_ADD: tones.shadows_raised,
    Op.BRIGHTNESS: tones.brightened,
}
_MATRIX_ENTRIES = {
    Op.SHEAR_X: (0, 1),
    Op.SHEAR_Y: (1, 0),
    Op.TRANSLATE_X: (0, 2),
    Op.TRANSLATE_Y: (1, 2),
}


def run_layers(
    pixels: torch.Tensor,
    ops: Array,
    amounts: Array,
    arithmetic: Arithmetic,
    samplings: Sequence[Sampling],
) -> torch.Tensor:
    """`ops` and `amounts` are (layers, B). Each warp takes one of the `samplings` at random."""
    amounts = amounts if arithmetic == "pil" else amounts.astype(np.float32)  # as torch does
    places = np.arange(len(pixels))  # where each image is now
    for layer, amount in zip(ops, amounts, strict=True):
        if (layer == Op.IDENTITY).all():
            continue
        # The warps are grouped by their sampling, after all else.
        warps = Op.SHEAR_X + draws.integers(0, max(1, len(samplings)), len(layer))
        keys = np.where(layer < Op.SHEAR_X, layer, warps)
        order = np.argsort(keys, kind="stable")
        pixels, places = _taken(pixels, places[order]), np.argsort(order)
        keys, layer, amount = keys[order], layer[order], amount[order]
        if rows := _rows(keys, Op.EQUALIZE, Op.BRIGHTNESS):
            _curve(pixels[rows], layer[rows], amount[rows])
        if rows := _rows(keys, Op.COLOUR, Op.SHARPNESS):
            _blend(pixels[rows], layer[rows], amount[rows], arithmetic)
        for key, sampling in enumerate(samplings, Op.SHEAR_X):
            if rows := _rows(keys, key):
                matrices = _matrices(layer[rows], amount[rows], *pixels.shape[2:])
                pixels[rows] = warp(Images(pixels[rows]), matrices, sampling).pixels
    return pixels if (np.diff(places) == 1).all() else _taken(pixels, places)


def _taken(pixels: torch.Tensor, rows: Array) -> torch.Tensor:
    """A contiguous copy."""
    return pixels.index_select(0, beside(pixels, rows))


def _rows(ops: Array, first: int, last: int | None = None) -> slice | None:
    start, stop = ops.searchsorted([first, (last or first) + 1]).tolist()
    return slice(start, stop) if start < stop else None


def _curve(pixels: torch.Tensor, ops: Array, amounts: Array) -> None:
    fixed = [(curve, rows) for op, curve in _CURVES.items() if (rows := _rows(ops, op))]
    adaptive = _rows(ops, Op.EQUALIZE, Op.AUTOCONTRAST)
    if pixels.is_cpu:  # where arithmetic on bytes is quicker than looking them up
        for curve, each in fixed:
            levels = pixels[each].numpy()
            levels[:] = curve(levels, amounts[each, None, None, None])
        if not adaptive:
            return
        pixels, fixed = pixels[adaptive], []
    keys, tables = tones.keys_of(pixels), pixels.new_empty((*pixels.shape[:2], 256))
    if adaptive:
        darkest, lightest = tones.extremes(pixels[adaptive])
        floats = torch.empty_like(tables[adaptive], dtype=torch.float64)
        if rows := _rows(ops, Op.EQUALIZE):
            tones.equalize(keys[rows], lightest[rows], floats[rows])
        if rows := _rows(ops, Op.AUTOCONTRAST):
            tones.stretch(darkest[rows], lightest[rows], floats[rows])
        tables[adaptive] = floats.clamp_(0, 255)
    if fixed:
        curves = np.concatenate([curve(tones.LEVELS, amounts[each, None]) for curve, each in fixed])
        tables[-len(curves) :] = beside(pixels, curves[:, None])
    torch.index_select(tables.view(-1), 0, keys.view(-1), out=pixels.view(-1))


def _blend(pixels: torch.Tensor, ops: Array, factors: Array, arithmetic: Arithmetic) -> None:
    """Each image moves towards its own base, or away from it."""
    base, blender = pixels.float(), Blender(arithmetic, torch.float32)
    if rows := _rows(ops, Op.COLOUR, Op.CONTRAST):
        torch.floor(blender.grey(base[rows]).expand_as(base[rows]), out=base[rows])
    if rows := _rows(ops, Op.CONTRAST):
        mean = base[rows, :1].mean((1, 2, 3), keepdim=True).expand_as(base[rows])
        if arithmetic == "pil":
            torch.round(mean, out=base[rows])
        else:
            base[rows] = mean
    if rows := _rows(ops, Op.SHARPNESS):
        smooth(base[rows])
    weights = beside(pixels, factors.reshape(-1, 1, 1, 1), torch.float32)
    if pixels.is_cpu:
        pixels.numpy()[:] = blender.mix(pixels.float(), base, weights).clamp_(0, 255).numpy()
    else:  # fewer launches, and within a level
        pixels.copy_(base.addcmul_(pixels - base, weights).clamp_(0, 255))


def _matrices(ops: Array, amounts: Array, height: int, width: int) -> Array:
    centres = np.tile([width / 2, height / 2], (len(ops), 1))
    matrices = inverse_affine(centres, angles=-amounts * (ops == Op.ROTATE))
    for op, (row, column) in _MATRIX_ENTRIES.items():
        matrices[:, row, column] += amounts * (ops == op)
    return matrices

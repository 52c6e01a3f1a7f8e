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
from nbgpu._augment.colour.planes import table_entries
from nbgpu._augment.draws import Array
from nbgpu._augment.effects.filtering import smooth
from nbgpu._augment.geometry.warping import Sampling, inverse_affine, warp_in_place
from nbgpu._augment.images import Images
from nbgpu._augment.policies import curves
from nbgpu._augment.tensors import beside, write


class Op(IntEnum):
    """An operation. Each takes an amount, in the units of Pillow's function for it."""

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
    Op.POSTERIZE: curves.posterized,
    Op.SOLARIZE: curves.solarized,
    Op.SOLARIZE_ADD: curves.shadows_raised,
    Op.BRIGHTNESS: curves.brightened,
}
_MATRIX_ENTRIES = {
    Op.SHEAR_X: (0, 1),
    Op.SHEAR_Y: (1, 0),
    Op.TRANSLATE_X: (0, 2),
    Op.TRANSLATE_Y: (1, 2),
}


def run_layers(
    images: Images,
    ops: Array,
    amounts: Array,
    arithmetic: Arithmetic,
    samplings: Sequence[Sampling],
    autocontrast: curves.Autocontrast,
) -> torch.Tensor:
    """Runs each image's operations in turn.

    `ops` and `amounts` are (layers, B). Each warp takes one of the `samplings` at random.
    """
    amounts = amounts if arithmetic == "pil" else amounts.astype(np.float32)  # as torch does
    places = np.arange(len(images))  # where each image is now
    for layer, amount in zip(ops, amounts, strict=True):
        if (layer == Op.IDENTITY).all():
            continue
        # The warps are grouped by their sampling, after all else.
        warps = Op.SHEAR_X + draws.integers(0, max(1, len(samplings)), len(layer))
        keys = np.where(layer < Op.SHEAR_X, layer, warps)
        order = np.argsort(keys, kind="stable")
        pixels, places = images.select(places[order]).pixels.contiguous(), np.argsort(order)
        images = Images(pixels)
        keys, layer, amount = keys[order], layer[order], amount[order]
        if rows := _rows(keys, Op.EQUALIZE, Op.BRIGHTNESS):
            _curve(pixels[rows], layer[rows], amount[rows], autocontrast)
        if rows := _rows(keys, Op.COLOUR, Op.SHARPNESS):
            _blend(pixels[rows], layer[rows], amount[rows], arithmetic)
        if rows := _rows(keys, Op.SHEAR_X, Op.SHEAR_X + len(samplings)):
            matrices = _matrices(layer[rows], amount[rows], *pixels.shape[2:])
            warp_in_place(pixels[rows], matrices, samplings, keys[rows].astype(int) - Op.SHEAR_X)
    return (images if (np.diff(places) == 1).all() else images.select(places)).pixels


def _rows(ops: Array, first: int, last: int | None = None) -> slice | None:
    start, stop = ops.searchsorted([first, (last or first) + 1]).tolist()
    return slice(start, stop) if start < stop else None


def _curve(
    pixels: torch.Tensor, ops: Array, amounts: Array, autocontrast: curves.Autocontrast
) -> None:
    fixed = [(curve, rows) for op, curve in _CURVES.items() if (rows := _rows(ops, op))]
    adaptive = _rows(ops, Op.EQUALIZE, Op.AUTOCONTRAST)
    if pixels.is_cpu:  # where arithmetic on bytes is quicker than looking them up
        for curve, each in fixed:
            levels = pixels[each].numpy()
            levels[:] = curve(levels, amounts[each, None, None, None])
        if not adaptive:
            return
        pixels, fixed = pixels[adaptive], []
    on_host = np.zeros((*pixels.shape[:2], 256), np.uint8)
    for curve, each in fixed:
        on_host[each] = curve(curves.LEVELS, amounts[each, None, None])
    entries, tables = table_entries(pixels, pixels.shape[1]), beside(pixels, on_host)
    if adaptive:
        darkest, lightest = curves.darkest_and_lightest(pixels[adaptive])
        if rows := _rows(ops, Op.EQUALIZE):
            curves.equalize(entries[rows], lightest[rows], tables[rows])
        if rows := _rows(ops, Op.AUTOCONTRAST):
            autocontrast(darkest[rows], lightest[rows], tables[rows])
    torch.index_select(tables.view(-1), 0, entries.view(-1), out=pixels.view(-1))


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
        blended = blender.mix(pixels.float(), base, weights)
    else:  # fewer launches, and within a level
        blended = base.addcmul_(pixels - base, weights)
    write(pixels, blended.clamp_(0, 255))


def _matrices(ops: Array, amounts: Array, height: int, width: int) -> Array:
    centres = np.tile([width / 2, height / 2], (len(ops), 1))
    matrices = inverse_affine(centres, angles=-amounts * (ops == Op.ROTATE))
    for op, (row, column) in _MATRIX_ENTRIES.items():
        matrices[:, row, column] += amounts * (ops == op)
    return matrices

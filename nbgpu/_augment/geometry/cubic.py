"""Pillow's cubic for warps, which is sharper than `grid_sample`'s, from four bilinear lookups.

A bilinear lookup can weigh two neighbours only if their weights have one sign. Those of the cubic
differ, unless every other pixel is negated, as on a chessboard. Where to look, and how to weigh
what is found, then repeats every two pixels, and comes from a table.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.windows import Size
from nbgpu._augment.tensors import all_beside, beside, constant

Units = tuple[Array | float, Array | float]  # what x and y are multiplied by, and then moved by
_MARGIN = 2  # pixels that repeat the edge
_STEPS = 8192  # the table's entries for each pixel's width
_PERIOD = 2 * _STEPS
_GAIN = 1 + 1.5e-4  # or the table's error would round a flat area down to the level below


def cubic_units(size: Size) -> tuple[Units, Units]:
    """Those of `pillow_cubic`: `grid_sample`'s on the padded image, and the table's steps."""
    pixel = 2 / (np.flip(size) + 2 * _MARGIN)
    return (pixel, _MARGIN * pixel - 1), (_STEPS, (_MARGIN - 0.5) * _STEPS)


def pillow_cubic(batch: Tensor, grid: Tensor, steps: Tensor, is_linear: Array) -> Tensor:
    """The batch as floats, at places that are given twice, as (B, 2, H, W).

    Some of the images may be sampled bilinearly instead.
    """
    batch = pad(batch, [_MARGIN] * 4, "replicate")
    count, channels, height, width = batch.shape
    constants = 2 / np.array([[[width]], [[height]]]), (-1) ** np.arange(height + width)
    pixel, signs = all_beside(batch, torch.float32, *constants)
    entries = steps.flatten(2).unsqueeze(2).long().bitwise_and_(_PERIOD - 1)
    if is_linear.any():
        entries += beside(batch, is_linear.reshape(-1, 1, 1, 1) * _PERIOD)
    table = _TABLE(batch.device).expand(count, -1, -1, -1)
    moves, weights = table.gather(3, entries.expand(-1, -1, 8, -1)).chunk(2, 2)
    grids = grid.flatten(2).unsqueeze(2).addcmul(moves, pixel).permute(0, 2, 3, 1)
    chequered = batch * signs.as_strided((height, width), (1, 1))
    values = grid_sample(chequered, grids, align_corners=False)
    summed = values.mul_(weights[:, :1] * weights[:, 1:]).sum(2)
    return summed.view(count, channels, *grid.shape[2:])


def _table() -> Array:
    """For x and y: four moves, then four weights, across two cubic pixels and two linear ones."""
    pixel, part = np.divmod((np.arange(2 * _PERIOD) + 0.5) / _STEPS, 1)
    lobe, sign = part * (1 - part) * (pixel < 2), 1 - 2 * (pixel % 2)
    total = 1 + 2 * lobe
    moves = np.stack([-lobe / total, 1 + lobe / total]) - part
    both = np.concatenate([moves, _GAIN * sign * total * np.stack([1 - part, -part])])
    return both[[[0, 1, 0, 1, 2, 3, 2, 3], [0, 0, 1, 1, 2, 2, 3, 3]], :]


# torch would start its threads to cast so much, and after that a fork hangs when it computes.
_TABLE = constant(_table().astype(np.float32))

"""Pillow's cubic for warps, which is sharper than `grid_sample`'s, from four bilinear lookups.

A bilinear lookup can weigh two neighbours only if their weights have one sign. Those of the cubic
differ, unless every other pixel is negated.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from nbgpu._augment.geometry.windows import all_beside
from nbgpu._compact import OnDevice

_STEPS = 1024  # entries for each pixel's width, in the table of lookups


def pillow_cubic(batch: Tensor, grid: Tensor) -> Tensor:
    """The batch as floats, at the places of a (B, 2, H, W) grid that goes from -1 to 1."""
    batch = pad(batch, (2, 2, 2, 2), "replicate")
    count, channels, height, width = batch.shape
    extents = np.array([width, height])[:, None, None]
    terms = (
        (extents - 1) / 2 * _STEPS,
        (extents / 2 - 2) * _STEPS,
        2 / extents / _STEPS,
        1 / extents - 1,
    )
    (middle, half, unit, origin), signs = all_beside(
        grid, torch.float32, np.stack(terms), (-1) ** np.arange(height + width)
    )
    places = middle.addcmul(grid.flatten(2).unsqueeze(2), half).long()
    entries = (places & (2 * _STEPS - 1)).expand(-1, -1, 8, -1)
    moves, weights = _LOOKUPS(grid.device).expand(count, -1, -1, -1).gather(3, entries).chunk(2, 2)
    grids = origin.addcmul(moves.add_(places), unit).permute(0, 2, 3, 1)
    chequered = batch * signs.as_strided((height, width), (1, 1))
    values = grid_sample(chequered, grids, align_corners=False)
    return (
        values.mul_(weights[:, :1] * weights[:, 1:]).sum(2).view(count, channels, *grid.shape[2:])
    )


def _lookups() -> Tensor:
    """For x and y, and each place across two pixels: the four moves, then the four weights."""
    whole, part = np.divmod((np.arange(2 * _STEPS) + 0.5) / _STEPS, 1)
    lobe, sign = part * (1 - part), 1 - 2 * whole
    total = 1 + 2 * lobe
    moves = (np.stack([-lobe / total, 1 + lobe / total]) - part) * _STEPS + 0.5
    both = np.concatenate([moves, sign * total * np.stack([1 - part, -part])])
    return torch.from_numpy(both[[[0, 1, 0, 1, 2, 3, 2, 3], [0, 0, 1, 1, 2, 2, 3, 3]], :]).float()


_LOOKUPS = OnDevice(_lookups())

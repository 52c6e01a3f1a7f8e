"""Affine warps of bytes to the nearest pixel, on a CPU, where `grid_sample` is much slower."""

import numpy as np
import torch
from torch import Tensor

from nbgpu._augment.draws import Array


def warp_bytes(batch: Tensor, matrices: Array, fill: Tensor) -> Tensor:
    """Warps a batch of (B, C, H, W). `matrices` are as in `warp`, and `fill` is (C, 1, 1)."""
    count, channels, height, width = batch.shape
    # A frame of the fill shows at every place outside. It is as wide as a row, for rows that slide.
    framed = np.empty((channels, count, height + 2, 3 * width), np.uint8)
    framed[:] = fill.numpy()[:, None]
    framed[:, :, 1:-1, width:-width] = batch.numpy().swapaxes(0, 1)
    planes, warped = framed.reshape(channels, -1), np.empty(batch.shape, np.uint8)
    slides = (matrices[:, 0, 0] == 1) & (matrices[:, 1, 0] == 0)  # shifts, and shears along x
    if len(rows := np.flatnonzero(slides)):
        starts = _sources(matrices, rows, height, width, columns=1, reach=width)[..., 0]
        runs = np.lib.stride_tricks.sliding_window_view(planes, width, axis=1)
        warped[rows] = runs[:, starts].swapaxes(0, 1)
    if len(rows := np.flatnonzero(~slides)):
        sources = _sources(matrices, rows, height, width, columns=width, reach=1)
        for channel, plane in enumerate(torch.from_numpy(planes)):
            picked = plane.index_select(0, torch.from_numpy(sources).view(-1))
            warped[rows, channel] = picked.numpy().reshape(sources.shape)
    return torch.from_numpy(warped)


def _sources(
    matrices: Array, rows: Array, height: int, width: int, columns: int, reach: int
) -> Array:
    """Where in the framed planes the first `columns` of these images come from.

    A place lies at most `reach` to the left of its image. That is added first, so none is negative.
    """
    across, down, offset = matrices[rows].T.copy()[..., None, None]
    lefts = offset + down * np.arange(0.5, height)[:, None] + np.reshape([reach, 1], (2, 1, 1, 1))
    places = lefts.astype(np.float32) + (across * np.arange(0.5, columns)).astype(np.float32)
    places[0].clip(0, reach + width, out=places[0])
    places[1].clip(0, height + 1, out=places[1])
    xs, sources = places.astype(np.int32)
    sources *= 3 * width
    sources += xs
    sources += (rows * (height + 2) * 3 * width + width - reach).astype(np.int32)[:, None, None]
    return np.asarray(sources)

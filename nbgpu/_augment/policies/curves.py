"""Tone curves for images of bytes.

A fixed curve maps an array of levels: the images themselves, or `LEVELS` for a lookup table.
One that adapts to the image writes lookup tables, (B, C, 256).
"""

import functools

import numpy as np
import torch
from torch import Tensor

from nbgpu._augment.draws import Array
from nbgpu._augment.tensors import constant, write
from nbgpu._compact import OnDevice

LEVELS = np.arange(256, dtype=np.uint8)
_UNCHANGED = constant(LEVELS, torch.float64)
_HALF, _ONE = constant([0.5], torch.float64), constant([1], torch.int32)


def posterized(levels: Array, bits: Array) -> Array:
    return np.asarray(levels & (0xFF00 >> bits.astype(int)).astype(np.uint8))


def solarized(levels: Array, threshold: Array) -> Array:
    is_inverted = levels >= np.ceil(threshold).clip(0, 256).astype(np.int16)
    return np.asarray(levels ^ -is_inverted.view(np.uint8))


def shadows_raised(levels: Array, amount: Array) -> Array:
    """timm's `SolarizeAdd`, by at most 128."""
    return np.asarray(levels + (levels < 128).view(np.uint8) * amount.astype(np.uint8))


def brightened(levels: Array, factor: Array) -> Array:
    scaled = levels * factor.astype(np.float32)
    return np.asarray(scaled.clip(0, 255, out=scaled), np.uint8)


def darkest_and_lightest(pixels: Tensor) -> Tensor:
    """Each channel's, as (2, B, C)."""
    if pixels.is_cpu:  # where `aminmax` is not vectorized
        return torch.stack([pixels.amin((2, 3)), pixels.amax((2, 3))]).long()
    ends = pixels.new_empty((2, *pixels.shape[:2]))
    torch.aminmax(pixels.flatten(2), dim=2, out=(ends[0], ends[1]))
    return ends.long()


def equalize(entries: Tensor, lightest: Tensor, tables: Tensor) -> None:
    """Spreads out each histogram, less its lightest level, as Pillow does. Level 0 is left alone.

    `entries` are the pixels' places in the tables.
    """
    device, flat, size = tables.device, entries.view(-1), tables.numel()
    if entries.is_cpu:
        counts = flat.bincount(minlength=size)
    else:  # where `bincount` would wait for the device
        counts = flat.new_zeros(size).index_add_(0, flat, _ONE(device).expand_as(flat))
    # The running totals, when read one place later, count the pixels darker than each level.
    totals = counts.new_empty(size + 1)
    torch.cumsum(counts.view_as(tables), 2, out=totals[1:].view_as(tables))
    darker = totals[:-1].view_as(tables)
    step = darker.gather(2, lightest[..., None]) // 255.0
    spread = _HALF(device).addcdiv(darker, step).where(step > 0, _UNCHANGED(device))
    write(tables[..., 1:], spread[..., 1:].clamp_(0, 255))


class Autocontrast:
    """Stretches each channel from black to white, with Pillow's rounding.

    Each policy has its own, so that the GPU's copy of the tables goes when the policy does.
    """

    @functools.cached_property
    def _stretches(self) -> OnDevice:
        return constant(_stretches(), torch.uint8)

    def __call__(self, darkest: Tensor, lightest: Tensor, tables: Tensor) -> None:
        stretches = self._stretches(tables.device)
        torch.ops.aten.index.Tensor_out(stretches, [darkest, lightest], out=tables)


@functools.cache
def _stretches() -> Array:
    """The table for each darkest and lightest level. They take 16 MB, and save four launches."""
    tables = np.tile(LEVELS, (256, 256, 1))
    for darkest in range(255):
        scales = 255 / np.arange(1, 256 - darkest)[:, None]
        tables[darkest, darkest + 1 :] = (LEVELS * scales - darkest * scales).clip(0, 255)
    return tables

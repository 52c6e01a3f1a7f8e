"""Tone curves for images of bytes.

A fixed curve maps an array of levels: the images themselves, or `LEVELS` for a lookup table.
One that adapts to the image writes a table of floats, (B, C, 256).
"""

import numpy as np
import torch
from torch import Tensor

from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.windows import beside
from nbgpu._compact import OnDevice

LEVELS = np.arange(256, dtype=np.uint8)
_RAMP = OnDevice(torch.from_numpy(LEVELS.astype(np.float64)))
_HALF = OnDevice(torch.from_numpy(np.array([0.5])))
_ONE = OnDevice(torch.from_numpy(np.array([1], np.int32)))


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


def keys_of(pixels: Tensor) -> Tensor:
    """Each value's place among the entries of all the tables, as int32."""
    count, channels = pixels.shape[:2]
    starts = 256 * np.arange(count * channels, dtype=np.int32).reshape(count, channels, 1, 1)
    add = pixels.int().add_ if pixels.is_cpu else pixels.add  # a CPU vectorizes only equal dtypes
    return add(beside(pixels, starts))


def extremes(pixels: Tensor) -> Tensor:
    """The darkest level of each channel, and the lightest: (2, B, C)."""
    if pixels.is_cpu:  # where `aminmax` is not vectorized
        return torch.stack([pixels.amin((2, 3)), pixels.amax((2, 3))]).long()
    ends = pixels.new_empty((2, *pixels.shape[:2]))
    torch.aminmax(pixels.flatten(2), dim=2, out=(ends[0], ends[1]))
    return ends.long()


def equalize(keys: Tensor, lightest: Tensor, tables: Tensor) -> None:
    """Spreads out each histogram, less its lightest level, as Pillow does. Keys start at 0."""
    device, flat = tables.device, keys.view(-1)
    if keys.is_cpu:
        counts = flat.bincount(minlength=tables.numel()).int()
    else:  # where `bincount` would wait for the device
        counts = flat.new_zeros(tables.numel()).index_add_(0, flat, _ONE(device).expand_as(flat))
    counts = counts.view_as(tables)
    darker = counts.cumsum(2, dtype=torch.int32).sub_(counts)
    step = darker.gather(2, lightest[..., None]) // 255.0
    torch.where(step > 0, _HALF(device).addcdiv(darker, step), _RAMP(device), out=tables)


def stretch(darkest: Tensor, lightest: Tensor, tables: Tensor) -> None:
    """Autocontrast. Looking up its terms takes fewer launches than working them out."""
    scale, offset = _STRETCHES(tables.device)[darkest, lightest].split(1, dim=2)
    torch.add(_RAMP(tables.device) * scale, offset, out=tables)  # rounded twice, as in Pillow


def _stretches() -> Tensor:
    """The scale and the offset, for each darkest and lightest level."""
    darkest, lightest = np.ogrid[:256, :256]
    is_flat = lightest <= darkest
    scale = 255 / np.where(is_flat, 255, lightest - darkest)
    return torch.from_numpy(np.stack([scale, np.where(is_flat, 0, -darkest * scale)], axis=2))


_STRETCHES = OnDevice(_stretches())

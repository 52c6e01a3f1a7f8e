"""Turning the hue of float32 images, (B, 3, H, W).

Pillow and OpenCV go through HSV in bytes. One step of their hue is up to 8 levels of a channel, so
their rounding has to be met exactly: the tables for that are filled by the libraries themselves.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from nbgpu._augment.colour.blends import Arithmetic, Factors
from nbgpu._augment.colour.planes import WeightedSum, extremes, look_up
from nbgpu._augment.draws import Array
from nbgpu._compact import OnDevice

_PRIMARIES = np.array([0.0, 2, 4])[:, None]  # in sixths of a turn
_CENTRES = OnDevice(torch.from_numpy(_PRIMARIES[..., None] + 3).float())
_DIFFERENCES = WeightedSum([511, -510, -1], offset=255 * 512)  # red - green and green - blue
_TOWARDS_CYAN = WeightedSum([-1, 1, 1])


def shifts_for(turns: Array, arithmetic: Arithmetic) -> Array:
    """What `turn` takes for these fractions of a turn."""
    if arithmetic == "pil":
        return np.asarray(np.trunc(turns * 255) % 256)
    return np.asarray(np.floor(turns * 180) % 180 if arithmetic == "opencv" else turns * 6)


def turn(
    values: torch.Tensor, shifts: Factors, arithmetic: Arithmetic, *, is_bytes: bool
) -> torch.Tensor:
    """In place."""
    if arithmetic in ("v1", "v2"):
        return _turn_smoothly(values, shifts, is_bytes=is_bytes)
    hue, saturation, value = to_hsv(values, arithmetic)
    return to_rgb(hue.add_(shifts), saturation, value, arithmetic, out=values)


def to_hsv(values: torch.Tensor, arithmetic: Arithmetic) -> tuple[torch.Tensor, ...]:
    tables, (low, high) = _tables(arithmetic), extremes(values)
    hue = look_up(tables.hues, _DIFFERENCES(values))
    return hue, look_up(tables.saturations, low.add_(high, alpha=256)), high


def to_rgb(
    hue: torch.Tensor,
    saturation: torch.Tensor,
    value: torch.Tensor,
    arithmetic: Arithmetic,
    out: torch.Tensor,
) -> torch.Tensor:
    """`hue` may be up to a turn too large. The other planes are written over."""
    lacks = look_up(_tables(arithmetic).lacks, hue)
    if arithmetic == "pil":
        return torch.addcmul(value, lacks, saturation.mul_(value), value=-1 / 255, out=out).round_()
    ones, halves = _opencv_rows(out.shape[3])(out.device)
    torch.addcmul(ones, lacks, saturation.mul_(1 / 255), value=-1, out=out)
    return torch.add(halves, out.mul_(value.mul_(1 / 255)), alpha=255, out=out).floor_()


def _turn_smoothly(values: torch.Tensor, sixths: Factors, *, is_bytes: bool) -> torch.Tensor:
    """As torchvision does for tensors. Hue is the way round the hexagon of colours, from red."""
    low, high = extremes(values)
    chroma = high - low
    way = _TOWARDS_CYAN(values).add_(chroma).sub_(low).copysign_(values[:, 1:2] - values[:, 2:])
    hue = way.div_(chroma.clamp_min(1e-30))
    # Each channel is at its lowest within a sixth of its opposite, and its highest beyond two.
    centres = (_CENTRES(values.device) - sixths).remainder_(6).sub_(3)
    distances = torch.sub(hue, centres, out=values).abs_().sub_(3).abs_().clamp_(1, 2)
    if is_bytes:
        torch.addcmul(low.sub_(chroma), distances, chroma, out=values)
        return values.mul_(255.999 / 255).floor_()
    # It clamps all channels but the highest, which matters after `Normalize`.
    is_highest = distances.sub_(1).floor()
    torch.addcmul(low, distances, chroma, out=values).clamp_(0, 1)
    return values.addcmul_(is_highest, high.sub_(high.clamp(0, 1)))


class _Tables(NamedTuple):
    hues: OnDevice  # by `_DIFFERENCES`
    saturations: OnDevice  # by the highest channel and the lowest
    lacks: OnDevice  # by hue: how far each channel is on the way from the highest to the lowest


@functools.cache
def _tables(arithmetic: Arithmetic) -> _Tables:
    first, second = np.mgrid[-255:256, -255:256].astype(np.int16)
    colours = np.stack([first, 0 * first, -second], axis=2)
    hues = _library_hsv(colours - colours.min(2, keepdims=True), arithmetic)[..., 0]
    high, low = np.mgrid[:256, :256]
    saturations = _library_hsv(np.stack([high, low, low], axis=2), arithmetic)[..., 1]
    sixths: Array = np.arange(256) * 6 / 255
    if arithmetic == "opencv":
        sixths = np.arange(180, dtype=np.float32) * np.float32(6 / 180)
    lacks = np.clip(2 - abs(abs(np.tile(sixths, 2) - _PRIMARIES) - 3), 0, 1)
    return _Tables(*map(_on_device, (hues.reshape(1, -1), saturations.reshape(1, -1), lacks)))


def _library_hsv(colours: Array, arithmetic: Arithmetic) -> Array:
    if arithmetic == "pil":
        return np.asarray(Image.fromarray(colours.astype(np.uint8)).convert("HSV"))
    import cv2

    return cv2.cvtColor(colours.astype(np.uint8), cv2.COLOR_RGB2HSV)


@functools.lru_cache(64)
def _opencv_rows(width: int) -> OnDevice:
    """A row of ones, and one with 0.5 in the columns that OpenCV rounds to nearest, not down.

    They are those that its vector instructions leave over, which depends on the processor.
    """
    import cv2

    probe = np.full((1, width, 3), (0, 1, 64), np.uint8)  # its blue is 63.75
    blues = cv2.cvtColor(probe, cv2.COLOR_HSV2RGB)[0, :, 2]
    return _on_device(np.stack([np.ones(width), (blues - 63) / 2]))


def _on_device(values: Array) -> OnDevice:
    return OnDevice(torch.from_numpy(values.astype(np.float32)))

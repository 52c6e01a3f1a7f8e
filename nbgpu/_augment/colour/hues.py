"""Turning the hue of float32 images, (B, 3, H, W).

Pillow and OpenCV go through HSV in bytes. One step of their hue is up to 9 levels of a channel, so
their rounding has to be met exactly: the tables for that are filled by the libraries themselves.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from nbgpu._augment.colour.blends import Arithmetic
from nbgpu._augment.colour.planes import WeightedSum, extremes, look_up
from nbgpu._augment.draws import Array
from nbgpu._augment.tensors import beside, constant
from nbgpu._compact import OnDevice

_PRIMARIES = np.array([0.0, 2, 4])[:, None]  # in sixths of a turn
# In Pillow's steps, 255 to a turn: three hues, and how far from each its channel is the highest.
_CYAN_GREEN_BLUE = torch.from_numpy(np.array([127.5, 85, 170], np.float32)).view(3, 1, 1)
_NO_SHORTFALL = torch.from_numpy(np.array([85, 42.5, 42.5], np.float32)).view(3, 1, 1)
_ONE = constant([1])
_DIFFERENCES = WeightedSum([511, -510, -1], offset=255 * 512)  # red - green and green - blue
_TOWARDS_CYAN = WeightedSum([-1, 1, 1])


def turn(values: torch.Tensor, turns: Array, arithmetic: Arithmetic, *, is_bytes: bool) -> None:
    """Turns the hue in place, by a fraction of a turn for each image."""
    turns = turns.reshape(-1, 1, 1, 1)
    if arithmetic in ("v1", "v2"):
        _turn_smoothly(values, turns, is_bytes=is_bytes)
        return
    steps = np.trunc(turns * 255) % 256 if arithmetic == "pil" else np.floor(turns * 180) % 180
    if arithmetic == "pil" and values.is_cpu:
        _turn_with_one_table(values, beside(values, steps, torch.uint8))
        return
    hue, saturation, value = to_hsv(values, arithmetic)
    to_rgb(hue + beside(values, steps, torch.int32), saturation, value, arithmetic, out=values)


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
) -> None:
    """Converts HSV planes into `out`.

    `hue` may be up to a turn too large. The other two planes are written over.
    """
    shortfalls = look_up(_tables(arithmetic).shortfalls, hue)
    if arithmetic == "pil":
        torch.addcmul(value, shortfalls, saturation.mul_(value), value=-1 / 255, out=out).round_()
        return
    torch.addcmul(_ONE(out.device), shortfalls, saturation.mul_(1 / 255), value=-1, out=out)
    out.mul_(value.mul_(1 / 255)).mul_(255)
    columns = _columns_rounded_down(out.shape[3])
    out[..., :columns].floor_()
    out[..., columns:].round_()


def _turn_with_one_table(values: torch.Tensor, steps: torch.Tensor) -> None:
    """Pillow's result again, for a CPU, whose look-ups are slow and take only one core."""
    spare = _DIFFERENCES(values)
    hue = look_up(_tables("pil").hues, spare).add_(steps)
    low, high = extremes(values)
    saturation = torch.sub(high, low, out=low).mul_(255)
    saturation.div_(torch.clamp_min(high, 1, out=spare)).floor_()
    # Green and blue fall short far from their own hue, and red near to its opposite.
    shortfalls = torch.sub(spare.copy_(hue), _CYAN_GREEN_BLUE, out=values).abs_().clamp_(42.5, 85)
    shortfalls.sub_(_NO_SHORTFALL)[:, 0].neg_()
    torch.addcmul(high, shortfalls, saturation.mul_(high), value=-6 / 255**2, out=values).round_()


def _turn_smoothly(values: torch.Tensor, turns: Array, *, is_bytes: bool) -> None:
    """As torchvision does for tensors. Hue is the way round the colour hexagon, from -3 to 3."""
    low, high = extremes(values)
    chroma = high - low
    way = _TOWARDS_CYAN(values).add_(chroma).sub_(low).copysign_(values[:, 1:2] - values[:, 2:])
    hue = way.div_(chroma.clamp_min(1e-30))
    primaries = beside(values, (_PRIMARIES[..., None] - 6 * turns + 3) % 6 - 3, torch.float32)
    # A channel is the lowest up to 1 from its primary's opposite, and the highest from 2 on.
    distances = torch.sub(hue, primaries, out=values).abs_().sub_(3).abs_().clamp_(1, 2)
    if is_bytes:
        torch.addcmul(low.sub_(chroma), distances, chroma, out=values).mul_(255.999 / 255).floor_()
        return
    # It clamps all channels but the highest, which matters after `Normalize`.
    is_highest = distances.sub_(1).floor()
    torch.addcmul(low, distances, chroma, out=values).clamp_(0, 1)
    values.addcmul_(is_highest, high.sub_(high.clamp(0, 1)))


class _Tables(NamedTuple):
    hues: OnDevice  # by `_DIFFERENCES`
    saturations: OnDevice  # by the highest channel and the lowest
    shortfalls: OnDevice  # by hue: each channel's place, from the highest (0) to the lowest (1)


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
    shortfalls = np.clip(2 - abs(abs(np.tile(sixths, 2) - _PRIMARIES) - 3), 0, 1)
    in_bytes = constant(hues.reshape(1, -1).copy(), torch.uint8)
    return _Tables(in_bytes, constant(saturations.reshape(1, -1).copy()), constant(shortfalls))


def _library_hsv(colours: Array, arithmetic: Arithmetic) -> Array:
    if arithmetic == "pil":
        return np.asarray(Image.fromarray(colours.astype(np.uint8)).convert("HSV"))
    import cv2

    return cv2.cvtColor(colours.astype(np.uint8), cv2.COLOR_RGB2HSV)


@functools.cache
def _columns_rounded_down(width: int) -> int:
    """How many columns OpenCV's vector instructions round down. The rest go to the nearest."""
    import cv2

    probe = np.full((1, width, 3), (0, 1, 64), np.uint8)  # its blue is 63.75
    return int(np.sum(cv2.cvtColor(probe, cv2.COLOR_HSV2RGB)[..., 2] == 63))

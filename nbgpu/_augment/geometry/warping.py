"""Warping each image of a batch by its own matrix, as Pillow, torchvision or OpenCV would."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import grid_sample

from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.cubic import Units, cubic_units, pillow_cubic
from nbgpu._augment.geometry.nearest import warp_bytes
from nbgpu._augment.geometry.windows import Border, Interpolation, Mode, Size, Windows
from nbgpu._augment.images import Images, Layer, layer_of, windows_on
from nbgpu._augment.tensors import all_beside, constant, write_in_chunks

_ONE = constant(1)
_PADDING = {"constant": "zeros", "edge": "border"}  # and else "reflection"


class Sampling(NamedTuple):
    """How a library reads between an image's pixels, and beyond them."""

    kind: Literal["pil", "tensor", "array"]  # as in `Form`: Pillow, torchvision or OpenCV
    interpolation: Interpolation
    fill: tuple[float, ...] | None = None  # one value, or one for each channel
    mask_fill: tuple[float, ...] = (0,)
    mode: Mode = "constant"  # the others are OpenCV's, and need images of one size


def warp(images: Images, matrices: Array, sampling: Sampling) -> Images:
    """Warps images and their masks.

    Each matrix maps a point (x, y, 1) of the result to a point of the image. They are (2, 3), or
    (3, 3) for a perspective. The first pixel's centre is (0.5, 0.5).
    """
    pixels, *masks = images.layers
    of_masks = Sampling("tensor", "nearest", sampling.mask_fill, mode=sampling.mode)
    return Images(_warp(pixels, matrices, sampling), [_warp(m, matrices, of_masks) for m in masks])


def warp_in_place(
    batch: Tensor, matrices: Array, samplings: Sequence[Sampling], chosen: Array
) -> None:
    """Warps each image with the sampling that it has `chosen`. They must be sorted by that."""
    if not batch.is_cpu and [s[:2] for s in samplings] == [("pil", "bilinear"), ("pil", "bicubic")]:
        _warp_into(batch, batch, matrices, samplings[1], is_linear=chosen == 0)  # fewer launches
        return
    for number, first, count in zip(*np.unique(chosen, True, return_counts=True), strict=True):
        rows = slice(first, first + count)
        _warp_into(batch[rows], batch[rows], matrices[rows], samplings[number])


def inverse_affine(
    centres: ArrayLike,
    angles: ArrayLike = 0,
    shifts: ArrayLike = (0, 0),
    scales: ArrayLike = 1,
    shears: ArrayLike = (0, 0),
) -> Array:
    """The matrices of torchvision's `affine`. Pairs are (x, y), and angles clockwise degrees."""
    turn, shear = np.radians(angles), np.radians(shears)
    a, c = (f(turn - shear[..., 1]) / np.cos(shear[..., 1]) for f in (np.cos, np.sin))
    b, d = -a * np.tan(shear[..., 0]) - np.sin(turn), np.cos(turn) - c * np.tan(shear[..., 0])
    linear = np.stack([d, -b, -c, a], -1).reshape(-1, 2, 2) / np.reshape(scales, (-1, 1, 1))
    return about(np.asarray(centres), linear, shifts)


def about(centres: Array, linear: Array, shifts: ArrayLike) -> Array:
    """The matrices that undo a shift, and then apply `linear` about these centres."""
    offsets = centres[..., None] - linear @ np.add(centres, shifts)[..., None]
    return np.concatenate([np.broadcast_to(linear, (len(offsets), 2, 2)), offsets], 2)


def _as_pillow(matrices: Array, interpolation: Interpolation) -> Array:
    """The matrices, adjusted to round as Pillow does.

    Pillow rounds ties up, and finds an affine's nearest pixel with 16 binary places.
    """
    if interpolation == "nearest" and matrices.shape[1] == 2:
        from_centre = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
        coarse = np.floor(matrices @ from_centre * 2**16 + 0.5) / 2**16
        matrices = coarse @ np.linalg.inv(from_centre)
    return _in_units(matrices, (1, 2**-15))


def _in_units(matrices: Array, units: Units) -> Array:
    """The matrices, with x and y scaled and shifted afterwards."""
    scales, shifts = (np.reshape(each, (-1, 1)) for each in units)
    divisors = matrices[:, 2:] if matrices.shape[1] == 3 else np.array([0, 0, 1])
    return np.concatenate([matrices[:, :2] * scales + shifts * divisors, matrices[:, 2:]], 1)


def _warp(layer: Layer, matrices: Array, sampling: Sampling) -> Layer:
    windows = windows_on(layer)
    batch = windows.memory.new_empty(len(windows), windows.channels, *windows.largest)
    if batch.is_cpu and not windows.is_even:  # so that no time goes on what lies between them
        for row, (height, width) in enumerate(windows.sizes.tolist()):
            one = slice(row, row + 1)
            _warp_into(batch[one, :, :height, :width], layer[one], matrices[one], sampling)
    else:
        _warp_into(batch, layer, matrices, sampling)
    return layer_of(batch, windows.sizes)


def _warp_into(
    out: Tensor, layer: Layer, matrices: Array, sampling: Sampling, is_linear: Array | bool = False
) -> None:
    count, channels, height, width = out.shape
    matrices = _as_pillow(matrices, sampling.interpolation) if sampling.kind == "pil" else matrices
    lookups, linear = 6 if sampling[:2] == ("pil", "bicubic") else 1, np.full(count, is_linear)

    def some(rows: slice) -> Tensor:
        return _sample(layer[rows], matrices[rows], (height, width), sampling, linear[rows])

    write_in_chunks(out, lookups * height * width * (2 * channels + 4), some)


def _places(like: Tensor, matrices: Array, size: Size, *units: Units) -> Sequence[Tensor]:
    """Where each pixel of the result lies in its image: x and y, as (B, 2, H, W), in each unit."""
    rows = np.concatenate([*(_in_units(matrices, u)[:, :2] for u in units), matrices[:, 2:]], 1)
    terms = rows.transpose(2, 0, 1)[..., None, None]
    uploaded, centres = all_beside(like, torch.float32, terms, np.arange(0.5, max(size)))
    across, down, offset = uploaded.unbind()
    lefts, xs = offset.addcmul(centres[: size[0], None], down), centres[: size[1]]
    places = lefts + xs * across if like.is_cpu else lefts.addcmul(xs, across)
    places = places if matrices.shape[1] == 2 else places[:, :-1] / places[:, -1:]
    return places.chunk(len(units), 1)


def _sample(
    layer: Layer, matrices: Array, size: Size, sampling: Sampling, is_linear: Array
) -> Tensor:
    """The warped images. Bytes may come as floats, which are to be rounded down."""
    kind, interpolation, fill, _, mode = sampling
    windows, border = windows_on(layer), Border(mode, fill or (0,))
    if interpolation == "nearest" and windows.memory.dtype != torch.uint8:
        # Only bytes are sure to come back exactly from the floats below.
        xs, ys = _places(windows.memory, matrices, size, (1, 0))[0].floor_().long().unbind(1)
        return windows.pick(ys, xs, border)
    # Pillow repeats the edge, and torchvision fades to black, before they mix in the fill.
    fills_after = kind != "array" and interpolation != "nearest"
    beyond = Border("edge" if kind == "pil" else "constant") if fills_after else border
    batch = layer if isinstance(layer, Tensor) else layer.read(size, beyond)
    if batch.is_cpu and (interpolation, mode, matrices.shape[1]) == ("nearest", "constant", 2):
        return warp_bytes(batch, matrices, border.colour(batch))
    is_pillow_cubic = (kind, interpolation) == ("pil", "bicubic")
    units = [_grid_units(size, mode), *(cubic_units(size) if is_pillow_cubic else ())]
    places = _places(batch, matrices, size, *units)
    grid = places[0].permute(0, 2, 3, 1)
    colour, is_shifted = border.colour(grid), beyond.mode == "constant" and any(beyond.fill)
    if is_pillow_cubic:
        values = pillow_cubic(batch, places[1], places[2], is_linear)
    else:  # `grid_sample` pads only with zeros
        values = batch.to(torch.float32, copy=True).sub_(colour) if is_shifted else batch.float()
        padding = _PADDING.get(beyond.mode, "reflection")
        values = grid_sample(values, grid, interpolation, padding, mode == "reflect")
    if is_shifted:
        values += colour
    elif fills_after and (fill or kind == "pil"):
        how = "nearest" if kind == "pil" else interpolation
        covered = grid_sample(_ones(windows, size), grid, how, align_corners=False)
        values = _over(colour if any(border.fill) else None, values, covered)
    if batch.dtype != torch.uint8 or interpolation == "nearest":
        return values
    if not is_pillow_cubic:  # Pillow rounds down, but a flat area must keep its level
        values += 0.01 if kind == "pil" else 0.5
    return values.clamp_(0, 255) if interpolation == "bicubic" else values


def _over(colour: Tensor | None, values: Tensor, opacity: Tensor) -> Tensor:
    if colour is None:
        return values.mul_(opacity)
    if values.is_cpu:  # there `lerp` is slow to broadcast
        return values.sub_(colour).mul_(opacity).add_(colour)
    return torch.lerp(colour, values, opacity)


def _grid_units(size: Size, mode: Mode) -> Units:
    """The scale and shift from pixels to `grid_sample`'s units.

    `grid_sample` goes from -1 to 1, between the edges or else the centres of the end pixels.
    """
    inset = (mode == "reflect") / 2
    scales = 2 / np.maximum(np.flip(size) - 2 * inset, 1)
    return scales, -1 - inset * scales


def _ones(windows: Windows, size: Size) -> Tensor:
    """One on each image, and zero beyond it."""
    one = _ONE(windows.memory.device).expand(len(windows), 1, *size)
    is_full = (windows.sizes == size).all()
    return one if is_full else Windows.of(one, windows.sizes).read(size, Border())

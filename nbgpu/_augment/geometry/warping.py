"""Warping each image of a batch by its own matrix, as Pillow, torchvision or OpenCV would."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import grid_sample

from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.windows import Border, Size, Windows, beside
from nbgpu._augment.images import Images

Interpolation = Literal["nearest", "bilinear", "bicubic"]


class Sampling(NamedTuple):
    """How a library reads between an image's pixels, and beyond them."""

    kind: Literal["pil", "tensor", "array"]  # as in `Form`: Pillow, torchvision or OpenCV
    interpolation: Interpolation
    fill: tuple[float, ...] | None = None  # one value, or one for each channel
    mask_fill: tuple[float, ...] = (0,)


def warp(images: Images, matrices: Array, sampling: Sampling) -> Images:
    """Each (2, 3) matrix maps a point (x, y, 1) of the result to a point of the image.

    The origin is the top left corner, so that the first pixel's centre is (0.5, 0.5).
    """
    pixels, *masks = images.windows
    size = pixels.largest
    border = Border("constant", sampling.fill or (0,))
    if sampling.interpolation == "nearest":
        warped = _nearest(pixels, matrices, size, border)
    else:
        warped = _smooth(pixels.read(), matrices, size, sampling)
    return Images(
        warped, [_nearest(m, matrices, size, Border("constant", sampling.mask_fill)) for m in masks]
    )


def inverse_affine(
    centres: ArrayLike,
    angles: ArrayLike = 0,
    shifts: ArrayLike = (0, 0),
    scales: ArrayLike = 1,
    shears: ArrayLike = (0, 0),
) -> Array:
    """The matrices of torchvision's `affine`. Pairs are (x, y), and angles are clockwise degrees."""
    centres, turn, shear = np.asarray(centres), np.radians(angles), np.radians(shears)
    a, c = (f(turn - shear[..., 1]) / np.cos(shear[..., 1]) for f in (np.cos, np.sin))
    b, d = -a * np.tan(shear[..., 0]) - np.sin(turn), np.cos(turn) - c * np.tan(shear[..., 0])
    linear = np.stack([d, -b, -c, a], -1).reshape(-1, 2, 2) / np.reshape(scales, (-1, 1, 1))
    offsets = centres[..., None] - linear @ (centres + shifts)[..., None]
    return np.concatenate([np.broadcast_to(linear, (len(offsets), 2, 2)), offsets], 2)


def _places(like: Tensor, matrices: Array, size: Size) -> Tensor:
    """Where each pixel of the result lies in its image: x and y, as (B, 2, H, W)."""
    terms = matrices.transpose(2, 0, 1)[..., None, None]
    across, down, offset = beside(like, terms, torch.float32)
    centres = torch.arange(0.5, max(size), dtype=torch.float32, device=like.device)
    return offset.addcmul(centres[: size[0], None], down) + centres[: size[1]] * across


def _nearest(windows: Windows, matrices: Array, size: Size, border: Border) -> Tensor:
    xs, ys = _places(windows.memory, matrices, size).floor_().long().unbind(1)
    return windows.pick(ys, xs, border)


def _smooth(batch: Tensor, matrices: Array, size: Size, sampling: Sampling) -> Tensor:
    matrices = matrices * (2 / np.array(batch.shape[:1:-1]))[:, None] - (0, 0, 1)
    grid = _places(batch, matrices, size).permute(0, 2, 3, 1)
    colour = Border("constant", sampling.fill or (0,)).colour(grid)
    out = grid_sample(batch.float(), grid, sampling.interpolation, "border", False)
    out = out.where((grid.abs() < 1).all(3).unsqueeze(1), colour)
    return out.clamp_(0, 255).round_().to(batch.dtype) if batch.dtype == torch.uint8 else out

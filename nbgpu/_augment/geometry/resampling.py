"""Scaling each image of a batch by its own factors, as Pillow, torchvision or OpenCV would."""

import functools
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import embedding_bag, grid_sample, interpolate

from nbgpu._augment import draws
from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.windows import Interpolation, Size, Windows, largest
from nbgpu._augment.images import Layer, layer_of, windows_on
from nbgpu._augment.tensors import all_beside, beside, constant, write_in_chunks

Rule = Literal["pillow", "exact", "torch", "opencv"]  # for finding the nearest pixel
_BITS = 32  # of a place's fraction of a pixel
_LOOP_FROM = 48 * 48  # pixels: from here, torch's kernel for one image is the quickest on a CPU


class Filter(NamedTuple):
    """How a library interpolates when it resizes."""

    interpolations: tuple[Interpolation, ...]  # each image gets one of them, at random
    antialias: bool
    nearest: Rule
    clips_between: bool  # what overshoots in the pass across is cut before the pass down
    tall_down_first: bool = False  # see `pillow_goes_down_first`


def resample(windows: Windows, sizes: Array, flips: Array, filter: Filter) -> Layer:
    """The images at these sizes, and then flipped."""
    if filter.interpolations == ("nearest",):
        return resample_nearest(windows, sizes, flips, filter.nearest)
    options = np.array(filter.interpolations) == "bicubic"
    is_cubic = options[draws.integers(0, len(options), len(windows))]
    windows, lost = windows.flipped(flips), windows.sizes - sizes
    # Where overshoot is cut between the passes, their order shows.
    turned = is_cubic & filter.tall_down_first & (lost[:, 0] > np.maximum(2 * lost[:, 1], 0))
    if not turned.any():
        return _filtered(windows, sizes, is_cubic, filter)
    sizes = np.where(turned[:, None], sizes[:, ::-1], sizes)
    resized = _filtered(windows.transposed(turned), sizes, is_cubic, filter)
    return windows_on(resized).transposed(turned)


@functools.cache
def pillow_goes_down_first() -> bool:
    """Whether this version's first pass is down, when that removes over twice as many lines."""
    stripes = Image.fromarray((np.arange(96).reshape(16, 6) ** 2 % 7 // 4 * 255).astype(np.uint8))
    return stripes.resize((5, 9)) != stripes.resize((5, 16)).resize((5, 9))


def resample_nearest(windows: Windows, sizes: Array, flips: Array, rule: Rule) -> Layer:
    """Resizes to the nearest pixel.

    Ties are common here, and take whole lines, so each library's own arithmetic decides them.
    """
    height, width = largest(sizes)
    steps = np.arange(max(height, width))
    ratios = 1 / (sizes / windows.sizes) if rule == "opencv" else windows.sizes / sizes
    pairs = ratios, flips * (sizes - 1), 1 - 2 * flips, windows.sizes - 1
    scales, firsts, directions, lasts = (pair.T[..., None] for pair in pairs)
    if rule == "pillow":  # it adds up its steps, one by one
        sums = (scales * np.where(steps, 1, 0.5)).cumsum(2)
        places = np.take_along_axis(sums, abs(firsts + directions * steps), 2)
        ys, xs = beside(windows.memory, np.minimum(places, lasts), torch.int32)
    else:
        terms = np.stack([firsts + (rule == "exact") / 2, directions, scales, lasts])
        dtype = torch.float64 if rule == "opencv" else torch.float32
        (first, direction, scale, last), counted = all_beside(windows.memory, dtype, terms, steps)
        ys, xs = first.addcmul(counted, direction).mul_(scale).abs_().clamp_(max=last).long()
    return layer_of(windows.pick(ys[:, :height, None], xs[:, None, :width]), sizes)


def _filtered(windows: Windows, sizes: Array, is_cubic: Array, filter: Filter) -> Layer:
    size = largest(sizes)
    area = int(np.prod(np.maximum(windows.largest, size)))
    batch = windows.memory.new_empty(len(windows), windows.channels, *size)

    def some(rows: slice) -> Tensor:
        return _all_at_once(windows[rows], sizes[rows], size, is_cubic[rows], filter)

    if batch.is_cpu and area >= _LOOP_FROM:
        _one_by_one(windows, sizes, is_cubic, filter, batch.numpy())
    else:
        write_in_chunks(batch, area * (windows.channels + 2), some)
    return layer_of(batch, sizes)


def _one_by_one(
    windows: Windows, sizes: Array, is_cubic: Array, filter: Filter, out: Array
) -> None:
    """Resizes each image with torch's kernel for bytes.

    That is quick only with channels last, and with no flip.
    """
    each = windows.arrays(), np.where(windows.strides < 0, -1, 1).tolist(), sizes.tolist(), is_cubic
    for flipped, (down, across), (height, width), cubic, target in zip(*each, out, strict=True):
        array = flipped[:, ::down, ::across]
        is_interleaved = array.strides[2] == windows.channels * array.itemsize
        pixels = array.transpose(1, 2, 0) if is_interleaved else np.stack(list(array), 2)
        image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        if cubic and not filter.clips_between:
            image = image.float()
        mode = "bicubic" if cubic else "bilinear"
        image = interpolate(image, (height, width), mode=mode, antialias=filter.antialias)
        if image.dtype != windows.memory.dtype:
            image.clamp_(0, 255).add_(0.5)
        target[:, :height, :width] = image.numpy()[0, :, ::down, ::across]


def _all_at_once(
    windows: Windows, sizes: Array, size: Size, is_cubic: Array, filter: Filter
) -> Tensor:
    """Two passes, across and then down, in which each new line is a weighted sum of a few lines."""
    lines, weights = _taps(windows, sizes, max(size), is_cubic, filter)
    is_bytes, overshoots = windows.memory.dtype == torch.uint8, bool(is_cubic.any())
    if windows.memory.is_cpu and is_bytes:
        return _by_matrices(windows, size, lines, weights, filter).add_(0.5).clamp_(0, 255)
    columns = windows.transposed(np.ones(len(windows), bool)).read().permute(0, 2, 3, 1)
    half = is_bytes / 2  # it passes through the sums, so that the last cast rounds
    batch = torch.add(columns, half, out=weights.new_empty(columns.shape))
    bags = torch.arange(0, lines[0].numel(), lines.shape[3], device=lines.device)
    for axis in (1, 0):
        taps, factors = (t[axis, :, : size[axis]].flatten() for t in (lines, weights))
        table, starts = batch.flatten(2).flatten(0, 1), bags[: len(batch) * size[axis]]
        summed = embedding_bag(taps, table, starts, mode="sum", per_sample_weights=factors)
        batch = summed.view(len(batch), size[axis], *batch.shape[2:]).transpose(1, 2)
        if axis and overshoots and filter.clips_between:
            batch = torch.clamp(batch, half, 255 + half, out=batch.new_empty(batch.shape))
    return (batch.clamp_(0, 255) if is_bytes and overshoots else batch).permute(0, 3, 2, 1)


def _by_matrices(
    windows: Windows, size: Size, lines: Tensor, weights: Tensor, filter: Filter
) -> Tensor:
    """The same sums with all the zeros written out, which for small images is quicker on a CPU."""
    down, across = (
        weights.new_zeros(len(windows), size[axis], extent)
        .scatter_add_(2, lines[axis, :, : size[axis]] % extent, weights[axis, :, : size[axis]])
        .numpy()[:, None]
        for axis, extent in enumerate(windows.largest)
    )
    batch = windows.read().float().numpy() @ np.ascontiguousarray(across.swapaxes(2, 3))
    return torch.from_numpy(down @ (batch.clip(0, 255, batch) if filter.clips_between else batch))


def _taps(
    windows: Windows, sizes: Array, length: int, is_cubic: Array, filter: Filter
) -> tuple[Tensor, Tensor]:
    """Which of the batch's lines each new line sums, and their weights: (axis, B, length, taps)."""
    scales, cubic = (windows.sizes / sizes).T[..., None, None], is_cubic[:, None, None]
    spreads = np.maximum(scales, 1) if filter.antialias else np.ones_like(scales)
    reaches = spreads * (1 + cubic)
    taps = np.arange(np.ceil(2 * reaches.max()))
    firsts = np.outer(windows.largest, np.arange(len(windows)))[..., None, None]
    start, scale, counted, first, last = all_beside(
        windows.memory,
        torch.int64,
        np.round((scales / 2 + 0.5 - reaches) * 2**_BITS) + (firsts + taps) * 2**_BITS,
        scales * 2**_BITS,
        np.arange(length)[:, None],
        firsts,
        firsts + windows.sizes.T[..., None, None] - 1,
    )
    places = start.addcmul(counted, scale)
    wanted, fractions = places >> _BITS, places[..., :1] & (2**_BITS - 1)
    # In the table of kernels, x is half a tap's distance from the new line, and y picks the kernel.
    xs, ys = (taps + 1 - reaches) / spreads / 2, np.where(cubic, not filter.antialias, -1)
    origins, slopes = np.stack(np.broadcast_arrays(xs, ys)), np.stack([-0.5 / spreads, 0 * spreads])
    origin, slope = all_beside(places, torch.float32, origins, slopes / 2**_BITS)
    grid = origin.addcmul(fractions, slope).view(2, 1, 1, -1).permute(1, 2, 3, 0)
    weights = grid_sample(_KERNELS(grid.device), grid, "nearest", align_corners=True)
    weights, lines = weights.view_as(wanted), wanted.clamp(first, last)
    if filter.antialias:  # then lines beyond the edge do not count, and otherwise they repeat it
        weights.mul_(lines == wanted).div_(weights.sum(3, keepdim=True))
    return lines, weights


def _kernels() -> Array:
    """From -2 to 2: the triangle, and the cubics that are used with and without antialiasing."""
    far = abs(np.linspace(-2, 2, 8193))
    cubics = [
        np.where(far < 1, ((a + 2) * far - a - 3) * far**2 + 1, a * (far - 1) * (far - 2) ** 2)
        for a in (-0.5, -0.75)
    ]
    return np.array([[[np.maximum(1 - far, 0), *cubics]]])


_KERNELS = constant(_kernels())

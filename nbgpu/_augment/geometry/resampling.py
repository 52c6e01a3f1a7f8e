"""Scaling each image of a batch by its own factors, as Pillow, torchvision or OpenCV would."""

import functools
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import embedding_bag, interpolate

from nbgpu._augment import draws
from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.scratch import in_chunks, rounded
from nbgpu._augment.geometry.windows import (
    Interpolation,
    Size,
    Windows,
    all_beside,
    beside,
    largest,
)
from nbgpu._augment.images import Layer, layer_of, windows_on
from nbgpu._compact import OnDevice

Rule = Literal["pillow", "exact", "torch", "opencv"]  # for finding the nearest pixel
_STEPS = 2048  # entries for each pixel's width, in the table of kernels
_LOOP_FROM = 48 * 48  # pixels: from here, torch's kernel for one image is the quickest on a CPU


class Filter(NamedTuple):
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
        return _smoothly(windows, sizes, is_cubic, filter)
    sizes = np.where(turned[:, None], sizes[:, ::-1], sizes)
    resized = _smoothly(windows.transposed(turned), sizes, is_cubic, filter)
    return windows_on(resized).transposed(turned)


@functools.cache
def pillow_goes_down_first() -> bool:
    """Whether this version's first pass is down, when that removes over twice as many lines."""
    stripes = Image.fromarray((np.arange(96).reshape(16, 6) ** 2 % 7 // 4 * 255).astype(np.uint8))
    return stripes.resize((5, 9)) != stripes.resize((5, 16)).resize((5, 9))


def resample_nearest(windows: Windows, sizes: Array, flips: Array, rule: Rule) -> Layer:
    """Ties are common here, and take whole lines, so each library's own arithmetic decides them."""
    height, width = largest(sizes)
    steps = np.arange(max(height, width))
    scales = (1 / (sizes / windows.sizes) if rule == "opencv" else windows.sizes / sizes).T[
        ..., None
    ]
    firsts, directions, lasts = np.stack(
        [flips * (sizes - 1), 1 - 2 * flips, windows.sizes - 1]
    ).transpose(0, 2, 1)[..., None]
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


def _smoothly(windows: Windows, sizes: Array, is_cubic: Array, filter: Filter) -> Layer:
    size = largest(sizes)
    area = int(np.prod(np.maximum(windows.largest, size)))
    if windows.memory.is_cpu and area >= _LOOP_FROM:
        return _one_by_one(windows, sizes, is_cubic, filter)

    def some(rows: slice) -> Tensor:
        return _all_at_once(windows[rows], sizes[rows], size, is_cubic[rows], filter)

    return layer_of(in_chunks(windows, area * (windows.channels + 2), some), sizes)


def _one_by_one(windows: Windows, sizes: Array, is_cubic: Array, filter: Filter) -> Layer:
    """torch's kernel for bytes is quick only with channels last, and with no flip."""
    batch = windows.memory.new_empty(len(windows), windows.channels, *largest(sizes))
    each = windows.arrays(), np.where(windows.strides < 0, -1, 1).tolist(), sizes.tolist(), is_cubic
    for flipped, (down, across), (height, width), cubic, target in zip(
        *each, batch.numpy(), strict=True
    ):
        array = flipped[:, ::down, ::across]
        is_interleaved = array.strides[2] == windows.channels * array.itemsize
        pixels = array.transpose(1, 2, 0) if is_interleaved else np.stack(list(array), 2)
        image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        if cubic and not filter.clips_between:
            image = image.float()
        mode = "bicubic" if cubic else "bilinear"
        image = interpolate(image, (height, width), mode=mode, antialias=filter.antialias)
        if image.dtype != batch.dtype:
            image = rounded(image, batch.dtype, may_overshoot=True)
        target[:, :height, :width] = image.numpy()[0, :, ::down, ::across]
    return layer_of(batch, sizes)


def _all_at_once(
    windows: Windows, sizes: Array, size: Size, is_cubic: Array, filter: Filter
) -> Tensor:
    """Two passes, across and then down, in which each new line is a weighted sum of a few lines."""
    lines, weights = _taps(windows, sizes, max(size), is_cubic, filter)
    dtype, overshoots = windows.memory.dtype, bool(is_cubic.any())
    if windows.memory.is_cpu and dtype == torch.uint8:
        return rounded(_by_matrices(windows, size, lines, weights, filter), dtype, overshoots)
    columns = windows.transposed(np.ones(len(windows), bool)).read().permute(0, 2, 3, 1)
    half = (dtype == torch.uint8) / 2  # it passes through the sums, so that the last cast rounds
    batch = torch.add(columns, half, out=weights.new_empty(columns.shape))
    bags = torch.arange(0, lines[0].numel(), lines.shape[3], device=lines.device)
    for axis in (1, 0):
        taps, factors = (t[axis, :, : size[axis]].flatten() for t in (lines, weights))
        table, starts = batch.flatten(2).flatten(0, 1), bags[: len(batch) * size[axis]]
        summed = embedding_bag(taps, table, starts, mode="sum", per_sample_weights=factors)
        batch = summed.view(len(batch), size[axis], *batch.shape[2:]).transpose(1, 2)
        if axis and overshoots and filter.clips_between:
            batch.clamp_(half, 255 + half)
    return rounded(batch, dtype, overshoots, up_from=1).permute(0, 3, 2, 1)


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
    scales = (windows.sizes / sizes).T
    spreads = np.maximum(scales, 1) if filter.antialias else np.ones_like(scales)
    reaches = spreads * (1 + is_cubic)
    firsts = np.outer(windows.largest, np.arange(len(windows)))
    kernels = is_cubic * (1 if filter.antialias else 2) * (4 * _STEPS + 1)
    terms = np.broadcast_arrays(
        firsts + scales / 2 + 0.5 - reaches,
        scales,
        kernels + (2 + (1 - reaches) / spreads) * _STEPS + 0.5,
        _STEPS / spreads,
        kernels + 4 * _STEPS,
        firsts,
        firsts + windows.sizes.T - 1,
    )
    count = int(np.ceil(2 * reaches.max()))
    arrays = np.stack(terms)[..., None, None], np.arange(max(length, count))
    uploaded, steps = all_beside(windows.memory, torch.float64, *arrays)
    start, scale, entry, stride, last_entry, first, last = uploaded
    starts = start.addcmul(steps[:length, None], scale)
    wanted = starts.floor() + steps[:count]
    entries = entry.addcmul(wanted - starts, stride).clamp_(max=last_entry)
    weights, lines = _KERNELS(start.device).take(entries.long()), wanted.clamp(first, last)
    if filter.antialias:  # then lines beyond the edge do not count, and otherwise they repeat it
        weights.mul_(lines == wanted).div_(weights.sum(3, keepdim=True))
    return lines.long(), weights


def _kernels() -> Tensor:
    """From -2 to 2: the triangle, and the cubics that are used with and without antialiasing."""
    far = abs(np.linspace(-2, 2, 4 * _STEPS + 1))
    cubics = [
        np.where(far < 1, ((a + 2) * far - a - 3) * far**2 + 1, a * (far - 1) * (far - 2) ** 2)
        for a in (-0.5, -0.75)
    ]
    return torch.from_numpy(np.concatenate([np.maximum(1 - far, 0), *cubics])).float()


_KERNELS = OnDevice(_kernels())

"""Linear filters, with a kernel for each image, which is mirrored at its edges."""

import functools

import numpy as np
import torch
from torch.nn import functional

from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.crops import padded
from nbgpu._augment.geometry.windows import Border
from nbgpu._augment.tensors import as_floats, as_pixels, beside

Kernels = list[Array]  # (B, height, width), with odd sides: one, or one across and one down
_SMOOTH = np.array([[[1, 1, 1], [1, 5, 1], [1, 1, 1]]]) / 13


def convolve(pixels: torch.Tensor, kernels: Kernels) -> torch.Tensor:
    down, across = kernels[-1].shape[1] // 2, kernels[0].shape[2] // 2
    planes = as_floats(padded(pixels, down, across, Border("reflect"))).flatten(0, 1)[None]
    for kernel in kernels:
        planes = _correlated(planes, kernel.repeat(pixels.shape[1], 0))
    planes = planes if pixels.is_floating_point() else planes.round_()
    return as_pixels(planes.view(pixels.shape), pixels.dtype)


def _correlated(planes: torch.Tensor, kernels: Array) -> torch.Tensor:
    """(1, N, H, W), each plane with its own kernel."""
    # One contiguous float32 image, with a group for each plane, goes to torch's own depthwise
    # kernel. cuDNN's would round to TF32, and might search again for each count of images.
    with torch.autocast(planes.device.type, enabled=False):
        weights = beside(planes, kernels[:, None], torch.float32)
        return functional.conv2d(planes, weights, groups=len(weights))


def sum_lines(pixels: torch.Tensor, kernels: Kernels) -> torch.Tensor:
    """`convolve` for two passes on a CPU, where weighted sums of whole lines are much quicker."""
    across, down = (kernel.reshape(len(pixels), -1).astype(np.float32) for kernel in kernels)
    source = pixels.movedim(1, 3).contiguous()
    lines = _transposed(_summed(source.float().flatten(2), down, spacing=1))
    lines = _transposed(_summed(lines, across, spacing=pixels.shape[1]))
    lines = lines if pixels.is_floating_point() else lines.round_()
    return as_pixels(lines, pixels.dtype).view(source.shape).movedim(3, 1)


def _summed(lines: torch.Tensor, weights: Array, spacing: int) -> torch.Tensor:
    """Each of the (B, lines, length) becomes a weighted sum of its neighbours, `spacing` apart."""
    (count, extent, _), taps = lines.shape, weights.shape[1]
    firsts = extent * np.arange(count, dtype=np.int32)[:, None]
    bags = torch.from_numpy(firsts + _neighbours(extent, taps, spacing)).view(-1, taps)
    each = torch.from_numpy(weights.repeat(extent, 0))
    sums = functional.embedding_bag(bags, lines.flatten(0, 1), mode="sum", per_sample_weights=each)
    return sums.view(lines.shape)


@functools.lru_cache
def _neighbours(extent: int, taps: int, spacing: int) -> Array:
    mirrored = np.pad(np.arange(extent // spacing), taps // 2, "reflect")
    near = np.lib.stride_tricks.sliding_window_view(mirrored, taps)
    return np.asarray(near[:, None] * spacing + np.arange(spacing)[:, None], np.int32).ravel()


def _transposed(lines: torch.Tensor) -> torch.Tensor:
    """Swaps the last two axes by shuffling channels, torch's one vectorized transposition."""
    count, extent, length = lines.shape
    shuffled = functional.channel_shuffle(lines.view(count, 1, 1, -1).movedim(3, 1), extent)
    return shuffled.view(count, length, extent)


def smooth(levels: torch.Tensor) -> None:
    """What sharpening moves away from: a 3 x 3 mean in which the centre counts five times.

    It works in place, on floats that stand for bytes. The rim stays as it is.
    """
    if min(levels.shape[2:]) < 3:
        return
    inner = levels[..., 1:-1, 1:-1]
    if levels.is_cpu:
        rows = (levels[..., :-2, :] + levels[..., 1:-1, :]).add_(levels[..., 2:, :])
        means = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:]).add_(inner, alpha=4).div_(13)
    else:
        planes = levels.flatten(0, 1)[None]
        means = _correlated(planes, _SMOOTH.repeat(planes.shape[1], 0)).view_as(inner)
    torch.round(means, out=inner)

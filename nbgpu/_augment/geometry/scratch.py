"""The floats in which pixels are interpolated: how many at a time, and the way back to bytes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nbgpu._augment.geometry.windows import Windows

_SCRATCH = {"cpu": 3_500_000, "gpu": 135_000_000}  # floats: to stay in the cache, and 540 MB


def in_chunks(windows: Windows, floats_each: int, work: Callable[[slice], Tensor]) -> Tensor:
    """The results of `work` on a few images at a time, given the scratch that it needs for each."""
    count = max(1, _SCRATCH["cpu" if windows.memory.is_cpu else "gpu"] // floats_each)
    part = work(slice(count))
    if count >= len(windows):
        return part
    batch = part.new_empty(len(windows), *part.shape[1:])
    for first in range(0, len(windows), count):
        batch[first : first + count] = work(slice(first, first + count)) if first else part
    return batch


def rounded(
    values: Tensor, dtype: torch.dtype, may_overshoot: bool, up_from: float = 0.5
) -> Tensor:
    """Floats, which it writes over, as pixels of this dtype."""
    if dtype != torch.uint8:
        return values.to(dtype)
    values = values.clamp_(0, 255) if may_overshoot else values
    values = values.add_(1 - up_from) if up_from < 1 else values
    # NumPy's cast is seven times as quick.
    return torch.from_numpy(values.numpy().astype(np.uint8)) if values.is_cpu else values.to(dtype)

"""What all steps do with tensors: send parameters, change dtypes, and bound scratch memory."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nbgpu._augment.draws import Array
from nbgpu._compact import OnDevice
from nbgpu._machine.accelerator import card_memory, is_cuda
from nbgpu._machine.uploads import upload

_CACHED_FLOATS = 3_500_000
_SHARE_OF_CARD = 0.1  # a third of what is left for the model, whose activations reuse it


def beside(batch: Tensor, values: Array, dtype: torch.dtype | None = None) -> Tensor:
    """Parameters, on a batch's device."""
    return upload(torch.from_numpy(np.ascontiguousarray(values)).to(dtype=dtype), batch.device)


def all_beside(batch: Tensor, dtype: torch.dtype, *arrays: Array) -> list[Tensor]:
    """Several arrays in one upload."""
    flat = beside(batch, np.concatenate([array.ravel() for array in arrays]), dtype)
    parts = torch.split(flat, [array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def constant(values: ArrayLike, dtype: torch.dtype = torch.float32) -> OnDevice:
    return OnDevice(torch.as_tensor(np.asarray(values), dtype=dtype, device="cpu"))


def white_of(pixels: Tensor) -> int:
    return 1 if pixels.is_floating_point() else 255


def suits_numpy(tensor: Tensor) -> bool:
    """Whether NumPy can work on it.

    NumPy copies and casts whole rows of bytes, where torch takes them one by one.
    """
    return tensor.is_cpu and tensor.dtype != torch.bfloat16


def as_floats(pixels: Tensor) -> Tensor:
    """Contiguous float32, copied only if it must be."""
    return pixels.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def as_pixels(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The values in this dtype. Bytes are rounded down."""
    return values if values.dtype == dtype else write(torch.empty_like(values, dtype=dtype), values)


def write(pixels: Tensor, values: Tensor) -> Tensor:
    """Copies values into the pixels, and gives those. Bytes are rounded down."""
    if not suits_numpy(pixels):
        return pixels.copy_(values)
    pixels.numpy()[:] = values.numpy()
    return pixels


def write_in_chunks(pixels: Tensor, floats_each: int, work: Callable[[slice], Tensor]) -> None:
    """Writes what `work` gives for a few rows at a time, given the scratch that each row needs."""
    count = max(1, scratch_floats(pixels.device) // floats_each)
    for first in range(0, len(pixels), count):
        rows = slice(first, first + count)
        write(pixels[rows], work(rows))


def scratch_floats(device: torch.device) -> int:
    if is_cuda(device):
        return int(_SHARE_OF_CARD * card_memory(device) / 4)
    return _CACHED_FLOATS

"""Arrays as bytes, and back.

The order of their axes in memory is kept, since kernels round differently for channels-last data.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nbgpu._batches import as_tensor

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


def axis_order(strides: Sequence[int]) -> list[int]:
    """The axes, from outermost in memory."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def raw_bytes(array: Any) -> Bytes:
    """Its values, with the last axis innermost. A view of them where that is possible."""
    if not isinstance(array, torch.Tensor):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    plain = as_tensor(array).cpu().to_dense()
    flat = plain.resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def as_subclass(kind: type[torch.Tensor], attributes: dict[str, Any], values: Any) -> Any:
    """A plain tensor as the kind that it was, such as a box with its canvas."""
    values = values.as_subclass(kind)
    vars(values).update(attributes)
    return values

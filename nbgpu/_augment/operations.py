"""The batched versions of what `__getitem__` does to a pipeline's results, such as `mask.long()`.

A batch has the axes of its items, after its own.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from nbgpu._augment.declining import NotBatched
from nbgpu._augment.values import Value, copy_of
from nbgpu._batches import as_tensor, map_leaves, same
from nbgpu._items.split.stages import CASTS, IN_PLACE, VIEWS, Operation, is_array
from nbgpu._machine.uploads import upload

Batched = Callable[[torch.Tensor], torch.Tensor]
_RESHAPES = ("flatten", "reshape", "view")  # which are views only of contiguous memory
_ROUNDING = 1e-6


def batched(operation: Operation, example: Value) -> Batched:
    """The operation for batches of values like `example`, or else `NotBatched`."""
    result = operation({0: copy_of(example)})[0]
    with suppress(AttributeError, OverflowError, RuntimeError, TypeError, ValueError):
        expected = as_tensor(result)
        if operation.name in CASTS:
            equal: Batched = functools.partial(torch.Tensor.to, dtype=expected.dtype)
        elif not is_array(example):
            raise TypeError("PIL's methods of these names do other things.")
        elif operation.name in VIEWS:
            equal = functools.partial(_view, operation, isinstance(example, np.ndarray))
        elif operation.name == "repeat":
            equal = _repeat(example, result)
        else:
            equal = _arithmetic(operation, example, result)
        ours = equal(as_tensor(copy_of(example))[None])[0]
        is_plain = expected.is_cpu and not getattr(result, "requires_grad", False)
        if is_plain and same(ours, expected, tolerance=_ROUNDING):
            return equal
    raise NotBatched(f"{operation.name.strip('_')}(...) after them has no batched version")


def _view(operation: Operation, is_numpy: bool, batch: torch.Tensor) -> torch.Tensor:
    """Views a batch with the strides that the user's own operation gives on blank memory."""
    batch = batch.contiguous() if operation.name in _RESHAPES else batch
    blank = torch.empty_strided(
        batch.shape[1:], batch.stride()[1:], dtype=torch.uint8, device="cpu"
    )
    view = operation({0: blank.numpy() if is_numpy else blank})[0]
    view = torch.from_numpy(view) if is_numpy else view
    offset = view.data_ptr() - blank.data_ptr()
    if not 0 <= offset < blank.untyped_storage().nbytes():
        raise ValueError("It makes a copy.")
    shape, strides = (len(batch), *view.shape), (batch.stride(0), *view.stride())
    return batch.as_strided(shape, strides, int(batch.storage_offset()) + offset)


def _repeat(example: Value, result: Value) -> Batched:
    if not isinstance(example, torch.Tensor):
        raise TypeError("NumPy's repeats each value, not the whole.")
    times = [after // before for before, after in zip(example.shape, result.shape, strict=True)]
    return lambda batch: batch.repeat(1, *times)


def _arithmetic(operation: Operation, example: Value, result: Value) -> Batched:
    """Arithmetic for batches.

    NumPy promotes otherwise than torch, so its operands are given their common dtype first.
    """
    name, constants = operation.name.rpartition(".")[2], (operation.args, operation.kwargs)
    dtype = None
    if isinstance(example, np.ndarray):
        is_comparison = result.dtype == bool
        common = np.result_type(example, *operation.args) if is_comparison else result.dtype
        constants = map_leaves(lambda c: None if c is None else np.asarray(c, common), constants)
        dtype = as_tensor(np.empty(0, common)).dtype
    if name in IN_PLACE:  # another field may be a view of the batch
        name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    final = as_tensor(result).dtype

    @functools.cache
    def operands(device: torch.device) -> Any:
        return map_leaves(functools.partial(_operand, device), constants)

    def apply(batch: torch.Tensor) -> torch.Tensor:
        args, kwargs = operands(batch.device)
        values: torch.Tensor = getattr(batch.to(dtype=dtype), name)(*args, **kwargs)
        return values.to(final)

    return apply


def _operand(device: torch.device, constant: Any) -> Any:
    if not is_array(constant):
        return constant
    return upload(as_tensor(constant), device) if constant.ndim else constant.item()

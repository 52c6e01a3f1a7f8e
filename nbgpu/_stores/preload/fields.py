"""What a field of an item is like, and the column that it becomes."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from nbgpu._batches import as_tensor, same
from nbgpu._compact import find_codec
from nbgpu._machine.peaks import empty_data
from nbgpu._stores.budget import ensure_fits
from nbgpu._stores.preload.table import Column, Irregular, Texts

_BLOCK_BYTES = 4_000_000


class Field(Protocol):
    """Fills one column. It is made from a sample, and raises `Irregular` for values unlike it."""

    def nbytes(self, length: int) -> int: ...

    def allocate(self, length: int, device: torch.device) -> Any: ...

    def stack(self, values: Sequence[Any]) -> Any:
        """The part of writing that a worker can do."""

    def write(self, column: Any, start: int, stacked: Any) -> None:
        """Writes a run of values from row `start` on. Runs come in order."""


def field_of(sample: Sequence[Any]) -> Field:
    return TextField(sample) if isinstance(sample[0], str | bytes) else NumberField(sample)


class TextField:
    """Strings or bytes, which are kept as they are."""

    def __init__(self, sample: Sequence[Any]) -> None:
        self._kind = type(sample[0])

    def nbytes(self, length: int) -> int:
        return 0

    def allocate(self, length: int, device: torch.device) -> Texts:
        return Texts(length)

    def stack(self, values: Sequence[Any]) -> list[Any]:
        if any(type(value) is not self._kind for value in values):
            raise Irregular
        return list(values)

    def write(self, column: Texts, start: int, stacked: list[Any]) -> None:
        column.values[start : start + len(stacked)] = stacked


class NumberField:
    """Numbers, arrays or tensors that all have one type, dtype and shape."""

    def __init__(self, sample: Sequence[Any]) -> None:
        self._form = _form(sample[0])
        self._attributes = dict(getattr(sample[0], "__dict__", {}))
        stacked = self.stack(sample)
        self._codec, self._shape = find_codec(stacked), stacked.shape[1:]
        self._dtype = torch.uint8 if self._codec else stacked.dtype

    def nbytes(self, length: int) -> int:
        return length * self._shape.numel() * self._dtype.itemsize

    def allocate(self, length: int, device: torch.device) -> Column:
        return Column(empty_data((length, *self._shape), self._dtype, device), self._codec)

    def stack(self, values: Sequence[Any]) -> torch.Tensor:
        if any(_form(value) != self._form for value in values):
            raise Irregular
        if isinstance(values[0], torch.Tensor):
            # A subclass's attributes, such as the canvas of a box, are kept once for all rows.
            if self._attributes and not all(same(vars(v), self._attributes) for v in values):
                raise Irregular
            return torch.stack([*map(_plain, values)]).detach().cpu()
        try:
            return torch.from_numpy(np.array(values))
        except (TypeError, ValueError) as error:  # an array of objects
            raise Irregular from error

    def write(self, column: Column, start: int, stacked: torch.Tensor) -> None:
        codes = column.codec.encode(stacked.cpu()) if column.codec else stacked
        if codes is None:
            _widen(column, start, stacked.dtype)
        column.data[start : start + len(stacked)] = stacked if codes is None else codes


def _widen(column: Column, filled: int, dtype: torch.dtype) -> None:
    """Gives up on bytes, because later items turned out to have values in between."""
    codes = column.data
    way_out = "Later items take more bytes than the first. Return a smaller dtype, or fewer items."
    ensure_fits(codes.numel() * dtype.itemsize, codes.device, "this dataset", way_out)
    wide = empty_data(codes.shape, dtype, codes.device)
    step = max(1, _BLOCK_BYTES // codes[0].numel())
    for rows in torch.arange(filled, device=codes.device).split(step):
        wide[rows] = column.take(rows)
    column.data, column.codec = wide, None


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without its subclass, which answers slowly."""
    return tensor if type(tensor) is torch.Tensor else as_tensor(tensor)


def _form(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        plain = _plain(value)
        return type(value), plain.dtype, plain.shape, plain.layout, bool(vars(value))
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape
    if isinstance(value, int | float | np.number | np.bool_):
        return (type(value),)
    raise Irregular

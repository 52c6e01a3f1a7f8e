"""A field of arrays that differ in shape, laid end to end in one tensor."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._machine.peaks import empty_data
from nbgpu._stores.budget import ensure_fits
from nbgpu._stores.preload.table import Column, Irregular, Numbers, Rows

_STANDARD_ERRORS = 2.5  # of the sample's mean size, allowed for on top of it
_GROWTH = 1.15


class Pieces(NamedTuple):
    """Where some arrays lie in `values`, which must not be written to."""

    values: torch.Tensor
    starts: Numbers
    shapes: Numbers


class RaggedColumn(Column):
    """Arrays of any shapes, end to end.

    Starts and shapes stay on the host, so that a batch's size is known without waiting.
    """

    wants_host_rows = True

    def __init__(self, data: torch.Tensor, length: int, ndim: int) -> None:
        super().__init__(data)
        self.starts = np.zeros(length + 1, np.int64)
        self.shapes = np.zeros((length, ndim), np.int64)

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def written(self) -> int:
        return int(self.starts[-1]) * self.data.element_size()

    def take(self, rows: Rows) -> Any:
        return Pieces(self.data, self.starts[rows.numpy()], self.shapes[rows.numpy()])

    def one(self, row: int) -> Any:
        return self.data[self.starts[row] : self.starts[row + 1]].clone().view(*self.shapes[row])


class RaggedField:
    """Tensors of one dtype and number of axes. Their total size is known only at the end."""

    def __init__(self, sample: Sequence[torch.Tensor]) -> None:
        self._dtype, self._ndim = sample[0].dtype, sample[0].ndim
        self._sizes = np.array([value.numel() for value in sample])

    def nbytes(self, length: int) -> int:
        return self._capacity(length) * self._dtype.itemsize

    def allocate(self, length: int, device: torch.device) -> RaggedColumn:
        data = empty_data((self._capacity(length),), self._dtype, device)
        return RaggedColumn(data, length, self._ndim)

    def stack(self, values: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Numbers]:
        if any((value.dtype, value.ndim) != (self._dtype, self._ndim) for value in values):
            raise Irregular
        flat = [value.reshape(-1) for value in values]
        joined = flat[0] if len(flat) == 1 else torch.cat(flat)  # a large photo is a run by itself
        return joined.cpu(), np.array([value.shape for value in values])

    def write(
        self, column: RaggedColumn, start: int, stacked: tuple[torch.Tensor, Numbers]
    ) -> None:
        values, shapes = stacked
        stop, filled = start + len(shapes), int(column.starts[start])
        column.shapes[start:stop] = shapes
        column.starts[start + 1 : stop + 1] = filled + shapes.prod(1).cumsum()
        if (needed := filled + len(values)) > len(column.data):
            left = needed / stop * (len(column) - stop)
            _grow(column, filled, needed + math.ceil(left * _GROWTH))
        column.data[filled:needed] = values

    def _capacity(self, length: int) -> int:
        unseen = max(0.0, 1 - len(self._sizes) / max(1, length))
        error = self._sizes.std() * math.sqrt(unseen / len(self._sizes))
        return math.ceil(length * float(self._sizes.mean() + _STANDARD_ERRORS * error))


def _grow(column: RaggedColumn, filled: int, capacity: int) -> None:
    """Enlarges a column by way of the host, since the device may not have room for both."""
    dtype, device = column.data.dtype, column.data.device
    kept = column.data = column.data[:filled].cpu()
    way_out = "Its items are larger than estimated. Make them smaller, or preload a Subset."
    ensure_fits(capacity * dtype.itemsize, device, "this dataset", way_out)
    column.data = empty_data((capacity,), dtype, device)
    column.data[:filled] = kept

"""A table whose columns gather windows from a base."""

from typing import Any

import numpy as np
import torch

from nbgpu._machine.peaks import empty_data
from nbgpu._stores.preload.table import Column, Numbers, Rows, Table


class WindowColumn(Column):
    """Row `n` is `data[first + starts[n] + offsets]`. Evenly spaced starts are just a step."""

    def __init__(
        self, data: torch.Tensor, first: int, starts: Numbers | range, offsets: Numbers
    ) -> None:
        super().__init__(data)
        self.starts = starts if isinstance(starts, range) else _uploaded(starts, data.device)
        self._first, self._shape = first, offsets.shape
        self._span, self._strides = int(offsets.max()) + 1, _strides_of(offsets)
        # For columns in another order, or time reversed, which no view can show.
        self._offsets = None if self._strides else _uploaded(offsets.flatten(), data.device)

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: Rows) -> torch.Tensor:
        places = rows if isinstance(self.starts, range) else self.starts.index_select(0, rows)
        return self._arranged(self._windows().index_select(0, places))

    def one(self, row: int) -> Any:
        return self.take(torch.arange(row, row + 1, device=self.data.device))[0]

    def whole(self) -> torch.Tensor:
        """Every row: a view where that is possible, and else a copy."""
        windows = self._windows()
        return self._arranged(windows if isinstance(self.starts, range) else windows[self.starts])

    def _windows(self) -> torch.Tensor:
        """A view with a window at each start, or at each place where one could start."""
        count, step = len(self.data) - self._first - self._span + 1, 1
        if isinstance(self.starts, range):
            count, step = len(self.starts), self.starts.step
        shape, strides = self._strides or ((self._span,), (1,))
        return self.data.as_strided((count, *shape), (step, *strides), self._first)

    def _arranged(self, windows: torch.Tensor) -> torch.Tensor:
        if self._offsets is None:
            return windows
        return windows.index_select(1, self._offsets).view(-1, *self._shape)


class WindowTable(Table):
    """A table of windows, whose columns may share their base."""

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(column.whole() for column in self.columns if isinstance(column, WindowColumn))

    @property
    def nbytes(self) -> int:
        columns = (column for column in self.columns if isinstance(column, WindowColumn))
        held = {each for c in columns for each in (c.data, c.starts) if not isinstance(each, range)}
        return sum(tensor.nbytes for tensor in held)


def _uploaded(numbers: Numbers, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(numbers)
    return empty_data(tensor.shape, tensor.dtype, device).copy_(tensor)


def _strides_of(offsets: Numbers) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shape and the strides of the view that has these offsets, if one has."""
    strides = [int(np.diff(offsets, axis=axis).max(initial=0)) for axis in range(offsets.ndim)]
    viewed = sum(map(np.multiply, np.indices(offsets.shape, sparse=True), strides))
    return (offsets.shape, tuple(strides)) if np.array_equal(viewed, offsets) else None

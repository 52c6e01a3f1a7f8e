"""Laying out the series that windows are cut from, end to end and each of them once."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from nbgpu._batches import as_tensor
from nbgpu._machine.peaks import empty_data
from nbgpu._stores.preload.table import Numbers
from nbgpu._stores.preload.windows.cuts import Cut
from nbgpu._stores.preload.windows.table import WindowColumn
from nbgpu._stores.preload.windows.tracing import Trace

_BLOCK_VALUES = 500_000


@dataclass
class _Base:
    """The rows and columns of a series that cuts use, kept from `place` on in a flat tensor."""

    cut: Cut
    dtype: torch.dtype
    first: int
    stop: int
    columns: Numbers
    place: int = 0

    def moved(self, places: Numbers) -> Numbers:
        """Places in the series, as they are once the other columns are left out."""
        rows, columns = np.divmod(places, self.cut.series.width)
        return np.asarray(rows * len(self.columns) + np.searchsorted(self.columns, columns))


class Placed(NamedTuple):
    """Where a field's values are, in the tensor of its dtype."""

    dtype: torch.dtype
    first: int
    starts: Numbers | range
    offsets: Numbers
    is_read: Numbers  # for each row, whether it is written from its item, having no cut


class Bases:
    """Makes room for the fields that have these `examples`, by their numbers in an item."""

    def __init__(self, traces: list[Trace], examples: dict[int, torch.Tensor], length: int) -> None:
        self._bases: dict[tuple[object, ...], _Base] = {}
        self._sizes = Counter[torch.dtype]()
        for field, example in examples.items():
            for cut in filter(None, (trace.cuts[field] for trace in traces)):
                self._include(cut, example.dtype)
        for base in self._bases.values():
            base.place = self._reserve(base.dtype, (base.stop - base.first) * len(base.columns))
        self.fields = {n: self._placed(traces, n, each, length) for n, each in examples.items()}

    @property
    def nbytes(self) -> int:
        values = sum(size * dtype.itemsize for dtype, size in self._sizes.items())
        return values + sum(getattr(each.starts, "nbytes", 0) for each in self.fields.values())

    def columns(self, device: torch.device) -> dict[int, WindowColumn]:
        """Copies the series to the device. The rows that are read are still to be written."""
        data = {dtype: empty_data((size,), dtype, device) for dtype, size in self._sizes.items()}
        for base in self._bases.values():
            place, step = base.place, max(1, _BLOCK_VALUES // base.cut.series.width)
            for row in range(base.first, base.stop, step):
                block = base.cut.series.block(slice(row, min(row + step, base.stop)), base.columns)
                values = as_tensor(base.cut.converted(block, base.columns)).flatten()
                data[base.dtype][place : place + len(values)] = values
                place += len(values)
        return {
            field: WindowColumn(data[at.dtype], at.first, at.starts, at.offsets)
            for field, at in self.fields.items()
        }

    def _include(self, cut: Cut, dtype: torch.dtype) -> None:
        width, columns = cut.series.width, cut.columns
        first = int(cut.starts.min() + cut.offsets.min()) // width
        stop = int(cut.starts.max() + cut.offsets.max()) // width + 1
        base = self._bases.setdefault(_key(cut, dtype), _Base(cut, dtype, first, stop, columns))
        base.first, base.stop = min(base.first, first), max(base.stop, stop)
        base.columns = np.union1d(base.columns, columns)

    def _placed(
        self, traces: list[Trace], field: int, example: torch.Tensor, length: int
    ) -> Placed:
        """Where a field's windows lie.

        The largest trace sets the offsets. Rows that have others get a window of their own.
        """
        starts, is_read, offsets = np.empty(length, np.int64), np.ones(length, bool), None
        for trace in sorted(traces, key=lambda trace: -len(trace.rows)):
            if (cut := trace.cuts[field]) and cut.offsets.shape == example.shape:
                base = self._bases[_key(cut, example.dtype)]
                own = base.moved(cut.offsets)
                offsets = own - own.min() if offsets is None else offsets
                if (own - own.min() == offsets).all():
                    origin = base.place - base.first * len(base.columns) + own.min()
                    starts[trace.rows] = cut.starts * len(base.columns) // cut.series.width + origin
                    is_read[trace.rows] = False
        offsets = np.arange(example.numel()).reshape(example.shape) if offsets is None else offsets
        span, count = int(offsets.max()) + 1, int(is_read.sum())
        starts[is_read] = self._reserve(example.dtype, span * count) + span * np.arange(count)
        first = int(starts.min())
        return Placed(example.dtype, first, _compact(starts - first), offsets, is_read)

    def _reserve(self, dtype: torch.dtype, size: int) -> int:
        """Where so many more values will start."""
        self._sizes[dtype] += size
        return self._sizes[dtype] - size


def _compact(starts: Numbers) -> Numbers | range:
    if (step := int(starts[-1] - starts[-2])) > 0 and (np.diff(starts) == step).all():
        return range(0, len(starts) * step, step)
    return starts.astype(np.int32 if starts.max() < 2**31 else np.int64)


def _key(cut: Cut, dtype: torch.dtype) -> tuple[object, ...]:
    return dtype, cut.series, *map(str, cut.conversions)

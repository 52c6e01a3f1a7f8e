"""Where a value lies in a series, for many items at once."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from nbgpu._batches import as_tensor, is_dense
from nbgpu._items.snapshots import is_table
from nbgpu._stores.preload.table import Numbers

Values = Any  # an array, a tensor, or a pandas table
_PLAIN = (int, float, bool, str, np.number, np.bool_)


class Unproved(Exception):
    """A step is not known to do the same to every item."""


class Series:
    """An array, a table or a list, as rows of `width` values, which are numbered row by row."""

    def __init__(self, values: Any, axis: int = 0) -> None:
        if isinstance(values, range):
            values = np.arange(values.start, values.stop, values.step)
        elif isinstance(values, list | tuple) or (is_array(values) and values.dtype == object):
            values = _of_plain_columns(values)
        elif not (is_table(values) or is_array(values)):
            raise Unproved
        self.values = values.swapaxes(0, axis) if axis else values
        self.shape: tuple[int, ...] = tuple(self.values.shape)
        self.width = math.prod(self.shape[1:])

    def block(self, rows: slice | Numbers, columns: Numbers) -> Values:
        """These columns of these rows."""
        if is_table(self.values):
            part = self.values.iloc[(rows, columns)[: self.values.ndim]]
            return part.to_numpy().reshape(-1, len(columns))
        part = self.values[rows].reshape(-1, self.width)
        return part if len(columns) == self.width else part[:, columns]

    def at(self, places: Numbers) -> Values:
        if not is_table(self.values):
            return self.values[np.unravel_index(places, self.shape)]
        rows, columns = np.divmod(places, self.width)
        used = np.flatnonzero(np.bincount(columns))
        return self.block(rows, used)[np.arange(len(rows)), np.searchsorted(used, columns)]

    def is_numeric(self, columns: Numbers) -> bool:
        """For a table, whether these columns can hold nothing but numbers."""
        kinds = np.atleast_1d(np.array(self.values.dtypes, object))[columns]
        return all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds)


class Arithmetic(NamedTuple):
    """An operator, and its second operand: one for all columns, or one for each."""

    name: str
    operands: tuple[float, ...]


Conversion = np.dtype[Any] | torch.dtype | Arithmetic


@dataclass(frozen=True, eq=False)
class Cut:
    """For item `n`, the values of `series` at `starts[n] + offsets`, after `conversions`."""

    series: Series
    starts: Numbers
    offsets: Numbers
    conversions: tuple[Conversion, ...] = ()

    @classmethod
    def of_each(cls, values: Values) -> Self:
        """A number of its own for each item."""
        return cls(Series(values), np.arange(len(values)), np.array(0))

    @classmethod
    def of_all(cls, value: Any, count: int) -> Self:
        """The same value for every item."""
        values = as_tensor(value)
        offsets = np.arange(values.numel()).reshape(values.shape)
        return cls(Series(values.reshape(1, -1)), np.broadcast_to(0, count), offsets)

    @property
    def columns(self) -> Numbers:
        width = self.series.width
        return np.unique(self.offsets % width) if self.keeps_columns else np.arange(width)

    @property
    def keeps_columns(self) -> bool:
        """Whether every item has the same columns."""
        return self.series.width == 1 or not (self.starts % self.series.width).any()

    @property
    def overlaps(self) -> bool:
        rows = (np.ptp(self.starts) + np.ptp(self.offsets)) // self.series.width + 1
        return bool(rows * len(self.columns) < len(self.starts) * self.offsets.size)

    def then(self, conversion: Conversion | None) -> Self:
        """With one more conversion, unless that is to the dtype that it has."""
        last = (self.conversions or [getattr(self.series.values, "dtype", None)])[-1]
        names = {str(each).removeprefix("torch.") for each in (last, conversion)}
        if conversion is None or (len(names) == 1 and not isinstance(conversion, Arithmetic)):
            return self
        return replace(self, conversions=(*self.conversions, conversion))

    def converted(self, values: Values, columns: Numbers) -> Values:
        """Values from these columns of the series. Each library rounds in its own way."""
        values = np.array(values.tolist()) if values.dtype == object else values
        for step in self.conversions:
            if isinstance(step, Arithmetic):
                values = as_tensor(values)
                operands = np.array(step.operands)[columns if len(step.operands) > 1 else [0]]
                values = getattr(operator, step.name)(values, values.new_tensor(operands))
            elif isinstance(step, torch.dtype):
                values = as_tensor(values).to(step)
            else:
                with np.errstate(invalid="raise"):  # as `int` does, for a NaN
                    values = _as_array(values).astype(step)
        return values

    def read(self, items: slice = slice(None)) -> Values:
        """The values of these items, stacked."""
        places = np.add.outer(self.starts[items], self.offsets)
        values = self.converted(self.series.at(places.ravel()), places.ravel() % self.series.width)
        return values.reshape(places.shape)

    def numbers(self) -> Numbers:
        return _as_array(self.read())


def is_array(value: object) -> bool:
    """Whether it is a plain tensor or array. A subclass may have operations of its own."""
    is_tensor = type(value) is torch.Tensor and is_dense(value) and not value.requires_grad
    return is_tensor or type(value) in (np.ndarray, np.memmap)


def dtype_of(value: Any) -> Conversion | None:
    """Its dtype. None unless it holds numbers of one type."""
    if isinstance(value, torch.Tensor):
        return value.dtype if is_array(value) else None
    if not (is_table(value) or is_array(value) or isinstance(value, _PLAIN)):
        return None
    kinds = {*np.atleast_1d(value.dtypes)} if is_table(value) else {np.asarray(value).dtype}
    kind = kinds.pop() if len(kinds) == 1 else None
    return kind if isinstance(kind, np.dtype) and kind.kind in "biuf" else None


def _as_array(values: Values) -> Numbers:
    return np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)


def _of_plain_columns(entries: Any) -> Values:
    """The entries as an array, if each column has one type.

    A trace cannot see a test such as `label is None`.
    """
    first = entries[0]
    if not isinstance(first[0] if isinstance(first, list | tuple | np.ndarray) else first, _PLAIN):
        raise Unproved
    if isinstance(entries, list | tuple) and isinstance(first, np.ndarray):
        raise Unproved
    values = np.array(entries, object)
    kinds = [{*map(type, column)} for column in values.reshape(len(values), -1).T]
    found = {kind for each in kinds for kind in each}
    if max(map(len, kinds)) > 1 or not all(issubclass(kind, _PLAIN) for kind in found):
        raise Unproved
    return values.astype(found.pop()) if len(found) == 1 and str not in found else values

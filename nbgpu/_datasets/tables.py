"""Reads numeric tables, Kaggle's digit CSVs among them, block by block into one array."""

import math
import re
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from nbgpu._datasets.cells import (
    find_decimal_mark,
    is_missing,
    is_missing_label,
    is_number,
    to_number,
)
from nbgpu._datasets.columns import Columns, assign_columns, match_columns
from nbgpu._datasets.contents import Array, Contents, Request, Split
from nbgpu._datasets.labels import encode_labels
from nbgpu._datasets.table import Table
from nbgpu._datasets.text_table import TextTable
from nbgpu._errors import NbgpuError
from nbgpu._machine.devices import device_memory
from nbgpu._one_off import Progress

_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|sum|average|mean", re.IGNORECASE)


def read_tables(tables: dict[str, Table], request: Request) -> Contents:
    """Read `{split: table}`. The first table's columns set the pattern for the rest."""
    first, *others = tables.values()
    train = assign_columns(first, request, others[-1] if others else None)
    every = [train, *(match_columns(table, train, request) for table in others)]
    dtype = np.dtype(np.uint8 if train.side and not train.has_fractions() else np.float32)
    row_bytes = len(train.features) * dtype.itemsize
    counts = [_count_rows(columns.table, row_bytes, request) for columns in every]
    request.ensure_room(sum(counts) * row_bytes)
    shape = (1, train.side, train.side) if train.side else (len(train.features),)
    with Progress(total=sum(counts), desc="Reading", unit=" rows", leave=False, delay=0.5) as bar:
        splits = {
            name: _Parser(columns, request.decimal, dtype).read((count, *shape), bar)
            for name, columns, count in zip(tables, every, counts, strict=True)
        }
    return encode_labels(Contents(splits, None, train.notes, train.roles), request)


def _count_rows(table: Table, row_bytes: int, request: Request) -> int:
    """Count a table's rows, but refuse it as soon as it is clear that they will not fit."""
    if isinstance(table, TextTable):
        # The file's size gives an estimate. Its margin is wide, since first lines may be short.
        line_bytes = max(len(",".join(cells)) + 1 for _, cells in table.sample)
        estimate = Path(table.path).stat().st_size // line_bytes * row_bytes
        if estimate > 2 * device_memory(request.device).total:
            request.ensure_room(estimate)
    for count in table.counts():
        request.ensure_room(count * row_bytes)
    return count


class _Parser:
    """Turns one table's blocks into numbers, and names the place of a cell that is unusable."""

    def __init__(self, columns: Columns, decimal: str | None, dtype: DTypeLike) -> None:
        self._table, self._features, self._label = columns.table, columns.features, columns.label
        self._dtype = dtype
        label = [] if self._label is None else [self._label]
        self._mark = decimal or find_decimal_mark(self._table, self._features + label)
        self._checked = {0, *label} - set(self._features)  # the label, and a row's name
        cells = self._table.sample_cells(*label)
        numbers = [cell for cell in cells if not math.isnan(to_number(cell, self._mark))]
        self._numeric_labels = numbers == cells or len(numbers) >= max(2, len(cells) - 1)
        # True and False keep their names.
        self._as_text = label if not self._numeric_labels or any(map(str.isalpha, numbers)) else []

    def read(self, shape: tuple[int, ...], bar: Progress) -> Split:
        """Parse every row into an array of this shape."""
        x, labels, done = np.empty(shape, self._dtype), [], 0
        for frame in self._table.blocks(self._as_text, self._mark or "."):
            values = self._numbers(frame[self._features].to_numpy())
            usable = self._in_range(values).all(1)
            for at in self._checked:
                usable &= self._sound(at, frame[at].to_numpy())
            if not usable.all():
                self._refuse(done + int(usable.argmin()))
            x[done : done + len(frame)] = values.reshape(-1, *shape[1:])
            if self._label is not None:
                cells = frame[self._label].to_numpy(copy=True)  # a view would keep the block
                labels.append(_as_text(cells) if self._as_text else self._numbers(cells))
            done += len(frame)
            bar.update(len(frame))
        origin = Path(self._table.path).name
        return Split(x[:done], np.concatenate(labels) if labels else None, origin)

    def _numbers(self, cells: Array) -> Array:
        """Cells as numbers, with NaN for any that is not one."""
        if cells.dtype != object:
            return cells.astype(float, copy=False)
        codes, distinct = pd.factorize(cells.ravel())
        numbers = [to_number(c, self._mark) if isinstance(c, str) else c for c in distinct]
        return np.array([*numbers, math.nan], float)[codes].reshape(cells.shape)

    def _in_range(self, values: Array) -> Array:
        if self._dtype == np.uint8:
            return np.asarray((values >= 0) & (values <= 255) & (values == values.round()))
        return np.asarray(np.abs(values) <= np.finfo(np.float32).max)

    def _sound(self, column: int, cells: Array) -> Array:
        """Which of these labels, or rows' names, have no fault."""
        if cells.dtype != object:
            return np.asarray(np.isfinite(cells) | (column != self._label))
        codes, distinct = pd.factorize(_as_text(cells))
        return np.array([not self._text_fault(column, cell) for cell in distinct])[codes]

    def _refuse(self, row: int) -> NoReturn:
        """Raise for a row's first unusable cell."""
        place, cells = next(self._table.rows(row))
        faults = {at: self._text_fault(at, cells[at]) for at in self._checked}
        faults |= {at: self._feature_fault(cells[at]) for at in self._features}
        at = next(filter(faults.get, faults), 0)
        fault = faults[at] or "this row cannot be read. Mend or remove it"
        raise NbgpuError(f"{self._table.path}, {place}, column {self._table.names[at]!r}: {fault}.")

    def _feature_fault(self, cell: str) -> str | None:
        """What is wrong with a feature's cell, if anything."""
        if is_missing(cell):
            ways = "Fill it in, remove the row, or choose other columns with features="
            return f"the value is missing ({cell!r}). {ways}"
        if not is_number(cell):
            return f"{cell!r} is not a number. Correct it, or remove the row"
        if math.isnan(number := to_number(cell, self._mark)):
            return f"{cell!r} is unclear. Correct it, or pass decimal='.' or decimal=','"
        kind = "a pixel from 0 to 255" if self._dtype == np.uint8 else "within float32's range"
        return None if self._in_range(np.array(number)) else f"{cell!r} is not {kind}. Correct it"

    def _text_fault(self, column: int, cell: str) -> str | None:
        """What is wrong with a label or a row's name, if anything."""
        is_label = column == self._label
        if column == 0 and _TOTAL.fullmatch(cell) and (self._numeric_labels or not is_label):
            return f"{cell!r} looks like a row of totals. Remove it"
        if is_label and is_missing_label(cell):
            return f"the label is missing ({cell!r}). Fill it in, or remove the row"
        if is_label and self._numeric_labels and not math.isfinite(to_number(cell, self._mark)):
            return f"{cell!r} is not a number like the other labels. Correct it, or remove the row"
        return None


def _as_text(cells: Array) -> Array:
    """Cells as text, with one string for each distinct value and an empty one for a missing one."""
    codes, distinct = pd.factorize(cells)
    return np.array([*(str(cell).strip() for cell in distinct), ""], object)[codes]

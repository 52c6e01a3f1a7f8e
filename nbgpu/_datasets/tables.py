"""Reads numeric tables, Kaggle's digit CSVs among them, block by block into one array."""

import io
import math
import re
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from nbgpu._datasets import columns
from nbgpu._datasets.contents import Array, Contents, Request, Split, encode_labels
from nbgpu._datasets.files import damaged
from nbgpu._datasets.text_table import SPACES, Record, TextTable, sniff
from nbgpu._errors import NbgpuError
from nbgpu._machine.devices import device_memory
from nbgpu._one_off import Progress

_BLOCK_ROWS = 10_000
_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|sum|average|mean", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a thousand or so, or one?
# A number for each decimal mark. pandas' own `thousands=` would read 1,5 as 15.
_GROUPED = r"[1-9]\d?\d?([%s'\u2019\s]\d{3})+"
_NUMBER = {
    mark: re.compile(rf"[-+]?(?=.?\d)(\d*|{_GROUPED % other})([{mark}]\d*)?(e[-+]?\d+)?")
    for mark, other in (".,", ",.")
}


def read_tables(paths: dict[str, Path], request: Request) -> Contents:
    """Read `{split: file}`. The first file's columns set the pattern for the rest."""
    first, *others = (_open(path) for path in paths.values())
    train = columns.assign_columns(first, request.label, others[-1] if others else None)
    columns.check_columns(train, request.label)
    every = [train, *(columns.match_columns(table, train) for table in others)]
    dtype = np.dtype(np.uint8 if train.side and not train.has_fractions() else np.float32)
    row_bytes = len(train.features) * dtype.itemsize
    counts = [_count_rows(roles.table, row_bytes, request) for roles in every]
    request.ensure_room(sum(counts) * row_bytes)
    shape = (1, train.side, train.side) if train.side else (len(train.features),)
    with Progress(total=sum(counts), desc="Reading", unit=" rows", leave=False, delay=0.5) as bar:
        splits = {
            name: _Parser(roles, request.decimal, dtype).read((count, *shape), bar)
            for name, roles, count in zip(paths, every, counts, strict=True)
        }
    return encode_labels(splits, train.notes)


def _open(path: Path) -> TextTable:
    table = sniff(path, columns.is_data)
    if table is None:
        raise NbgpuError(
            f"{path} has no rows of numbers. load reads numeric tables, and lists of images that "
            "lie in or under the list's folder. For other data, pass a Dataset to nbgpu.preload."
        )
    return table


def _count_rows(table: TextTable, row_bytes: int, request: Request) -> int:
    """Count a table's rows, but refuse it as soon as it is clear that they will not fit."""
    records, count = table.records(), 0
    while lengths := [len(text) for _, text in islice(records, _BLOCK_ROWS)]:
        # The file's size gives an estimate. Its margin is wide, since first lines may be short.
        estimate = table.path.stat().st_size * len(lengths) // sum(lengths) * row_bytes
        if count == 0 and estimate > 2 * device_memory(request.device).total:
            request.ensure_room(estimate)
        count += len(lengths)
        request.ensure_room(count * row_bytes)
    return count


class _Parser:
    """Parses one table with pandas, and names the line and column of a cell that is unusable."""

    def __init__(self, roles: columns.Columns, decimal: str | None, dtype: DTypeLike) -> None:
        self._table, self._features, self._label = roles.table, roles.features, roles.label
        self._dtype = dtype
        label = [] if self._label is None else [self._label]
        self._mark = decimal or _find_decimal_mark(self._table, self._features + label)
        self._checked = {0, *label} - set(self._features)  # the label, and a row's name
        cells = self._table.sample_cells(*label)
        numbers = [cell for cell in cells if not math.isnan(self._number(cell))]
        self._numeric_labels = numbers == cells or len(numbers) >= max(2, len(cells) - 1)
        # True and False keep their names.
        self._named_labels = not self._numeric_labels or any(map(str.isalpha, numbers))
        self._converters = dict.fromkeys(label, _label_text) if self._named_labels else {}

    def read(self, shape: tuple[int, ...], bar: Progress) -> Split:
        """Parse every row into an array of this shape."""
        x, labels, done = np.empty(shape, self._dtype), [], 0
        # pandas pays for each column of each block, so a wider table gets blocks of more cells.
        records, step = self._table.records(), _BLOCK_ROWS // math.isqrt(len(self._table.names))
        while block := list(islice(records, step)):
            frame = self._frame(block)
            values = self._numbers(frame[self._features].to_numpy())
            if not self._in_range(values).all() or self._has_text_fault(frame):
                self._refuse(block)
            x[done : done + len(block)] = values.reshape(-1, *shape[1:])
            if self._label is not None:
                cells = frame[self._label].to_numpy(copy=True)  # a view would keep the block
                labels.append(cells if self._named_labels else self._numbers(cells))
            done += len(block)
            bar.update(len(block))
        return Split(x[:done], np.concatenate(labels) if labels else None)

    def _frame(self, block: list[Record]) -> pd.DataFrame:
        """A block's cells: numbers in the columns that pandas can convert, and text in the rest."""
        separator, width = self._table.separator, len(self._table.names)
        with suppress(ValueError):
            frame = pd.read_csv(
                io.BytesIO("".join(text for _, text in block).encode()),
                sep=r"\s+" if separator == SPACES else separator,
                header=None,
                converters=self._converters,
                decimal=self._mark or ".",
                skipinitialspace=True,
                na_filter=False,
                low_memory=False,
            )
            # pandas pads short rows, so every row must be seen to end in the last column.
            filled = frame.iloc[:, width - 1 :].to_numpy(object) != ""
            if filled[:, :1].sum() == len(block) and not filled[:, 1:].any():
                return frame.copy()  # which joins the columns, so that selecting is quick
        return pd.DataFrame([self._table.cells(*record) for record in block], dtype=object)

    def _numbers(self, cells: Array) -> Array:
        """Cells as numbers, with NaN for any that is not one."""
        if cells.dtype != object:
            return cells.astype(float, copy=False)
        codes, distinct = pd.factorize(cells.ravel(), use_na_sentinel=False)
        numbers = [
            self._number(cell.strip()) if isinstance(cell, str) else cell for cell in distinct
        ]
        return np.array(numbers, float)[codes].reshape(cells.shape)

    def _number(self, cell: str) -> float:
        """What pandas leaves as text: grouped thousands, typographic minus signs, True, False."""
        cell, mark = cell.replace("\N{MINUS SIGN}", "-").lower(), self._mark or "."
        unclear = self._mark is None and "," in cell and _AMBIGUOUS.fullmatch(cell)
        if unclear or not _NUMBER[mark].fullmatch(cell):
            return {"true": 1, "false": 0}.get(cell, math.nan)
        return float(re.sub(rf"[^-e\d{mark}]", "", cell).replace(mark, "."))

    def _in_range(self, values: Array) -> Array:
        if self._dtype == np.uint8:
            return np.asarray((values >= 0) & (values <= 255) & (values == values.round()))
        return np.asarray(np.abs(values) <= np.finfo(np.float32).max)

    def _has_text_fault(self, frame: pd.DataFrame) -> bool:
        for at in self._checked:
            cells = frame[at].to_numpy()
            suspects = cells if cells.dtype == object else cells[~np.isfinite(cells)]
            if any(self._text_fault(at, str(cell).strip()) for cell in set(suspects)):
                return True
        return False

    def _refuse(self, block: list[Record]) -> NoReturn:
        """Raise for a block's first unusable cell."""
        for line, text in block:
            cells = self._table.cells(line, text)
            faults = {at: self._text_fault(at, cells[at]) for at in self._checked}
            usable = self._in_range(self._numbers(np.array(cells, object)[self._features]))
            if not usable.all():
                at = self._features[usable.argmin()]
                faults[at] = self._feature_fault(cells[at])
            for at, fault in faults.items():
                if fault:
                    where = f"{self._table.path}, line {line:,}, column {self._table.names[at]!r}"
                    raise NbgpuError(f"{where}: {fault}.")
        raise damaged(self._table.path, f"the quotes from line {block[0][0]:,} on are unclear")

    def _feature_fault(self, cell: str) -> str:
        """Why a feature's cell is unusable."""
        if columns.is_missing(cell):
            return f"the value is missing ({cell!r}). Fill it in, or remove the row"
        if not columns.is_number(cell):
            return f"{cell!r} is not a number. Correct it, or remove the row"
        if math.isnan(self._number(cell)):
            return f"{cell!r} is unclear. Correct it, or pass decimal='.' or decimal=','"
        kind = "a pixel from 0 to 255" if self._dtype == np.uint8 else "within float32's range"
        return f"{cell!r} is not {kind}. Correct it"

    def _text_fault(self, column: int, cell: str) -> str | None:
        """What is wrong with a label or a row's name, if anything."""
        is_label = column == self._label
        if column == 0 and _TOTAL.fullmatch(cell) and (self._numeric_labels or not is_label):
            return f"{cell!r} looks like a row of totals. Remove it"
        if is_label and columns.is_missing_label(cell):
            return f"the label is missing ({cell!r}). Fill it in, or remove the row"
        if is_label and self._numeric_labels and not math.isfinite(self._number(cell)):
            return f"{cell!r} is not a number like the other labels. Correct it, or remove the row"
        return None


def _label_text(cell: str) -> str:
    return sys.intern(cell.strip())  # one string for each class, not each row


def _find_decimal_mark(table: TextTable, numeric: list[int]) -> str | None:
    """The decimal mark that the first rows prove, or None if they show none."""
    proofs: dict[str, str] = {}
    ambiguous = []
    for line, cells in table.sample:
        for cell in (cells[column] for column in numeric):
            if cell.isdigit() or not columns.is_number(cell):
                continue
            marks = re.findall("[.,]", cell)
            if marks and _AMBIGUOUS.fullmatch(cell):
                if "," in cell or table.separator == ";":
                    ambiguous.append(f"line {line}: {cell!r}")
            elif marks:
                mark = marks[-1]
                if marks.count(mark) > 1:  # 1.234.567 proves the comma
                    mark = "," if mark == "." else "."
                proofs.setdefault(mark, f"{cell!r} on line {line}")
    if len(proofs) == 2:
        both = ", ".join(proofs.values())
        raise NbgpuError(f"{table.path} mixes decimal marks: {both}. Write them all one way.")
    if ambiguous and not proofs:
        raise NbgpuError(
            f"{table.path}, {ambiguous[0]} could have decimals or thousands. "
            "Say which is the decimal mark with decimal='.' or decimal=','."
        )
    return next(iter(proofs), None)

"""Numeric tables, Kaggle's digit CSVs among them, read block by block into one array."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from nbgpu._datasets.columns import (
    Columns,
    assign_columns,
    check_columns,
    decimal_mark,
    is_byte,
    is_data,
    is_missing,
    is_missing_label,
    is_number,
    match_columns,
    value,
)
from nbgpu._datasets.contents import Array, Contents, Request, Split, encode_labels
from nbgpu._datasets.text_table import SPACES, TextTable, filled, sniff
from nbgpu._errors import NbgpuError
from nbgpu._feed.progress import Progress
from nbgpu._machine.devices import device_memory

_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|sum|average|mean", re.IGNORECASE)


def read_tables(paths: dict[str, Path], request: Request) -> Contents:
    """`{split: file}`. The first file's columns set the pattern for the rest."""
    first, *others = (_open(path) for path in paths.values())
    held_out = assign_columns(others[-1], request) if others and request.label is None else None
    train = assign_columns(first, request, held_out)
    check_columns(train, request)
    every = [train, *(match_columns(table, train) for table in others)]
    dtype = np.dtype(np.uint8 if train.side and not _has_fractions(train) else np.float32)
    counts = _count_rows(every, len(train.features) * dtype.itemsize, request)
    with Progress(total=sum(counts), desc="Reading", unit=" rows", leave=False, delay=0.5) as bar:
        splits = {}
        for name, columns, count in zip(paths, every, counts, strict=True):
            x = np.empty((count, len(columns.features)), dtype)
            parser, done = _Parser(columns, request.decimal, dtype), 0
            for block in parser.blocks():
                x[done : done + len(block)] = block
                done += len(block)
                bar.update(len(block))
            x = x[:done].reshape(done, 1, train.side, -1) if train.side else x[:done]
            splits[name] = Split(x, parser.labels())
    return encode_labels(splits, train.notes)


def _open(path: Path) -> TextTable:
    table = sniff(path, is_data)
    if table is None:
        raise NbgpuError(
            f"{path} has no rows of numbers. load reads numeric tables, and lists of images that "
            "lie in or under the list's folder. For other data, pass a Dataset to nbgpu.preload."
        )
    return table


def _has_fractions(columns: Columns) -> bool:
    """Pixels that were scaled before saving are served as they are."""
    cells = {row[index] for _, row in columns.table.sample for index in columns.features}
    return any(re.search("[.,]", cell) and not is_byte(cell) for cell in cells)


def _count_rows(every: list[Columns], row_bytes: int, request: Request) -> list[int]:
    """A first, quick pass, which stops as soon as the rows so far would not fit."""
    counts: list[int] = []
    for columns in every:
        counts.append(0)
        for step, (_, lines) in enumerate(columns.table.blocks()):
            counts[-1] += len(filled(lines))
            if step == 0:
                _refuse_the_hopeless(columns.table, lines, row_bytes, request)
            if step % 64 == 63:
                request.ensure_room(sum(counts) * row_bytes)
    request.ensure_room(sum(counts) * row_bytes)
    return counts


def _refuse_the_hopeless(
    table: TextTable, lines: list[str], row_bytes: int, request: Request
) -> None:
    """Judge by the file's size, with a wide margin because its first lines may be short ones."""
    estimate = table.path.stat().st_size * len(filled(lines)) // sum(map(len, lines)) * row_bytes
    if estimate > 2 * device_memory(request.device).total:
        request.ensure_room(estimate)


class _Parser:
    """NumPy parses a plain block. Any other goes cell by cell, which can also say what is wrong."""

    def __init__(self, columns: Columns, decimal: str | None, dtype: np.dtype[np.generic]) -> None:
        self._columns, self._table = columns, columns.table
        self._features = np.array(columns.features)
        self._others = sorted(set(range(len(self._table.names))) - set(columns.features))
        numeric = columns.features if columns.label is None else [*columns.features, columns.label]
        self._mark = decimal or decimal_mark(self._table, numeric)
        self._pixels = dtype == np.uint8
        self._labels: list[Array] = []

    def blocks(self) -> Iterator[Array]:
        for first, lines in self._table.blocks():
            if rows := filled(lines):
                block, others = self._quickly(rows) or self._carefully(first, lines)
                if (label := self._columns.label) is not None:
                    self._labels.append(self._typed(others[label]))
                yield block

    def labels(self) -> Array | None:
        if not self._labels:
            return None
        if any(part.dtype == object for part in self._labels):
            return np.concatenate([_as_text(part) for part in self._labels])
        return np.concatenate(self._labels)

    def _quickly(self, lines: list[str]) -> tuple[Array, dict[int, list[str]]] | None:
        separator, commas = self._table.separator, self._mark == ","
        if commas:
            if separator == "," or any("." in line for line in lines):
                return None
            lines = [line.replace(",", ".") for line in lines]
        others: dict[int, list[str]] = {index: [] for index in self._others}
        try:
            values = np.loadtxt(
                lines,
                delimiter=None if separator == SPACES else separator,
                quotechar='"',
                comments=None,
                converters={
                    i: lambda cell, to=to: to.append(cell) or 0 for i, to in others.items()
                },
                encoding=None,
                ndmin=2,
            )
        except ValueError:
            return None
        if values.shape[1] != len(self._table.names):
            return None
        for index, cells in others.items():
            others[index] = [(c.replace(".", ",") if commas else c).strip() for c in cells]
            if any(self._fault(index, cell) or '"' in cell for cell in set(others[index])):
                return None
        block = values[:, self._features]
        return (block, others) if self._in_range(block).all() else None

    def _carefully(self, first: int, lines: list[str]) -> tuple[Array, dict[int, list[str]]]:
        rows, features = [], self._columns.features
        others: dict[int, list[str]] = {index: [] for index in self._others}
        for number, cells in self._table.rows_of(first, lines):
            for index in others:
                if fault := self._fault(index, cells[index]):
                    raise self._refusal(number, index, fault)
                others[index].append(cells[index])
            row = np.array([self._number(number, index, cells[index]) for index in features])
            if not (usable := self._in_range(row)).all():
                index = features[usable.argmin()]
                kind = "a pixel from 0 to 255" if self._pixels else "within float32's range"
                raise self._refusal(number, index, f"{cells[index]!r} is not {kind}. Correct it")
            rows.append(row)
        return np.reshape(rows, (-1, len(features))), others

    def _number(self, line: int, index: int, cell: str) -> float:
        if cell.isascii() and cell.isdigit():
            return float(cell)
        with suppress(ValueError):
            return value(cell, self._mark)
        if is_missing(cell):
            fault = f"the value is missing ({cell!r}). Fill it in, or remove the row"
        elif is_number(cell):
            fault = f"{cell!r} is unclear. Correct it, or pass decimal='.' or decimal=','"
        else:
            fault = f"{cell!r} is not a number. Correct it, or remove the row"
        raise self._refusal(line, index, fault)

    def _fault(self, index: int, cell: str) -> str | None:
        """What is wrong with a label or a row's name."""
        if _TOTAL.fullmatch(cell) and index == 0 and self._labels_are_numbers(index):
            return f"{cell!r} looks like a row of totals. Remove it"
        if index != self._columns.label:
            return None
        if is_missing_label(cell):
            return f"the label is missing ({cell!r}). Fill it in, or remove the row"
        if not is_number(cell) and self._labels_are_numbers(index):
            return f"{cell!r} is not a number like the other labels. Correct it, or remove the row"
        return None

    def _labels_are_numbers(self, index: int) -> bool:
        sample = self._table.sample
        numbers = sum(is_number(cells[index]) for _, cells in sample)
        return index != self._columns.label or numbers >= max(2, len(sample) - 1)

    def _typed(self, cells: list[str]) -> Array:
        distinct = {cell: cell for cell in cells}
        with suppress(ValueError):
            numbers = {cell: value(cell, self._mark) for cell in distinct}
            if not any(cell.isalpha() for cell in distinct):  # True and False keep their names
                return np.array([numbers[cell] for cell in cells])
        return np.array([distinct[cell] for cell in cells], object)

    def _in_range(self, values: Array) -> Array:
        usable: Array = np.abs(values) <= np.finfo(np.float32).max
        if self._pixels:
            usable = (values >= 0) & (values <= 255) & (values == values.round())
        return usable

    def _refusal(self, line: int, index: int, fault: str) -> NbgpuError:
        name = self._table.names[index]
        return NbgpuError(f"{self._table.path}, line {line:,}, column {name!r}: {fault}.")


def _as_text(labels: Array) -> Array:
    return labels if labels.dtype == object else np.array([f"{n:.15g}" for n in labels], object)

"""The batches on which a `collate_fn` is tried."""

import itertools
from collections.abc import Iterator

import numpy as np

from nbgpu._stores.preload.sequences.recipes import Selection
from nbgpu._stores.preload.sequences.storage import FlatColumn, Sequences, Values

_LENGTHS = 16  # of those that occur, so many are tried
_MOST_VALUES, _MOST_ITEMS, _CHUNK = 2**18, 2048, 2**22


def trials(storage: Sequences, size: int) -> Iterator[Selection]:
    """Batches of several sizes, of the extreme rows, of many lengths, and of every value."""
    draw, count = np.random.default_rng(0), len(storage)
    for rows in (size, 1, size // 2):
        yield Selection(storage, draw.integers(count, size=rows))
    offsets = {id(c.offsets): c.offsets for c in storage.columns if c.form.dtype is not None}
    lengths = [each for each in map(np.diff, offsets.values()) if each.min() < each.max()]
    # Two fields may have the same length in all but a few rows.
    keys = [*lengths, *(a - b for a, b in itertools.combinations(lengths, 2))]
    for key in keys:
        yield Selection(storage, np.array([key.argmin(), key.argmax(), key.argmin()])[-size:])
    for each in lengths:
        rows_by_length = np.unique(each, return_index=True)[1]
        yield from (Selection(storage, row[None]) for row in _thinned(rows_by_length, _LENGTHS))
    made_up = _with_every_value(storage, int(np.argmax(sum(lengths))), draw)
    for start in range(0, len(made_up), size):
        yield Selection(made_up, np.arange(start, start + size) % len(made_up))


def _with_every_value(storage: Sequences, row: int, draw: np.random.Generator) -> Sequences:
    """Items as long as this one that hold each value of each field: a rare token may be special."""
    numeric = {c: _distinct(c) for c in storage.columns if c.form.dtype is not None}
    needed = (-(-len(values) // max(1, len(c.numbers(row)))) for c, values in numeric.items())
    count, columns = min(max(needed), _MOST_ITEMS), []
    for column in storage.columns:
        values, length = column.numbers(row), len(column.numbers(row))
        if column in numeric:
            values = draw.permutation(_thinned(numeric[column], max(1, count * length)))
        offsets = np.arange(count + 1) * length
        columns.append(FlatColumn(column.form, np.resize(values, 1 + offsets[-1]), offsets))
    return storage.with_columns(columns)


def _distinct(column: FlatColumn) -> Values:
    found = column.values[:1]
    for start in () if column.is_constant else range(0, len(column.values), _CHUNK):
        values = np.concatenate([found, column.values[start : start + _CHUNK]])
        values.sort(kind="stable" if values.itemsize <= 2 else None)  # that is, by radix
        found = _thinned(values[np.append(True, values[1:] != values[:-1])], _MOST_VALUES)
    return found if found.dtype.kind != "f" else _thinned(found, _LENGTHS)


def _thinned(values: Values, most: int) -> Values:
    """At most so many, evenly spread, with the first and the last."""
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(np.int64)]

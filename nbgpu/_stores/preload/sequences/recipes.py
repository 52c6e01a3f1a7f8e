"""The fields that a padded batch can have, each gathered from ragged storage with no waiting."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._batches import same
from nbgpu._machine.peaks import empty_data
from nbgpu._stores.preload.sequences.storage import FlatColumn, Sequences, Values
from nbgpu._stores.preload.table import Numbers


class Alignment(NamedTuple):
    """How sequences lie in a padded field. It is as wide as the longest, or `least`."""

    column: int  # whose lengths they have
    multiple: int  # that the width is rounded up to
    least: int
    pads_left: bool
    is_batch_first: bool


class Selection:
    """The rows of one batch, also as `placed` on a device, and what its fields share."""

    def __init__(
        self, storage: Sequences, rows: Numbers, placed: torch.Tensor | None = None
    ) -> None:
        self.storage, self.rows = storage, rows
        self.placed = torch.from_numpy(rows) if placed is None else placed
        self._spans: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._grids: dict[Alignment, tuple[torch.Tensor, torch.Tensor]] = {}

    def longest(self, column: int) -> int:
        return int(self.storage.columns[column].lengths(self.rows).max())

    def span(self, column: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Where each row starts, and its length."""
        if column not in self._spans:
            offsets = self._resident(self.storage.columns[column].offsets)
            starts = offsets.index_select(0, self.placed)
            self._spans[column] = starts, offsets[1:].index_select(0, self.placed).sub_(starts)
        return self._spans[column]

    def grid(self, alignment: Alignment) -> tuple[torch.Tensor, torch.Tensor]:
        """For each place in a padded field, where its value is stored and whether it is padding."""
        if alignment not in self._grids:
            longest = self.longest(alignment.column)
            width = max(alignment.least, -(-longest // alignment.multiple) * alignment.multiple)
            starts, lengths = self.span(alignment.column)
            places = torch.arange(width, device=starts.device)
            if alignment.is_batch_first:
                starts, lengths = starts[:, None], lengths[:, None]
            else:
                places = places[:, None]
            if alignment.pads_left:
                places = places + (lengths - width)
            is_padding = places < 0 if alignment.pads_left else places >= lengths
            self._grids[alignment] = (starts + places).masked_fill_(is_padding, 0), is_padding
        return self._grids[alignment]

    def take(self, column: int, places: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        stored = self.storage.columns[column]
        if stored.is_constant:
            return torch.full_like(places, stored.values[0].item(), dtype=dtype)
        values = self._resident(stored.values).take(places)
        return (values.view(torch.uint16) if stored.values.dtype == np.uint16 else values).to(dtype)

    def _resident(self, array: Values) -> torch.Tensor:
        key, uploads = (id(array), device := self.placed.device), self.storage.uploads
        if key not in uploads:  # torch can convert uint16, but not gather it
            own = torch.from_numpy(array.view(np.int16) if array.dtype == np.uint16 else array)
            is_there = own.device == device
            uploads[key] = own if is_there else empty_data(own.shape, own.dtype, device).copy_(own)
        return uploads[key]


Recipe = Callable[[Selection], Any]


def recipe_for(selections: Sequence[Selection], values: Sequence[Any]) -> Recipe:
    """The recipe that gives a field's value in each of these batches."""
    examples = [*zip(selections, values, strict=True)]
    for recipe in _candidates(examples):
        with suppress(RuntimeError):  # a value does not fit the dtype
            if all(same(recipe(selection), value) for selection, value in examples):
                return recipe
    raise LookupError("no recipe")


def _candidates(examples: list[tuple[Selection, Any]]) -> Iterator[Recipe]:
    """The ways in which a field may have been made, given its values in some batches."""
    selection, field = examples[0]
    columns = list(enumerate(selection.storage.columns))
    by_lengths = {id(c.offsets): n for n, c in columns if _is_sequence(c)}
    if type(field) in (list, tuple):
        yield from (partial(_listed_lengths, type(field), n) for n in by_lengths.values())
        yield from (partial(_listed, type(field), n) for n, c in columns if not _is_sequence(c))
    if type(field) is not torch.Tensor or field.requires_grad or field.ndim not in (1, 2):
        return
    numeric = [(n, c) for n, c in columns if c.form.dtype is not None]
    if field.shape in ((len(selection.rows),), (len(selection.rows), 1)):
        shape = (-1, *field.shape[1:])
        yield from (partial(_stacked, n, field.dtype, shape) for n, c in numeric if not c.form.ndim)
        yield from (partial(_lengths, n, field.dtype, shape) for n in by_lengths.values())
    for key, column in by_lengths.items() if field.ndim == 2 else ():
        for alignment, inner, pad in _alignments(examples, column):
            own = (n for n, c in numeric if c.form.ndim and id(c.offsets) == key)
            yield partial(_mask, alignment, inner, pad, field.dtype)
            yield from (partial(_padded, n, alignment, pad, field.dtype) for n in own)


def _alignments(
    examples: list[tuple[Selection, Any]], column: int
) -> Iterator[tuple[Alignment, Any, Any]]:
    """Each that gives the examples' shapes, with a value from inside it and its padding."""
    longest = np.array([each.longest(column) for each, _ in examples])
    for is_batch_first, pads_left in itertools.product((True, False), (False, True)):
        widths = np.array([field.shape[is_batch_first] for _, field in examples])
        multiple, least = max(1, int(np.gcd.reduce(widths))), int(widths.min())
        if not np.array_equal(widths, np.maximum(least, -(-longest // multiple) * multiple)):
            continue
        alignment, found = Alignment(column, multiple, least, pads_left, is_batch_first), [0, 0]
        for selection, field in examples:
            if (is_padding := selection.grid(alignment)[1]).shape != field.shape:
                break
            for side, values in enumerate((field[~is_padding], field[is_padding])):
                found[side] = values[0].item() if len(values) else found[side]
        else:
            yield alignment, found[0], found[1]


def _is_sequence(column: FlatColumn) -> bool:
    return column.form.dtype is not None and column.form.ndim > 0


def _padded(
    column: int, alignment: Alignment, pad: Any, dtype: torch.dtype, selection: Selection
) -> Any:
    places, is_padding = selection.grid(alignment)
    return selection.take(column, places, dtype).masked_fill_(is_padding, pad)


def _mask(
    alignment: Alignment, inner: Any, pad: Any, dtype: torch.dtype, selection: Selection
) -> Any:
    is_padding = selection.grid(alignment)[1]
    return torch.full_like(is_padding, inner, dtype=dtype).masked_fill_(is_padding, pad)


def _stacked(column: int, dtype: torch.dtype, shape: tuple[int, ...], selection: Selection) -> Any:
    return selection.take(column, selection.placed, dtype).view(shape)


def _lengths(column: int, dtype: torch.dtype, shape: tuple[int, ...], selection: Selection) -> Any:
    return selection.span(column)[1].to(dtype, copy=True).view(shape)


def _listed(kind: type, column: int, selection: Selection) -> Any:
    storage = selection.storage
    return kind(storage.value(storage.columns[column], row) for row in selection.rows.tolist())


def _listed_lengths(kind: type, column: int, selection: Selection) -> Any:
    return kind(selection.storage.columns[column].lengths(selection.rows).tolist())

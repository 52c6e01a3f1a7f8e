"""Filling a table, a run of items at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nbgpu._batches import Structure, flatten, unflatten
from nbgpu._items.packing import decoded
from nbgpu._items.source import Collate, Item
from nbgpu._stores.preload.fields import Field, field_of
from nbgpu._stores.preload.table import Column, Irregular, Layout, Table, Texts

_LEAVES = {torch.Tensor, np.ndarray, int, float, str}


class TableWriter:
    """Sizes a table from a sample, and allocates it on the first write."""

    def __init__(
        self, sample: list[Item], layouts: tuple[Layout, Layout], length: int, device: torch.device
    ) -> None:
        self._structure = flatten(sample[0])[1]
        self._layouts, self._length, self.device = layouts, length, device
        self._fields = [self._field(*each) for each in enumerate(self._by_field(sample))]
        self._sample = sample
        self._columns: list[Column | Texts] = []
        self.nbytes = sum(field.nbytes(length) for field in self._fields)

    @property
    def written(self) -> int:
        """The bytes so far. Unlike `nbytes`, it allows for widened columns and spare room."""
        return sum(column.written for column in self._columns if isinstance(column, Column))

    def prepare(self, item: Item) -> Item:
        return decoded(item)

    def pack(self, items: list[Item]) -> list[Any]:
        """The part of writing that a worker can do: one stack of values per field."""
        pairs = zip(self._fields, self._by_field(items), strict=True)
        return [field.stack(values) for field, values in pairs]

    def write(self, start: int, stacks: list[Any]) -> None:
        self._columns = self._columns or self._allocate(self._length)
        self._write(self._columns, start, stacks)

    def share(self, tensors: Sequence[torch.Tensor]) -> None:
        """Takes tensors that are on the device already as the columns."""
        self._columns = [Column(tensor) for tensor in tensors]

    def trial(self) -> Table:
        """A table of two of the sample, which has made a batch. Raises unless all would fit in."""
        self.pack(self._sample)
        columns = self._allocate(len(first := self._sample[:2]))
        self._write(columns, 0, self.pack(first))
        table = self._table(columns)
        table.batch(torch.zeros(1, dtype=torch.int64, device="cpu"))
        return table

    def finish(self) -> Table:
        return self._table(self._columns)

    def discard(self) -> None:
        for column in self._columns:  # a traceback may still hold the columns themselves
            vars(column).clear()
        self._columns = []

    def _field(self, place: int, sample: Sequence[Any]) -> Field:
        return field_of(sample)

    def _table(self, columns: list[Column | Texts]) -> Table:
        return Table(columns, *self._layouts, self.device)

    def _by_field(self, items: list[Item]) -> list[Sequence[Any]]:
        return by_field(items, self._structure)

    def _allocate(self, length: int) -> list[Column | Texts]:
        return [field.allocate(length, self.device) for field in self._fields]

    def _write(self, columns: list[Column | Texts], start: int, stacks: list[Any]) -> None:
        for field, column, stacked in zip(self._fields, columns, stacks, strict=True):
            field.write(column, start, stacked)


def by_field(items: Sequence[Any], structure: Structure) -> list[Sequence[Any]]:
    """Each leaf's values. Plain containers are opened all at once, which is much quicker."""
    if structure and structure.kind in (tuple, list, dict):
        kind, keys, children = structure
        if {*map(type, items)} != {kind} or {*map(len, items)} != {len(children)}:
            raise Irregular
        if keys and {*map(tuple, items)} != {keys}:
            raise Irregular
        parts = zip(*(map(dict.values, items) if keys else items), strict=True)
        return [leaf for pair in zip(parts, children, strict=True) for leaf in by_field(*pair)]
    if structure is None and {*map(type, items)} <= _LEAVES:
        return [items]
    rows = [*map(flatten, items)]
    if any(found != structure for _, found in rows):
        raise Irregular
    return [*zip(*(leaves for leaves, _ in rows), strict=True)]


def layouts(items: list[Item], stack: Collate) -> tuple[Layout, Layout]:
    """How these items, and a batch of them, are arranged."""
    item = Layout(items[0])
    try:
        return item, Layout(stack(items[:2]), item)
    except TypeError:  # torch cannot collate dataclasses, but there is only one way to
        leaves, structure = flatten(items[0])
        return item, Layout(unflatten(structure, (stack([leaf]) for leaf in leaves)), item)

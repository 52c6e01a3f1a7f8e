"""Items that are all alike, as one tensor per field, from which batches are gathered."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from nbgpu._batches import Structure, as_tensor, flatten, same, unflatten
from nbgpu._compact import Codec, as_subclass
from nbgpu._items.source import Item

Rows = torch.Tensor  # int64 row numbers
Numbers = np.ndarray[Any, np.dtype[np.int64]]


class Irregular(Exception):
    """The items are not alike enough for a table."""


class Column:
    """One numeric field of every item."""

    wants_host_rows = False

    def __init__(self, data: torch.Tensor, codec: Codec | None = None) -> None:
        self.data, self.codec = data, codec

    def __len__(self) -> int:
        return len(self.data)

    @property
    def written(self) -> int:
        """The bytes that its rows take."""
        return self.data.nbytes

    def take(self, rows: Rows) -> Any:
        values = self.data.index_select(0, rows)
        return self.codec.decode(values) if self.codec else values

    def one(self, row: int) -> Any:
        values = self.data[row : row + 1]
        return (self.codec.decode(values) if self.codec else values.clone())[0]

    def holds(self, row: int, value: Any) -> bool:
        return same(self.one(row), as_tensor(value))


class Texts:
    """A field of strings, which stays on the host."""

    wants_host_rows = True

    def __init__(self, length: int) -> None:
        self.values = np.empty(length, object)

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Rows) -> Any:
        return self.values[rows.numpy()].tolist()

    def one(self, row: int) -> Any:
        return self.values[row]

    def holds(self, row: int, value: Any) -> bool:
        return same(self.values[row], value)


class Layout:
    """Arranges plain tensors as in an example: its containers, and the types of its leaves."""

    _structure: Structure

    def __init__(self, example: Any, item: "Layout | None" = None) -> None:
        # A batch is opened no deeper than its items, so that a list of strings is one leaf.
        leaves, self._structure = flatten(example, like=item._structure if item else True)
        casts = [_cast_like(leaf) for leaf in leaves]
        self._casts = [(place, cast) for place, cast in enumerate(casts) if cast]

    def arrange(self, leaves: list[Any]) -> Any:
        for place, cast in self._casts:
            leaves[place] = cast(leaves[place])
        return unflatten(self._structure, iter(leaves))


class Table:
    """Storage that also makes whole batches, with no work per item."""

    on_host: "Table | None" = None  # a copy that serves single items, for workers that need one

    def __init__(
        self, columns: Sequence[Column | Texts], item: Layout, batch: Layout, device: torch.device
    ) -> None:
        self.columns, self.device = list(columns), device
        self._item, self.batch_layout = item, batch

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """One for each numeric field, unless some have no row for each item."""
        stored = tuple(column.data for column in self.columns if isinstance(column, Column))
        is_ragged = any(isinstance(c, Column) and c.wants_host_rows for c in self.columns)
        return () if is_ragged else stored

    @property
    def nbytes(self) -> int:
        return sum(column.data.nbytes for column in self.columns if isinstance(column, Column))

    def __len__(self) -> int:
        return len(self.columns[0])

    def item(self, row: int) -> Item:
        return self._item.arrange([column.one(row) for column in self.columns])

    def holds(self, row: int, fixed: Item) -> bool:
        leaves, structure = flatten(fixed)
        try:
            pairs = zip(self.columns, leaves, strict=True)
            return structure == self._item._structure and all(c.holds(row, v) for c, v in pairs)
        except (Irregular, TypeError, ValueError):  # it is not even the same kind of thing
            return False

    def follow_steps(self) -> bool:
        """Takes up changes to the steps that it runs, if any. False if it cannot run them now."""
        return True

    def place(self, rows: Rows) -> Rows:
        """Moves rows from the host to where the methods below want them, for many batches at once.

        Some columns need them on the host, and fetching them back would wait for the device.
        """
        return rows if any(c.wants_host_rows for c in self.columns) else self._moved(rows)

    def batch(self, rows: Rows) -> Any:
        return self.batch_layout.arrange(self.take(rows))

    def take(self, rows: Rows) -> list[Any]:
        moved = self._moved(rows)
        return [column.take(rows if column.wants_host_rows else moved) for column in self.columns]

    def rows(self, rows: Rows) -> Any:
        """Several rows, arranged as one item is: what indexing a `TensorDataset` gives."""
        return self._item.arrange(self.take(rows))

    def fits(self, fields: list[Any]) -> bool:
        """Whether the fields of a batch are like the columns."""
        return len(fields) == len(self.columns) and all(
            (field.dtype, field.shape[1:]) == (column.data.dtype, column.data.shape[1:])
            for column, field in zip(self.columns, fields, strict=True)
            if isinstance(column, Column)
        )

    def put(self, rows: Numbers, fields: list[Any], places: Numbers) -> None:
        """Writes the samples at `places` in the fields of a batch into `rows`."""
        targets, sources = (self._moved(torch.from_numpy(each)) for each in (rows, places))
        for column, field in zip(self.columns, fields, strict=True):
            if isinstance(column, Column):
                column.data.index_copy_(0, targets, field.index_select(0, sources))
            else:
                column.values[rows] = [field[place] for place in places]

    def batch_with(self, rows: Rows, fields: list[Any], order: Rows) -> Any:
        """A batch of these rows and then the samples in `fields`, put in `order`."""
        return self.batch_layout.arrange(joined(self.take(rows), fields, order, self.device))

    def _moved(self, rows: Rows) -> Rows:
        return rows.to(self.device, non_blocking=True)


def joined(first: list[Any], second: list[Any], order: Rows, device: torch.device) -> list[Any]:
    """The fields of two batches as those of one, with its samples put in `order`."""
    moved = order.to(device, non_blocking=True)
    return [
        torch.cat([own, other]).index_select(0, moved)
        if isinstance(own, torch.Tensor)
        else np.array([*own, *other], object)[order.numpy()].tolist()
        for own, other in zip(first, second, strict=True)
    ]


def _cast_like(leaf: Any) -> Callable[[Any], Any] | None:
    """What turns a column's output into the type of `leaf`; None if it has that type."""
    if type(leaf) is torch.Tensor or isinstance(leaf, str | bytes):
        return None
    if isinstance(leaf, torch.Tensor):
        return partial(as_subclass, type(leaf), dict(vars(leaf)))
    if isinstance(leaf, np.ndarray):
        return _to_array
    if isinstance(leaf, np.generic):
        return _to_numpy_scalar
    if isinstance(leaf, int | float):
        return partial(_to_number, type(leaf))
    return type(leaf)  # a batch's sequence of strings


def _to_number(kind: type, values: torch.Tensor) -> Any:
    return values if values.ndim else kind(values.item())


def _to_array(values: Any) -> Any:
    return values.cpu().numpy() if isinstance(values, torch.Tensor) else np.array(values)


def _to_numpy_scalar(values: torch.Tensor) -> Any:
    return values.cpu().numpy()[()]

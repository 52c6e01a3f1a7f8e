"""A few loaded batches, served in a new order each time. What is served is safe to edit."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch

from nbgpu._batches import Structure, copied, flatten, unflatten
from nbgpu._engine.order import permutation
from nbgpu._machine.uploads import upload

_LARGE_ROW = 50_000  # bytes


class Chunk(Protocol):
    """Loaded batches that can be served again and again."""

    def shuffled(self) -> Iterator[Any]: ...


def shuffler(batches: list[Any], *, mixes: bool, generator: torch.Generator) -> Chunk:
    if mixes:
        try:
            return _Rows(batches, generator)
        except (RuntimeError, TypeError, ValueError):  # each is padded to its own length, say
            pass
    return _Batches(batches, generator)


class _Batches:
    """Batches that have to stay as they are."""

    def __init__(self, batches: list[Any], generator: torch.Generator) -> None:
        self._batches, self._generator = batches, generator

    def shuffled(self) -> Iterator[Any]:
        for number in permutation(len(self._batches), self._generator).tolist():
            yield copied(self._batches[number])


class _Rows:
    """Batches whose every field has one entry per sample, joined field by field."""

    def __init__(self, batches: list[Any], generator: torch.Generator) -> None:
        leaves, structure = flatten(batches[0])
        self._structure = _around_columns(structure, iter(leaves))
        self._generator, self._sizes = generator, list[int]()
        opened = [flatten(batch, self._structure) for batch in batches]
        for columns, structure in opened:
            (size,) = set(map(_rows_in, columns))
            if structure != self._structure:
                raise ValueError("the batches differ in structure")
            self._sizes.append(size)
        self._columns = [_joined(parts) for parts in zip(*(c for c, _ in opened), strict=True)]

    def shuffled(self) -> Iterator[Any]:
        order = permutation(sum(self._sizes), self._generator)
        devices = {c.device for c in self._columns if isinstance(c, torch.Tensor)}
        orders = {
            place: upload(order, place).split(self._sizes) for place in {order.device, *devices}
        }
        for number, on_host in enumerate(orders[order.device]):
            taken = (
                column.index_select(0, orders[column.device][number])
                if isinstance(column, torch.Tensor)
                else _taken(column, on_host.tolist())
                for column in self._columns
            )
            yield unflatten(self._structure, taken)


class _Apart(list[torch.Tensor]):
    """Large rows, left where they are: joining them would hold up a step."""


def _around_columns(node: Structure, leaves: Iterator[Any]) -> Structure:
    """The structure in which a plain list, such as of file names or packed items, is one field."""
    if node is None:
        next(leaves)
        return None
    if node.kind in (list, tuple) and not any(node.children):
        entries = list(itertools.islice(leaves, len(node.children)))
        return None if all(isinstance(entry, str | bytes) for entry in entries) else node
    if hasattr(node.kind, "batch_size"):  # a TensorDict, which would lose it
        raise TypeError("this container cannot be rebuilt from its fields")
    return node._replace(children=tuple(_around_columns(c, leaves) for c in node.children))


def _rows_in(column: Any) -> int:
    if not isinstance(column, torch.Tensor | np.ndarray | list | tuple):
        raise TypeError("this field describes the batch and not its samples")
    return len(column)


def _joined(parts: tuple[Any, ...]) -> Any:
    if len({(type(part), getattr(part, "dtype", None)) for part in parts}) > 1:
        raise TypeError("joining would change a field's type")
    if isinstance(parts[0], torch.Tensor):
        is_even = len({part.shape[1:] for part in parts}) == 1
        if is_even and parts[0].is_cpu and parts[0].nbytes > _LARGE_ROW * len(parts[0]):
            return _Apart(itertools.chain(*parts))
        return torch.cat(parts)
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return type(parts[0])(itertools.chain(*parts))


def _taken(column: Any, rows: list[int]) -> Any:
    if isinstance(column, np.ndarray):
        return column[rows]
    if isinstance(column, _Apart):
        return torch.stack([column[row] for row in rows])
    return type(column)(column[row] for row in rows)

"""Walking nested batches."""

import dataclasses
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch


class Node(NamedTuple):
    """A container without its contents. In `children`, None stands for a leaf."""

    kind: type
    keys: tuple[Any, ...] | None
    children: tuple["Node | None", ...]


Structure = Node | None


def arrays_in(batch: Any) -> Iterator[torch.Tensor | np.ndarray[Any, Any]]:
    """Every tensor and array in a batch, depth first."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        yield batch
    elif opened := _open(batch):
        for part in opened[1]:
            yield from arrays_in(part)


def flatten(batch: Any, like: Structure | bool = True) -> tuple[list[Any], Structure]:
    """The leaves, depth first, and the structure around them, no deeper than `like`."""
    leaves: list[Any] = []
    return leaves, _collect(batch, like, leaves)


def _collect(value: Any, guide: Structure | bool, leaves: list[Any]) -> Structure:
    opened = _open(value) if guide else None
    if opened is None:
        leaves.append(value)
        return None
    keys, parts = opened
    guides = guide.children if isinstance(guide, Node) else [True] * len(parts)
    children = [_collect(part, like, leaves) for part, like in zip(parts, guides, strict=True)]
    return Node(type(value), keys, tuple(children))


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    """The inverse of `flatten`."""
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    parts = [unflatten(child, leaves) if child else next(leaves) for child in children]
    if keys is None:
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    fields = dict(zip(keys, parts, strict=True))
    if issubclass(kind, Mapping):
        mapping: Any = kind
        try:
            return mapping(fields)
        except TypeError:  # a defaultdict, say; torch's collation does the same
            return fields
    record: Any = object.__new__(kind)  # __post_init__ has had its turn
    for name, part in fields.items():
        object.__setattr__(record, name, part)
    return record


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    leaves, structure = flatten(batch)
    return unflatten(structure, map(function, leaves))


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves tensors, and objects that know how to move, such as batches of graphs."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            # A copy to the host that does not block would be read before it has arrived.
            return leaf.to(device, non_blocking=device.type == "cuda")
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    if device.type == "cpu" and all(getattr(a, "is_cpu", True) for a in arrays_in(batch)):
        return batch
    return map_leaves(move, batch)


def same(a: Any, b: Any) -> bool:
    """Equal in structure, types and values, on whichever device. NaN equals NaN."""
    (ours, structure), (theirs, other) = flatten(a), flatten(b)
    return structure == other and all(map(_same_leaf, ours, theirs))


def _same_leaf(a: Any, b: Any) -> bool:
    # A row of a mapped file keeps the class `memmap` even once it is copied out.
    if type(a) is not type(b) and {type(a), type(b)} != {np.ndarray, np.memmap}:
        return False
    if isinstance(a, torch.Tensor):
        a, b = (t.as_subclass(torch.Tensor).cpu().to_dense() for t in (a, b))
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
    if hasattr(type(a), "__array_interface__") or hasattr(type(a), "__array__"):  # PIL, pandas
        a, b = np.asarray(a), np.asarray(b)
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        return same(a.tolist(), b.tolist()) if a.dtype.hasobject else a.tobytes() == b.tobytes()
    if a is b or isinstance(a, str | bytes | int):
        return bool(a == b)
    with suppress(RuntimeError, ValueError):  # it may compare the arrays inside it
        if a == b:
            return True
    with suppress(RecursionError, TypeError):
        return same(vars(a), vars(b))
    with suppress(AttributeError, TypeError, pickle.PicklingError):
        return pickle.dumps(a) == pickle.dumps(b)
    return True  # nothing tells them apart


def _open(value: Any) -> tuple[tuple[Any, ...] | None, Any] | None:
    """A container's keys and parts; None for a leaf."""
    if isinstance(value, tuple | list):
        return None, value
    if isinstance(value, torch.Tensor | int | str):
        return None
    if isinstance(value, Mapping):
        return tuple(value), list(value.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = tuple(field.name for field in dataclasses.fields(value))
        return names, [getattr(value, name) for name in names]
    return None

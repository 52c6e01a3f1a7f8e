"""Nested batches: walking, moving, copying and comparing them."""

import copy
import dataclasses
import pickle
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch


class Node(NamedTuple):
    """A container without its contents. In `children`, None stands for a leaf."""

    kind: type
    keys: tuple[Any, ...] | None
    children: tuple["Node | None", ...]


Structure = Node | None
_PLAIN = (list, tuple)
_DICTS = (dict, UserDict)  # opened whatever methods they have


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
        is_named = kind not in _PLAIN and hasattr(kind, "_fields")  # which is slow to fail
        return kind(*parts) if is_named else kind(parts)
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


def map_fields(function: Callable[[Any], Any], batch: Any, method: str = "to") -> Any:
    """Like `map_leaves`, but a container with this method, as `PackedSequence` has, is a leaf."""
    leaves, structure = flatten(batch)
    if (guide := _pruned(structure, method)) != structure:
        leaves, structure = flatten(batch, guide)
    return unflatten(structure, map(function, leaves))


def _pruned(node: Structure, method: str) -> Structure:
    if node is None or (hasattr(node.kind, method) and not issubclass(node.kind, _DICTS)):
        return None
    return Node(node.kind, node.keys, tuple(_pruned(child, method) for child in node.children))


def copied(batch: Any) -> Any:
    """A batch that stays as it is when its maker next writes to the same memory."""
    return map_fields(_copied, batch, "clone")


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return copy.copy(leaf)
    return leaf.clone() if callable(getattr(type(leaf), "clone", None)) else leaf


def is_on_host(batch: Any) -> bool:
    return all(getattr(array, "is_cpu", True) for array in arrays_in(batch))


def bytes_in(batch: Any) -> int:
    """The bytes of its tensors and arrays, less sparse and nested ones, which have no `nbytes`."""
    return sum(a.nbytes for a in arrays_in(batch) if isinstance(a, np.ndarray) or is_dense(a))


def is_dense(leaf: Any) -> bool:
    """Whether it is a tensor whose values lie in its memory as they are."""
    is_strided = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    return is_strided and not (leaf.is_quantized or leaf.is_nested)


def as_tensor(values: Any) -> torch.Tensor:
    """A plain tensor. Arrays are copied: they may be read-only, reversed or in a file."""
    if isinstance(values, torch.Tensor):
        is_plain = type(values) is torch.Tensor  # a sparse one cannot be given a class
        return (values if is_plain else values.as_subclass(torch.Tensor)).detach()
    array = np.asarray(values)
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def same(a: Any, b: Any, *, tolerance: float = 0) -> bool:
    """Equal in structure, types and values, on whichever device. NaN equals NaN.

    Arrays of floats may differ by `tolerance` times their largest value.
    """
    if type(a) is dict is type(b) and list(a) == list(b):
        return all(same(a[key], b[key], tolerance=tolerance) for key in a)
    if type(a) is list is type(b) and {*map(type, a), *map(type, b)} == {int}:  # token ids
        return bool(a == b)
    (ours, structure), (theirs, other) = flatten(a), flatten(b)
    return structure == other and all(map(partial(_same_leaf, tolerance), ours, theirs))


def _same_leaf(tolerance: float, a: Any, b: Any) -> bool:
    # A row of a mapped file keeps the class `memmap` even once it is copied out.
    if type(a) is not type(b) and {type(a), type(b)} != {np.ndarray, np.memmap}:
        return False
    if isinstance(a, torch.Tensor):
        a, b = (as_tensor(t).cpu().to_dense() for t in (a, b))
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        is_equal = torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
        return is_equal or (a.is_floating_point() and _is_close(a, b, tolerance))
    if hasattr(type(a), "__array_interface__") or hasattr(type(a), "__array__"):  # PIL, pandas
        a, b = np.asarray(a), np.asarray(b)
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        if a.dtype.hasobject:
            return same(a.tolist(), b.tolist())
        return a.tobytes() == b.tobytes() or (a.dtype.kind == "f" and _is_close(a, b, tolerance))
    if a is b or isinstance(a, str | bytes | int):
        return bool(a == b)
    with suppress(RuntimeError, ValueError):  # it may compare the arrays inside it
        if a == b:
            return True
    if hasattr(a, "__dict__") or getattr(a, "__slots__", None):
        with suppress(RecursionError, TypeError):  # pickles of equal tensors would differ
            return same(object.__getstate__(a), object.__getstate__(b), tolerance=tolerance)
    with suppress(AttributeError, TypeError, pickle.PicklingError):
        return pickle.dumps(a) == pickle.dumps(b)
    return True  # nothing tells them apart


def _is_close(a: Any, b: Any, tolerance: float) -> bool:
    return tolerance > 0 and bool(abs(a - b).max() <= tolerance * abs(a).max())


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

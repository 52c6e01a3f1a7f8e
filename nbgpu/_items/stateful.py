"""Which parts of a dataset reading an item may change, and so a replica has to copy."""

import dataclasses
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from nbgpu._batches import is_dense
from nbgpu._items.bytecode import edited_through_locals, uses
from nbgpu._items.ownership import is_users_class, is_users_function
from nbgpu._items.parts import SHORT, Parts, StandIn, cells_of, has_attributes, held_by, package
from nbgpu._items.pipelines import is_pipeline
from nbgpu._items.rng import is_generator

_STATEFUL_PACKAGES = {"albumentations", "fastai", "fasttransform"}  # steps keep their latest draw
_EDITS = {"clear", "insert", "pop", "popitem", "remove", "setdefault"}  # a container's methods
_SETUP = ("__init__", "__post_init__")
_SMALL_ARRAY, _LARGEST_COPY = 1_000_000, 256_000_000  # bytes


def stateful_parts(parts: Parts, *, with_logs: bool) -> Iterator[object]:
    """The parts that reading may change. `with_logs` adds globals that only count or log."""
    codes = [f.__code__ for f in parts if is_users_function(f) and f.__name__ not in _SETUP]
    written = {name for code in codes for name in uses(code).written_names}
    written = written.union(*map(edited_through_locals, codes))
    for part in parts:
        if is_users_function(part):
            yield from _outer_state(parts, part, with_logs)
        elif isinstance(part, type) and is_users_class(part):
            members = {k: v for k, v in vars(part).items() if k in written}
            yield from _mutable(parts, members, written)
            if members and (does_work(part) or not dataclasses.is_dataclass(part)):
                yield part
        elif has_attributes(part) and not isinstance(part, StandIn):
            if isinstance(part, Dataset) or is_users_class(type(part)):
                yield from (part, *_mutable(parts, vars(part), written))
            elif package(part) in _STATEFUL_PACKAGES or is_pipeline(part):
                yield part
        if is_generator(part):
            yield part


def _mutable(parts: Parts, attributes: Mapping[str, object], written: set[str]) -> list[object]:
    """The containers and arrays among these that are small, or that code writes to."""
    found = ((name, v) for name, v in attributes.items() if id(v) in parts.by_id)
    return [value for name, value in found if _is_worth_copying(value, name in written)]


def _outer_state(parts: Parts, function: types.FunctionType, with_logs: bool) -> Iterator[object]:
    """The globals and closure variables that a function writes."""
    found, cells = uses(function.__code__), cells_of(function)
    edits = {chain for _, chain in found.reads if len(chain) > 1 and chain[-1] in _EDITS}
    writes = found.writes if with_logs else found.writes - found.tallies
    for name in {chain[0] for chain in writes | edits}:
        values = held_by(cells[name]) if name in cells else ()
        values += (function.__globals__.get(name),) * (name in found.globals)
        yield from (each for value in values for each in _mutable(parts, {name: value}, {name}))
        if name in found.rebinds:
            yield cells.get(name, function)


def does_work(kind: type) -> bool:
    """Whether it is like a dataset or a transform, and not a class of items, which must stay."""
    return any("__call__" in vars(base) or "__getitem__" in vars(base) for base in kind.__mro__)


def _is_worth_copying(value: Any, is_written: bool) -> bool:
    if isinstance(value, dict | list | set):
        return is_written or len(value) <= SHORT
    # Shared memory is how processes are meant to count together.
    is_tensor = is_dense(value) and value.is_cpu and not (value.is_shared() or value.requires_grad)
    limit = _LARGEST_COPY if is_written else _SMALL_ARRAY
    return (is_tensor or type(value) is np.ndarray) and value.nbytes <= limit

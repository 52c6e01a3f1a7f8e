"""Notices when a CUDA graph is out of date: it repeats what Python decided during its capture."""

import math
import types
from collections import deque
from collections.abc import Collection
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch

from nbgpu._batches import is_dense
from nbgpu._compact import raw_bytes
from nbgpu._items.bytecode import uses
from nbgpu._items.ownership import is_users_class, is_users_function, is_users_module
from nbgpu._items.parts import SCALARS, Parts, has_attributes, slots_of, value_in
from nbgpu._items.snapshots import is_table

_MOST_ENTRIES = 4096  # of a container or an array; a longer one is data, and too slow to compare
_autograd_settings = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class Guard:
    """Tells whether any attribute, entry, variable or tensor address behind `roots` has changed.

    It is asked at every step, so it keeps live views of them, and compares by identity first.
    """

    def __init__(self, roots: list[object]) -> None:
        self.parts = list(Parts(roots))
        self._records = [p for p in self.parts if is_users_class(type(p)) and slots_of(p)]
        if self._records:  # whose slots the search does not enter
            self.parts = list(Parts([*roots, *map(slots_of, self._records)]))
        self.tensors = [p for p in self.parts if isinstance(p, torch.Tensor) and is_dense(p)]
        on_host: list[Any] = [
            part for part in self.parts if isinstance(part, np.ndarray) or is_table(part)
        ]
        on_host += [tensor.detach() for tensor in self.tensors if tensor.is_cpu]
        # A kernel is given their entries as plain numbers.
        self._arrays = [array for array in on_host if math.prod(array.shape) <= _MOST_ENTRIES]
        self._cells = [part for part in self.parts if isinstance(part, types.CellType)]
        functions = filter(is_users_function, self.parts)
        self._globals = [(f.__globals__, list(uses(f.__code__).globals)) for f in functions]
        containers = [entries for part in self.parts if (entries := _entries(part)) is not None]
        self._short = [entries for entries in containers if len(entries) <= _MOST_ENTRIES]
        self._long = [entries for entries in containers if len(entries) > _MOST_ENTRIES]
        self._objects, self._numbers = self._read()

    def holds(self) -> bool:
        """Whether everything is as it was."""
        objects, numbers = self._read()
        if numbers != self._numbers or len(objects) != len(self._objects):
            return False
        return all(map(is_, objects, self._objects)) or all(map(_same, objects, self._objects))

    def _read(self) -> tuple[list[object], list[object]]:
        """What must be the same objects, and what must be equal."""
        objects: list[object] = [*chain.from_iterable(self._short), *map(value_in, self._cells)]
        for variables, names in self._globals:
            objects += map(variables.get, names)
        for record in self._records:
            objects += slots_of(record).values()
        objects += chain.from_iterable(map(_autograd_settings, self.tensors))
        return objects, [
            *map(torch.Tensor.data_ptr, self.tensors),
            *map(_values_of, self._arrays),
            *map(len, self._long),
        ]


def _entries(part: object) -> Collection[object] | None:
    """A view of a part's entries or attributes, which follows their changes."""
    if isinstance(part, dict):
        return part.values()
    if isinstance(part, list | set | deque):
        return part
    if isinstance(part, type):
        is_followed = is_users_class(part)
    elif isinstance(part, types.ModuleType):
        is_followed = is_users_module(part)
    else:
        is_followed = has_attributes(part)
    return vars(part).values() if is_followed else None


def _values_of(array: Any) -> bytes:
    return (raw_bytes(array) if torch.is_tensor(array) else np.asarray(array)).tobytes()


def _same(now: object, before: object) -> bool:
    """Whether it is the same object, or an equal scalar: a schedule may set a number again."""
    is_scalar = type(now) is type(before) and isinstance(now, SCALARS)
    return now is before or (is_scalar and bool(now == before))

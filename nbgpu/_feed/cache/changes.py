"""Noticing in microseconds that something behind a fingerprint has changed, as by `SIZE = 256`."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import CellType
from typing import Any

import numpy as np
import torch

from nbgpu._sources.parts import held_by

_WHOLE = 256  # entries; of anything longer, only a sample is watched
_SAMPLE = 16


class Changes:
    # With a `__dict__`, a search of a dataset's parts would go on into the notebook's variables.
    __slots__ = ("_before", "_names", "_objects", "_spaces", "_values")

    def __init__(self) -> None:
        self._spaces: list[Mapping[str, Any]] = []
        self._names: list[str] = []
        self._objects: list[Callable[[], Iterable[Any]]] = []
        self._values: list[Callable[[], Any]] = []
        self._before: tuple[list[Any], list[Any]] = [], []

    def get(self, space: Mapping[str, Any], name: str, default: Any) -> Any:
        self._spaces.append(space)
        self._names.append(name)
        return space.get(name, default)

    def cell(self, cell: CellType, default: Any) -> Any:
        self.watch_all(partial(held_by, cell))
        return next(iter(held_by(cell)), default)

    def watch_all(self, objects: Callable[[], Iterable[Any]]) -> None:
        self._objects.append(objects)

    def watch_value(self, value: Callable[[], Any]) -> None:
        self._values.append(value)

    def watch(self, container: Any) -> None:
        self.watch_value(container.__len__)
        if isinstance(container, list):
            step = 1 if len(container) <= _WHOLE else len(container) // _SAMPLE
            self.watch_all(partial(container.__getitem__, slice(None, None, step)))
        elif len(container) <= _WHOLE:
            self.watch_all(container.values if isinstance(container, dict) else container.__iter__)

    def watch_array(self, array: Any) -> None:
        if isinstance(array, torch.Tensor):
            if not array.is_inference():
                self.watch_value(partial(getattr, array, "_version"))
        elif not isinstance(array, np.memmap):
            step = 1 if array.size <= 16 * _WHOLE else array.size // _SAMPLE + 1
            self.watch_value(lambda: array.flat[::step].tobytes())

    def any(self) -> bool:
        """Whether anything differs from when `accept` was last called."""
        (objects, values), (old_objects, old_values) = self._now(), self._before
        return (
            len(objects) != len(old_objects)
            or not all(map(operator.is_, objects, old_objects))
            or values != old_values
        )

    def accept(self) -> None:
        self._before = self._now()

    def _now(self) -> tuple[list[Any], list[Any]]:
        objects = [space.get(name) for space, name in zip(self._spaces, self._names, strict=True)]
        for watched in self._objects:
            objects += watched()
        return objects, [value() for value in self._values]

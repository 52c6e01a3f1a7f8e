"""Splits any reading of an item: pauses just before its first random draw, and resumes there.

What is saved is the stack of calls in progress, with the variables that are still needed.
"""

import copy
import types
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._batches import flatten
from nbgpu._items import pipelines
from nbgpu._items.ownership import is_users
from nbgpu._items.pipelines import Call
from nbgpu._items.probe import Probe
from nbgpu._items.rng import Generators
from nbgpu._items.source import Item, Source
from nbgpu._items.split.base import Versions
from nbgpu._items.split.resumable import Pause, Resumable


class InFunction(NamedTuple):
    """A reading that is paused in the function of this `number`, perhaps within a call."""

    number: int
    pause: Pause
    inner: "InFunction | InTransform | Finished | None"


class InTransform(NamedTuple):
    """A reading that is paused before step `start` of a transform."""

    transform: Any
    start: int
    call: Call


class Finished(NamedTuple):
    """The call met nothing random."""

    result: Any


class PausingSplit:
    """Runs a reading up to its first draw. `starts` gives each pipeline's first random step."""

    def __init__(self, source: Source, starts: dict[int, int]) -> None:
        self._read, self._starts = source.read, starts
        self._numbers: dict[Any, int | None] = {}
        self._functions: list[Resumable] = []
        self._points: defaultdict[int, set[int]] = defaultdict(set)

    @classmethod
    def learnt(cls, probe: Probe, starts: dict[int, int]) -> "PausingSplit":
        """The split that pauses wherever an item of the probe's sample makes its first draw."""
        split = cls(probe.copy, starts)
        for index in probe.sample:
            split._begin(split._read, Call((index,), {}), probe.generators)
        return split

    def on(self, source: Source, versions: Versions) -> "PausingSplit":
        split = copy.copy(self)
        split._read = source.read
        split._starts = {id(versions.get(key)): start for key, start in self._starts.items()}
        split._numbers = {versions.get(id(f), f): number for f, number in self._numbers.items()}
        moved = (f for f, number in split._numbers.items() if number is not None)
        split._functions = [*map(Resumable.on, self._functions, moved)]
        return split

    @property
    def last_fixed_lines(self) -> dict[types.CodeType, int]:
        """For each function that always pauses, the line after which it runs only on resuming."""
        lines = ((f, f.line_of_last(self._points[n])) for n, f in enumerate(self._functions))
        return {function.code: line for function, line in lines if line}

    @property
    def function_names(self) -> list[str]:
        """The paused functions' names, in the order of their numbers in saved readings."""
        return [f.__qualname__ for f, number in self._numbers.items() if number is not None]

    def fixed(self, index: int) -> Item:
        return self._begin(self._read, Call((index,), {}), None)

    def rest(self, kept: Item) -> Item:
        if isinstance(kept, Finished):
            return kept.result
        if isinstance(kept, InTransform):
            return pipelines.run_from(*kept)
        finish = None if kept.inner is None else partial(self.rest, kept.inner)
        return self._functions[kept.number].resume(kept.pause, finish)

    def saves_work(self, index: int) -> bool:
        once, again = self.fixed(index), self.fixed(index)
        kept = once
        while isinstance(kept, InFunction):
            kept = kept.inner
        leaves, others = flatten(once)[0], flatten(again)[0]
        made = any(_address(a) != _address(b) for a, b in zip(leaves, others, strict=True))
        return made or isinstance(kept, InTransform) or len(leaves) > 64  # a list of tokens

    def _begin(self, callee: Any, call: Call, learning: Generators | None) -> Any:
        """Runs a call up to its first random step. None if that is where it starts.

        While `learning`, those generators show where that step is.
        """
        if isinstance(callee, types.MethodType):
            callee, call = callee.__func__, Call((callee.__self__, *call.args), call.kwargs)
        if not isinstance(callee, types.FunctionType):
            if pipelines.is_pipeline(callee) or _is_transform(callee):
                start = self._starts.get(id(callee), 0)
                return InTransform(callee, start, pipelines.run_before(callee, start, call))
            return None
        if (number := self._number(callee, learning is not None)) is None:
            return None
        function, points = self._functions[number], self._points[number]
        if learning:
            points |= _first_draw(function, call, learning)
        pause = function.run(call, points.__contains__)
        if not isinstance(pause, Pause):
            return Finished(pause)
        try:
            pending = function.pending_call(pause)
            inner = self._begin(*pending, learning) if pending else None
        except Exception:
            if not function.handles_errors_at(pause):
                raise
            inner = None  # so the call fails again on resuming, where the user's handler sees it
        return InFunction(number, function.trimmed(pause, call_begun=inner is not None), inner)

    def _number(self, function: types.FunctionType, learn: bool) -> int | None:
        if learn and function not in self._numbers:
            self._numbers[function] = None
            ours = function is getattr(self._read, "__func__", None)
            if ours or is_users(function.__code__) or function.__name__ == "__getitem__":
                try:
                    self._functions.append(Resumable(function))
                except (OSError, SyntaxError):
                    return None
                self._numbers[function] = len(self._functions) - 1
        return self._numbers.get(function)


def _first_draw(function: Resumable, call: Call, generators: Generators) -> set[int]:
    """The statement that makes this call's first draw, if there is one."""
    before, passed = generators.mark(), []

    def has_drawn(point: int) -> bool:
        drawn = generators.mark() != before
        if not drawn:
            passed.append(point)
        return drawn

    function.run(call, has_drawn)
    return set(passed[-1:]) if generators.mark() != before else set()


def _is_transform(callee: Any) -> bool:
    return not isinstance(callee, type) and isinstance(
        getattr(type(callee), "__call__", None),  # noqa: B004 (its kind matters, not its presence)
        types.FunctionType,
    )


def _address(leaf: Any) -> int | None:
    """Where an array's or image's data is."""
    if isinstance(leaf, torch.Tensor):
        return leaf.data_ptr()
    if isinstance(leaf, np.ndarray):
        return id(leaf) if isinstance(leaf, np.memmap) else int(leaf.ctypes.data)
    is_image = hasattr(type(leaf), "__array_interface__") and hasattr(leaf, "mode")
    return id(leaf) if is_image else None

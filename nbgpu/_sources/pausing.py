"""Splits any reading of an item: pauses just before its first random draw, and resumes there.

What is saved is the stack of calls in progress, with the variables that are still needed.
"""

import types
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._batches import flatten
from nbgpu._sources import pipelines
from nbgpu._sources.parts import is_users
from nbgpu._sources.pipelines import Call
from nbgpu._sources.probe import Probe
from nbgpu._sources.resumable import Pause, Resumable


class InFunction(NamedTuple):
    number: int
    pause: Pause
    inner: "InFunction | InTransform | Finished | None"


class InTransform(NamedTuple):
    transform: Any
    start: int
    call: Call


class Finished(NamedTuple):
    """The call met nothing random."""

    result: Any


class PausingSplit:
    """`starts` maps the id of a pipeline to its first random step."""

    def __init__(self, probe: Probe, starts: dict[int, int]) -> None:
        self._read, self._streams, self._starts = probe.source.read, probe.streams, starts
        self._numbers: dict[types.FunctionType, int | None] = {}
        self._functions: list[Resumable] = []
        self._points: defaultdict[int, set[int]] = defaultdict(set)
        for index in probe.sample:
            self._begin(self._read, Call((index,), {}), learn=True)

    @property
    def function_names(self) -> list[str]:
        """In the order of the numbers by which saved readings refer to them."""
        return [f.__qualname__ for f, number in self._numbers.items() if number is not None]

    def fixed(self, index: int) -> Any:
        return self._begin(self._read, Call((index,), {}), learn=False)

    def rest(self, saved: Any) -> Any:
        if isinstance(saved, Finished):
            return saved.result
        if isinstance(saved, InTransform):
            return pipelines.run_from(*saved)
        finish = None if saved.inner is None else partial(self.rest, saved.inner)
        return self._functions[saved.number].resume(saved.pause, finish)

    def saves_work(self, index: int) -> bool:
        """False if the fixed part only looks up what is in memory already, for inline code."""
        once, again = self.fixed(index), self.fixed(index)
        saved = once
        while isinstance(saved, InFunction):
            saved = saved.inner
        leaves, others = flatten(once)[0], flatten(again)[0]
        made = any(_address(a) != _address(b) for a, b in zip(leaves, others, strict=True))
        return made or isinstance(saved, InTransform) or len(leaves) > 64  # a list of tokens

    def _begin(self, callee: Any, call: Call, *, learn: bool) -> Any:
        """Runs a call up to its first random step. None if that is where it starts."""
        if isinstance(callee, types.MethodType):
            callee, call = callee.__func__, Call((callee.__self__, *call.args), call.kwargs)
        if not isinstance(callee, types.FunctionType):
            if pipelines.is_pipeline(callee) or _is_transform(callee):
                start = self._starts.get(id(callee), 0)
                return InTransform(callee, start, pipelines.run_before(callee, start, call))
            return None
        if (number := self._number(callee, learn)) is None:
            return None
        function, points = self._functions[number], self._points[number]
        if learn:
            points |= self._first_draw(function, call)
        pause = function.run(call, points.__contains__)
        if not isinstance(pause, Pause):
            return Finished(pause)
        try:
            pending = function.pending_call(pause)
            inner = self._begin(*pending, learn=learn) if pending else None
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

    def _first_draw(self, function: Resumable, call: Call) -> set[int]:
        """The statement that makes this call's first draw, if there is one."""
        before, passed = self._streams.mark(), []

        def has_drawn(point: int) -> bool:
            drawn = self._streams.mark() != before
            if not drawn:
                passed.append(point)
            return drawn

        function.run(call, has_drawn)
        return set(passed[-1:]) if self._streams.mark() != before else set()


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
    return (
        id(leaf) if hasattr(type(leaf), "__array_interface__") and hasattr(leaf, "mode") else None
    )

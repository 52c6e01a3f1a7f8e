"""Finding the line of the user's code at which reading an item turns random."""

import linecache
import sys
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._batches import bytes_in, copied, same
from nbgpu._items.ownership import is_users
from nbgpu._items.parts import SCALARS
from nbgpu._items.probe import Probe

_COMPARED = (*SCALARS, torch.Tensor, np.ndarray)
_MAX_STEPS = 300
_MAX_ATTEMPTS = 50  # a rare draw takes several readings to show


class _Step(NamedTuple):
    next_line: tuple[str, int, str]  # the line that runs until the next step
    has_drawn: bool
    values: dict[str, Any]


def random_line(probe: Probe, index: int) -> str | None:
    """The last line before a generator moves, or before two readings part ways."""
    first = _trace(probe, index)
    for _ in range(_MAX_ATTEMPTS if first else 0):
        line = None
        for step, other in zip(first, _trace(probe, index), strict=False):
            if line and (step.has_drawn or not same(step, other)):
                file, number, function = line
                text = linecache.getline(file, number).strip()
                return f"{function} ({file}, line {number})" + (f": {text}" if text else "")
            line = step.next_line
    return None


def _trace(probe: Probe, index: int) -> list[_Step]:
    before, steps = probe.generators.mark(), list[_Step]()

    def trace(frame: FrameType, event: str, result: Any) -> Any:
        code = frame.f_code
        is_generated = str(frame.f_globals.get("__name__")).startswith("namedtuple_")
        if is_generated or not is_users(code) or len(steps) >= _MAX_STEPS:
            return None
        values = {**frame.f_locals, "return": result if event == "return" else None}
        plain = {k: v for k, v in values.items() if k == "return" or isinstance(v, _COMPARED)}
        caller = frame.f_back
        if event == "return" and caller and is_users(caller.f_code):
            frame, code = caller, caller.f_code  # its line goes on
        line = (code.co_filename, frame.f_lineno, code.co_qualname)
        steps.append(_Step(line, probe.generators.mark() != before, _small_copy(plain)))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        probe.read(index)
    finally:
        sys.settrace(previous)
    return steps


def _small_copy(values: dict[str, Any]) -> dict[str, Any]:
    large = {k for k, v in values.items() if isinstance(v, _COMPARED) and bytes_in(v) >= 1e6}
    return {k: copied(v) for k, v in values.items() if k not in large}

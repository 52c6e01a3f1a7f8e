"""Telling whether one computation was random, without computing a fixed one twice."""

import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

from nbgpu._batches import same
from nbgpu._sources.streams import Streams

_REPEATS, _SUSPECT_REPEATS = 2, 8
_SYSTEM_BITS, _SEED = random.SystemRandom.getrandbits.__code__, random.Random.seed.__code__


class NotFixed(Exception):
    """The computation is random, so its result must not be kept."""

    def __init__(self, result: Any) -> None:
        self.result = result


def fixed_result(
    compute: Callable[[], Any],
    generators: Sequence[Any],
    *,
    is_probed: bool,
    is_audited: bool,
    is_suspect: bool,
) -> Any:
    """`compute()`, or NotFixed. An audit also looks for generators that are made on the spot."""
    streams = Streams(generators)
    before = streams.mark()
    watch: AbstractContextManager[list[Any]] = entropy_watch() if is_audited else nullcontext([])
    with watch as hidden:
        result = compute()
    drew, is_suspect = streams.mark() != before, is_audited and (is_suspect or bool(hidden))
    if not (drew or is_suspect):
        return result
    # Beside a training loop, a draw may be the model's: there only the results can tell.
    drew &= threading.current_thread() is threading.main_thread()
    if drew and is_probed:
        raise NotFixed(result)
    # On a first call it may also be that of a library as it loads, which will not draw again.
    for _ in range(_SUSPECT_REPEATS if is_suspect else _REPEATS):
        before = streams.mark()
        if not same(compute(), result):
            raise NotFixed(result)
        drew = drew and streams.mark() != before
        if not (drew or is_suspect):
            break
    if drew:
        raise NotFixed(result)
    return result


@contextmanager
def entropy_watch() -> Iterator[list[Any]]:
    """Gives a list that is not empty if a generator was seeded by the system inside the block."""
    found: list[Any] = []

    def on_call(frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if code is _SYSTEM_BITS or (code is _SEED and frame.f_locals["a"] is None):
            # RandomState(7) asks the system first, and then discards the answer.
            is_idle = caller and "RandomState" in caller.f_code.co_names
            if not (is_idle or _is_importing(caller)):
                found.append(code)

    with calls_seen(on_call):
        yield found


@contextmanager
def calls_seen(on_call: Callable[[FrameType], None]) -> Iterator[None]:
    """Shows each Python call of this thread. A debugger goes on working."""
    previous = sys.gettrace()

    def trace(frame: FrameType, event: Any, argument: Any) -> Any:
        on_call(frame)
        return previous(frame, event, argument) if previous else None

    try:
        sys.settrace(trace)
        yield
    finally:
        sys.settrace(previous)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and frame.f_code is not fixed_result.__code__:
        if frame.f_code.co_name == "_find_and_load":
            return True
        frame = frame.f_back
    return False

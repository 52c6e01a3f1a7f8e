"""Pauses Python's garbage collector."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing: set[int] = set()  # the threads that will turn it on again


@contextmanager
def collector_paused() -> Iterator[None]:
    """No automatic collection starts within the block. A collector that was off stays off."""
    thread, was_on = threading.get_ident(), gc.isenabled()
    try:
        if was_on:
            _pausing.add(thread)
            gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()
            _pausing.discard(thread)


def _end_other_threads_pauses() -> None:
    """A fork leaves those threads behind, so its collector would stay off for good."""
    if _pausing - {threading.get_ident()}:
        _pausing.clear()
        gc.freeze()  # as `guard_forks` does, but its handler comes too late for this
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_other_threads_pauses)

"""Marks nbgpu's own one-off reading, so that a watch does not take it for training."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _State(threading.local):
    active = False
    seconds = 0.0  # spent so far on this thread


state = _State()


@contextmanager
def one_off() -> Iterator[None]:
    """Batches fetched inside this block are not counted by a watch. Also a decorator."""
    if state.active:
        yield
        return
    started = time.perf_counter()
    state.active = True
    try:
        yield
    finally:
        state.active = False
        state.seconds += time.perf_counter() - started

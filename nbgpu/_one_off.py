"""nbgpu's own one-off work, which shows a progress bar and which a watch does not count."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm


class _State(threading.local):
    active = False
    count = 0  # of blocks so far
    seconds = 0.0  # spent so far on this thread


state = _State()


@contextmanager
def one_off() -> Iterator[None]:
    """Batches fetched inside this block are not counted by a watch. Also a decorator."""
    if state.active:
        yield
        return
    started = time.perf_counter()
    state.active, state.count = True, state.count + 1
    try:
        yield
    finally:
        state.active = False
        state.seconds += time.perf_counter() - started


class Progress(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm leaves a thread running for good

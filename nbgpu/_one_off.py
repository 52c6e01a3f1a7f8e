"""nbgpu's own one-off work, which shows a progress bar and which a watch does not count."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm


class _State(threading.local):
    active = False
    is_silent = False
    count = 0  # of `one_off` blocks so far
    seconds = 0.0  # spent so far on this thread
    claimed = 0.0  # of those, what has been counted towards a run


state = _State()


@contextmanager
def one_off() -> Iterator[None]:
    """A block of one-off work, whose fetches a watch does not count. Also a decorator."""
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


@contextmanager
def unasked() -> Iterator[None]:
    """One-off work that the user did not ask for, which shows no bar and is no run's cost."""
    before, state.is_silent = state.seconds, True
    try:
        with one_off():
            yield
    finally:
        state.seconds, state.is_silent = before, False


@contextmanager
def standalone() -> Iterator[None]:
    """One-off work that prepares no later run, and so is not counted as the next one's loading."""
    before = state.seconds
    try:
        with one_off():
            yield
    finally:
        state.claimed += state.seconds - before


def claim(until: float) -> float:
    """The work up to this reading of `state.seconds` that no earlier run has counted."""
    unclaimed, state.claimed = max(0.0, until - state.claimed), state.seconds
    return unclaimed


def say(message: str) -> None:
    """Tells the user how work that they asked for has turned out."""
    if not state.is_silent:
        print(f"nbgpu: {message}")


class Progress(tqdm):  # type: ignore[type-arg]
    """A progress bar, hidden during work that the user did not ask for."""

    monitor_interval = 0  # or tqdm leaves a thread running for good

    def __init__(self, *args: Any, **options: Any) -> None:
        if state.is_silent:
            options["disable"] = True
        super().__init__(*args, **options)

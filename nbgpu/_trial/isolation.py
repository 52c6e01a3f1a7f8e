"""Runs the user's loading code so that it leaves no trace."""

import builtins
import functools
import io
import logging
import multiprocessing
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from types import FrameType
from typing import Any

from nbgpu._errors import NbgpuError
from nbgpu._items.parts import Parts
from nbgpu._items.probe import untouchable_iterators
from nbgpu._items.replica import Replica
from nbgpu._items.rng import Generators
from nbgpu._one_off import unasked
from nbgpu._record.patches import Method, Patches
from nbgpu._user_code.source import is_users_text

HUNG_SECONDS = 10.0
_MEMO = type(functools.cache(bool))


class WouldLeaveATrace(BaseException):
    """Ends a trial. It is no `Exception`, so that it gets past the dataset's own handlers."""


@contextmanager
def replica_of(loader: Any) -> Iterator[Any]:
    """A private copy of a loader. The block takes back its draws, and prints and writes nothing."""
    parts = Parts(loader)
    with ExitStack() as stack:
        stack.enter_context(unasked())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(Generators(parts).preserved())
        for file in (part for part in parts if isinstance(part, io.IOBase)):
            with suppress(OSError, ValueError):  # a pipe, or closed
                if file.readable():
                    stack.callback(file.seek, file.tell())
        stack.enter_context(_without_hung_workers())
        stack.enter_context(_read_only(sys._getframe(2)))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        substitutes = untouchable_iterators(parts) | _fresh_memos(parts, len(loader.dataset))
        yield Replica(loader, substitutes, parts=parts, with_logs=True).root


def _fresh_memos(parts: Parts, items: int) -> dict[int, object]:
    """Substitutes for the `lru_cache`s that reading could add to: those without every item."""
    memos: list[Any] = [part for part in parts if isinstance(part, _MEMO)]
    return {
        id(memo): functools.lru_cache(**memo.cache_parameters())(memo.__wrapped__)
        for memo in memos
        if memo.cache_info().currsize < items
    }


@contextmanager
def _without_hung_workers() -> Iterator[None]:
    """Kills the block's workers if it lasts too long: a library's threads do not survive a fork."""
    earlier = set(multiprocessing.active_children())
    killed, is_over = threading.Event(), threading.Event()

    def kill() -> None:
        while not is_over.wait(0.2 if killed.is_set() else HUNG_SECONDS):
            for worker in set(multiprocessing.active_children()) - earlier:
                killed.set()
                worker.kill()

    watchdog = threading.Thread(target=kill, name="nbgpu", daemon=True)
    watchdog.start()
    try:
        yield
    except Exception:
        if not killed.is_set():
            raise
    finally:
        is_over.set()
        watchdog.join()
    if killed.is_set():
        raise NbgpuError("Its workers hang.")


@contextmanager
def _read_only(start: FrameType) -> Iterator[None]:
    """Ends the trial where the user's code, called since `start`, would change a file."""

    def guarded(writes: Callable[..., object], original: Method) -> Method:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if writes(*args, **kwargs) and _is_under_users_code(start):
                raise WouldLeaveATrace
            return original(*args, **kwargs)

        return call

    patches = Patches()
    try:
        for module in (builtins, io):
            patches.wrap(module, "open", functools.partial(guarded, _opens_for_writing))
        for name in ("remove", "unlink", "rename", "replace"):
            patches.wrap(os, name, functools.partial(guarded, lambda *_, **__: True))
        yield
    finally:
        patches.undo()


def _opens_for_writing(file: object, mode: str = "r", *_: object, **__: object) -> bool:
    is_a_file = not (isinstance(file, int) or str(file).startswith(("/dev/", "/proc/")))
    return is_a_file and not set(mode).isdisjoint("wax+")


def _is_under_users_code(start: FrameType) -> bool:
    """Whether the user's code is on the stack, called since `start`.

    False on other threads, whose stacks do not hold `start`, and while a library is imported.
    """
    is_users = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame is start:
            return is_users
        if frame.f_code.co_name == "_find_and_load":
            break
        is_users |= is_users_text(frame.f_code.co_filename)
    return False

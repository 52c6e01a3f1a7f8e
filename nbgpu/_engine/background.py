"""A thread that stays a fixed number of results ahead of their reader."""

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self
from weakref import WeakSet

from nbgpu._marks import THREAD_WAIT, marked

_IDLE_SECONDS = 0.5  # an iterator that a notebook keeps and forgets has no thread after this
_PATIENCE_SECONDS = 1.0  # a fetch that takes longer ends by itself, and holds nobody up
_SLICE_SECONDS = 0.2
_open: "WeakSet[Background]" = WeakSet()


class Background:
    """Runs a job on a thread, once per result taken, and `clean_up` when it is over."""

    _job: Callable[[], Any]

    def __init__(self, loader: object, clean_up: Callable[[], None]) -> None:
        self.loader, self._clean_up = loader, clean_up
        self._results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._wanted = 0
        self._is_busy = self._has_ended = self._is_closed = False
        self._process = os.getpid()

    def start(self, job: Callable[[], Any], depth: int) -> None:
        self._job = job
        _open.add(self)
        self._request(depth)

    def __iter__(self) -> Self:
        return self

    @marked(THREAD_WAIT)
    def __next__(self) -> Any:
        while True:
            # In slices: an interrupt that comes just before a wait is seen only once that ends.
            with suppress(queue.Empty):
                result, error = self._results.get(timeout=_SLICE_SECONDS)
                break
        if error is None:
            self._request(1)
            return result
        try:
            raise error
        finally:
            del error  # its traceback holds this frame

    def wait(self, seconds: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._wanted or self._is_busy), seconds)

    def stop(self, *, finish: bool) -> None:
        """Ends the thread. With `finish`, the jobs that were asked for are still run."""
        if os.getpid() != self._process:  # a worker has collected its parent's garbage
            return
        with self._changed:
            self._is_closed, thread = True, self._thread
            self._wanted = self._wanted if finish else 0
            self._changed.notify_all()
        if thread is None:
            self._release()
        elif thread is not threading.current_thread():
            thread.join(_PATIENCE_SECONDS)

    def _request(self, count: int) -> None:
        with self._changed:
            if self._has_ended:
                return
            self._wanted += count
            self._changed.notify_all()
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="nbgpu-fetch", daemon=True)
                thread.start()
                self._thread = thread

    def _run(self) -> None:
        while self._has_work():
            try:
                self._results.put((self._job(), None))
            except BaseException as error:  # StopIteration too
                self._has_ended = True
                self._results.put((None, error))
            with self._changed:
                self._is_busy, self._wanted = False, 0 if self._has_ended else self._wanted
                self._changed.notify_all()

    def _has_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._wanted or self._is_closed, _IDLE_SECONDS)
            if self._wanted:
                self._is_busy, self._wanted = True, self._wanted - 1
                return True
            self._thread, is_closed = None, self._is_closed
        if is_closed:
            self._release()
        return False

    def _release(self) -> None:
        """Drops the results and cleans up: a notebook's last traceback may keep this object."""
        self._results = queue.SimpleQueue()
        self._clean_up()
        _open.discard(self)


def settle(loader: object) -> None:
    """Waits for an earlier pass over `loader` to stop fetching."""
    shares_iterator = getattr(loader, "persistent_workers", False)
    for background in [each for each in _open if each.loader is loader]:
        background.wait(None if shares_iterator else _PATIENCE_SECONDS)


def settle_all() -> None:
    """Waits until no pass has anything more to fetch."""
    for background in list(_open):
        background.wait(None)

"""Samples lines in a loader's workers, and sends them to the training process.

An index on its way to a worker is wrapped so that unpickling it starts a sampler there, which
reaches forked, spawned and already running workers alike. Samples come back as datagrams on a
socket that has no file. When the watch ends, sending fails and the sampler stops.
"""

import json
import multiprocessing.util
import os
import socket
import threading
import time
import weakref
from contextlib import suppress

from nbgpu._items.rng import Generators
from nbgpu._record.lines.sampler import LineSampler

_REPORT_PERIOD = 0.25
_PLACES_PER_DATAGRAM = 50
inboxes: weakref.WeakSet[socket.socket] = weakref.WeakSet()  # the receiving sockets
_reporters: dict[str, "_Reporter | None"] = {}


class Task:
    """An index on its way to a worker. It unpickles as the plain index."""

    def __init__(self, index: object, address: str, loader: int) -> None:
        self._arguments = (index, address, loader)

    def __reduce__(self) -> tuple[object, ...]:
        return _on_task, self._arguments


def _on_task(index: object, address: str, loader: int) -> object:
    """Starts sampling in the worker that unpickles a task, and gives its index back."""
    with suppress(Exception):  # losing the lines must not lose the batch
        if address not in _reporters:
            _reporters[address] = None
            _reporters[address] = _Reporter(address, loader)
        if reporter := _reporters[address]:
            reporter.next_task()
    return index


class _Reporter:
    """Samples a worker, and sends what it finds to the inbox."""

    def __init__(self, address: str, loader: int) -> None:
        self._address, self._loader = address, loader
        self._sampler = LineSampler(lambda: loader)
        self._sampler.start()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._lock = threading.Lock()
        self._tasks = 0
        self._states: object = None
        self._random: bool | None = None
        threading.Thread(target=self._run, name="nbgpu", daemon=True).start()
        multiprocessing.util.Finalize(None, self._last_report, exitpriority=0)

    def next_task(self) -> None:
        self._tasks += 1
        if self._tasks <= 4 and not self._random:
            states = Generators(gpus=False).mark()
            if self._states is not None:
                self._random = states != self._states
            self._states = states

    def _run(self) -> None:
        reported = time.monotonic()
        with suppress(Exception):  # above all, the watch has ended
            while True:
                time.sleep(self._sampler.poll_period)
                with self._lock:
                    self._sampler.poll()
                    if time.monotonic() - reported > _REPORT_PERIOD:
                        reported = time.monotonic()
                        self._report()
        self._sampler.close()
        self._socket.close()

    def _last_report(self) -> None:
        with self._lock, suppress(Exception):
            self._sampler.digest()
            self._report()

    def _report(self) -> None:
        times, cores = self._sampler.times, list(os.sched_getaffinity(os.getpid()))
        with suppress(BlockingIOError):  # a full inbox: what is unsent goes next time
            while True:
                keys = list(times)[:_PLACES_PER_DATAGRAM]
                rows = [(key[1], times[key]) for key in keys]
                message = [self._loader, self._random, cores, rows]
                self._socket.sendto(json.dumps(message).encode(), self._address)
                for key in keys:
                    del times[key]
                if not times:
                    return


def _after_fork() -> None:
    """Closes a child's copy of each inbox, which would keep it open after the watch."""
    for inbox in list(inboxes):
        inbox.close()
    _reporters.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

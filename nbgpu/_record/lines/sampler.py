"""Samples one thread's stack, keeping time on the CPU apart from time blocked."""

import ctypes
import os
import random
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from io import FileIO
from types import FrameType
from typing import Generic, TypeVar

from nbgpu._machine.collector import collector_paused
from nbgpu._record.lines import stages
from nbgpu._record.lines.blind_spots import OwnThreads, Subscripts, TruthTests
from nbgpu._record.lines.places import Place, locate
from nbgpu._record.torch_private import uncompiled
from nbgpu._user_code.source import Stack, capture

# Not round numbers, so that they do not keep step with a loop.
CPU_PERIOD = 0.011
POLL_PERIOD = 0.037
# Only a short run needs dense samples. After this many seconds they come so many times rarer.
DENSE_SECONDS, THINNING = 1.0, 3.7
MAX_PLACES = 2000
_LEAST_BLOCKED = 0.005
# Waiting for other threads is work here. A model's wait for autograd's thread is not the host's.
_MAY_DELEGATE = (stages.ITEM, stages.COLLATE, stages.BATCH_TRANSFORM, stages.HOST)

When = TypeVar("When", bound=Hashable)
# (when, place) -> [seconds on the CPU, seconds blocked]
Times = dict[tuple[When, Place], list[float]]

_SIGEV_THREAD_ID = 4
_listeners: list[Callable[[FrameType], None]] = []


class LineSampler(Generic[When]):
    """Samples the thread that makes it. Another thread calls `poll` every `poll_period`.

    `when` labels each sample, and gives None until the loop has begun.
    """

    def __init__(self, when: Callable[[], When]) -> None:
        self.times: Times[When] = {}
        self._cpu_period, self._poll_period = CPU_PERIOD, POLL_PERIOD
        self._jitter = random.Random()  # not the global generator, which the user may have seeded
        self._truth_tests: TruthTests | None = None
        self._thin_at: float | None = time.monotonic() + DENSE_SECONDS
        self._places: dict[tuple[tuple[int, int], ...], tuple[Place, Stack]] = {}
        self._when = when
        self._thread = threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self._thread)
        self._raw: deque[tuple[When, Stack, float, float]] = deque(maxlen=1000)
        self._cpu = time.thread_time()  # at the timer's last tick
        self._timer = CpuTimer(self._on_cpu)
        self._files: dict[str, FileIO] = {}
        for name in ("stat", "schedstat"):
            with suppress(OSError):
                path = f"/proc/self/task/{threading.get_native_id()}/{name}"
                self._files[name] = FileIO(path)
        self._subscripts, self._own_threads = Subscripts(), OwnThreads(self._clock)
        self._queued = 0.0
        self._blocked = self._total_blocked()
        self._is_training = False  # as of the latest sample
        self._queued_in_training = 0.0

    def start(self) -> None:
        self._timer.start(CPU_PERIOD)

    @property
    def poll_period(self) -> float:
        if not self._truth_tests:
            # A poll starts when the loop lets go of the GIL, so a fixed period would lock onto one
            # line of a regular loop and never see the others.
            return self._poll_period * self._jitter.uniform(0.5, 1.5)
        # Come by as the timer next ticks, to see what its handler cannot.
        period = self._cpu_period
        to_tick = period - (time.clock_gettime(self._clock) - self._cpu) % period
        return to_tick if to_tick > period / 4 else to_tick + period

    @property
    def run_queue_seconds(self) -> float | None:
        """For how long training has waited for a core, where the kernel counts that."""
        return self._queued_in_training if self._queued else None

    def look_for_truth_tests(self) -> None:
        """Samples tests of a tensor's truth too, which take time only when they wait for a GPU."""
        self._truth_tests = self._truth_tests or TruthTests()

    def poll(self) -> None:
        if self._truth_tests:
            stack, is_blocked = self._look()
            if not is_blocked:  # the timer's samples are of time on the CPU alone
                self._truth_tests.seen = stack
        self._subscripts.look(_stack_of(self._thread))
        # Reading a file makes the threads trade the GIL, so the clocks alone are asked first.
        if self._off_core() - self._queued - self._blocked > _LEAST_BLOCKED:
            queued, blocked = self._queued, self._total_blocked()
            if self._is_training:
                self._queued_in_training += self._queued - queued
            if blocked - self._blocked > _LEAST_BLOCKED:
                stack, is_blocked = self._look()
                if stack and is_blocked:
                    when, seconds = self._when(), blocked - self._blocked
                    may_delegate = self._locate(stack).stage in _MAY_DELEGATE
                    cpu = seconds * (may_delegate and self._own_threads.are_busy(seconds))
                    self._raw.append((when, stack, cpu, seconds - cpu))
                    self._blocked = blocked
        self.digest()
        if self._thin_at and time.monotonic() > self._thin_at:
            self._thin_at, self._poll_period = None, POLL_PERIOD * THINNING
            now, period = time.clock_gettime(self._clock), CPU_PERIOD * THINNING
            # In step with the new ticks, and still owing those of a long call that is under way.
            self._cpu, self._cpu_period = now - (now - self._cpu) // period * period, period
            self._timer.set_period(period)

    def digest(self) -> None:
        """Turn raw stacks into places, which is too slow for a signal handler."""
        while self._raw:
            when, stack, cpu, blocked = self._raw.popleft()
            place = self._locate(self._subscripts.correct(stack))
            self._is_training = when is not None and place.stage != stages.IGNORED
            if place.stage == stages.DEBUGGER:
                self._timer.stop()  # or the user would step into the handler
            elif place.stage != stages.IGNORED:
                add_time(self.times, when, place, cpu, blocked)

    def close(self) -> None:
        self._timer.stop()
        while self._files:
            self._files.popitem()[1].close()

    def _locate(self, stack: Stack) -> Place:
        # Hashing code is slow, so ids stand for it; the entry's stack keeps them taken.
        key = tuple([(id(code), offset) for code, offset, _ in stack])
        if key not in self._places:
            if len(self._places) >= MAX_PLACES:
                self._places.clear()
            self._places[key] = locate(stack), stack
        return self._places[key][0]

    def _on_cpu(self, frame: FrameType) -> None:
        # The handler runs once after a long C call, which gets all the ticks that fell within it.
        # The time since the last of them belongs to the next sample.
        seconds = (time.thread_time() - self._cpu) // self._cpu_period * self._cpu_period
        if seconds > 0:
            self._cpu += seconds
            stack = capture(frame)
            if self._truth_tests:
                stack = self._truth_tests.correct(stack)
            self._raw.append((self._when(), stack, seconds, 0.0))

    def _total_blocked(self) -> float:
        """Time neither on a core nor queueing for one, from an arbitrary origin."""
        queued = self._read("schedstat").split()[1:2] or [b"0"]
        self._queued = int(queued[0]) / 1e9
        return self._off_core() - self._queued

    def _off_core(self) -> float:
        return time.monotonic() - time.clock_gettime(self._clock)

    def _look(self) -> tuple[Stack, bool]:
        """The thread's stack, and whether it is blocked."""
        cpu = time.clock_gettime(self._clock)
        stack = _stack_of(self._thread)
        # Reading releases the GIL, which wakes a thread that was waiting only for that.
        runnable = self._read("stat").rpartition(b") ")[2].startswith(b"R")
        return stack, not runnable and time.clock_gettime(self._clock) == cpu

    def _read(self, name: str) -> bytes:
        return os.pread(self._files[name].fileno(), 128, 0) if name in self._files else b""


def add_time(times: Times[When], when: When, place: Place, cpu: float, blocked: float) -> None:
    """Adds a sample. Once there are too many places, a new one keeps only its stage."""
    if (when, place) not in times and len(times) >= MAX_PLACES:
        place = Place(place.stage, place.in_worker)
    seconds = times.setdefault((when, place), [0.0, 0.0])
    seconds[0] += cpu
    seconds[1] += blocked


class _Event(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 13),
    )


class CpuTimer:
    """Calls `listener` with the running frame, every few milliseconds of the main thread's CPU.

    A sampling thread only sees the lines that release the GIL, and a wall-clock signal cuts sleeps
    and polls short. A timer on the thread's own CPU clock does neither. SIGURG is ignored by
    default, so a stray one harms nobody. Raises OSError where it cannot be used safely.
    """

    def __init__(self, listener: Callable[[FrameType], None]) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise OSError("only the main thread handles signals")
        if signal.getsignal(signal.SIGURG) not in (signal.SIG_DFL, _on_signal):
            raise OSError("SIGURG has a handler")
        if (wakeup := signal.set_wakeup_fd(-1)) != -1:
            signal.set_wakeup_fd(wakeup)
            raise OSError("each signal would be written to an event loop's pipe")
        self._library = ctypes.CDLL("librt.so.1", use_errno=True)
        self._listener = listener
        self._timer = ctypes.c_void_p()
        self._stopped = threading.Lock()
        event = _Event(None, signal.SIGURG, _SIGEV_THREAD_ID, threading.get_native_id())
        arguments = time.CLOCK_THREAD_CPUTIME_ID, ctypes.byref(event), ctypes.byref(self._timer)
        if self._library.timer_create(*arguments):
            raise OSError(ctypes.get_errno(), "timer_create failed")

    def start(self, seconds: float) -> None:
        _listeners.append(self._listener)
        signal.signal(signal.SIGURG, _on_signal)
        signal.siginterrupt(signal.SIGURG, False)
        self.set_period(seconds)

    def set_period(self, seconds: float) -> None:
        period = (ctypes.c_long * 4)(0, int(seconds * 1e9), 0, int(seconds * 1e9))
        if not self._stopped.locked():
            self._library.timer_settime(self._timer, 0, period, None)

    def stop(self) -> None:
        """Stops the ticks, from any thread and at any time. The main one removes the handler."""
        self.set_period(0)
        if self._stopped.acquire(blocking=False):
            self._library.timer_delete(self._timer)
        if self._listener in _listeners:
            _listeners.remove(self._listener)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and not _listeners and signal.getsignal(signal.SIGURG) is _on_signal:
            signal.signal(signal.SIGURG, signal.SIG_DFL)


@uncompiled
def _on_signal(number: int, frame: FrameType | None) -> None:
    if frame is not None:
        for listener in _listeners:
            listener(frame)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_listeners.clear)  # timers are not inherited


def _stack_of(thread: int) -> Stack:
    """Another thread's stack.

    Before Python 3.12, a collection during the walk can let that thread free the frames in it.
    """
    with collector_paused() if sys.version_info < (3, 12) else nullcontext():
        return capture(sys._current_frames().get(thread))

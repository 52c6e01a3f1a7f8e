"""What the polling thread can see, and a timer on the sampled thread's CPU clock cannot."""

import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from nbgpu._record.lines.instructions import is_entry, is_truth_test, subscripts_before
from nbgpu._user_code.source import Stack

_THREADS = Path("/proc/self/task")
_MAX_SEEN = 2000
_LEAST_HELP = 0.1  # of a wait: on a crowded machine, busy threads get little CPU time


class TruthTests:
    """Finds the time in tests such as `if loss.isnan():`, which spin until the GPU has the value.

    Python handles a signal only at a call or a loop's end, so the timer's handler sees a later
    line. The polling thread has `seen` the test itself, which has let go of the GIL.
    """

    def __init__(self) -> None:
        self.seen: Stack = []
        self._after_tests: set[tuple[str, int, int]] = set()

    def correct(self, stack: Stack) -> Stack:
        """The stack that a sample stands for: where it has followed a test before, the one seen."""
        if not (seen := self.seen):
            return stack
        code, offset, _ = stack[0]
        place = code.co_filename, code.co_firstlineno, offset
        if is_truth_test(*seen[0][:2]):
            self._after_tests.add(place)
        return seen if place in self._after_tests else stack


class Subscripts:
    """Finds the time in `data[rows]`, whose signal is handled on entering the next function."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[int, int]] = Counter()  # by the code's id, and the offset

    def look(self, stack: Stack) -> None:
        if stack and len(self._seen) < _MAX_SEEN:
            code, offset, _ = stack[0]
            self._seen[id(code), offset] += 1

    def correct(self, stack: Stack) -> Stack:
        """The stack that a sample stands for: at the subscript before it that was seen most."""
        if len(stack) < 2 or not is_entry(*stack[0][:2]):
            return stack
        code, offset, module = stack[1]
        seen = {at: self._seen[id(code), at] for at in subscripts_before(code, offset)}
        if not any(seen.values()):
            return stack
        return [(code, max(seen, key=seen.__getitem__), module), *stack[2:]]


class OwnThreads:
    """Tells waiting for the process's own threads, such as pyarrow's, from waiting for a disk."""

    def __init__(self, clock: int) -> None:
        self._clock, self._sampled = clock, threading.get_native_id()
        self._cpu: float | None = None
        self._busy: list[Path] = []  # the thread that was found last, which is tried first

    def are_busy(self, waited: float) -> bool:
        """Whether others worked for some of the time since the last call, and one still does."""
        before = self._cpu
        self._cpu = time.process_time() - time.clock_gettime(self._clock) - time.thread_time()
        if before is not None and self._cpu - before < _LEAST_HELP * waited:
            return False
        if _waits_for_a_device(_THREADS / str(self._sampled)):
            return False  # while OpenMP's threads spin, as they do for a while after each step
        own = str(self._sampled), str(threading.get_native_id())
        with suppress(OSError):
            for thread in (*self._busy, *_THREADS.iterdir()):
                if thread.name not in own and _is_running(thread):
                    self._busy = [thread]
                    return True
        return False


def _waits_for_a_device(thread: Path) -> bool:
    """Whether the kernel shows it in a sleep, a read or the like. Threads wait on a futex."""
    with suppress(OSError):
        waits_in = (thread / "wchan").read_text()
        return waits_in not in ("", "0") and "futex" not in waits_in
    return False


def _is_running(thread: Path) -> bool:
    with suppress(OSError):  # it has ended
        return (thread / "stat").read_bytes().rpartition(b") ")[2][:1] == b"R"
    return False

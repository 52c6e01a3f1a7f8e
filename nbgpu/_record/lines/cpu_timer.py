"""A signal for every few milliseconds of CPU time that the main thread burns.

A sampling thread only sees the lines that release the GIL, and a wall-clock signal cuts sleeps
and polls short. A timer on the thread's own CPU clock does neither. SIGURG is ignored by
default, so a stray one harms nobody.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from nbgpu._record.torch_private import uncompiled

_SIGEV_THREAD_ID = 4
_listeners: list[Callable[[FrameType], None]] = []


class _Event(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 13),
    )


class CpuTimer:
    """Calls `listener` with the running frame. Raises OSError where that cannot be done safely."""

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

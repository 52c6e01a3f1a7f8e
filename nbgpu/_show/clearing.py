"""Brings a notebook's output back after the cell calls `clear_output`."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from nbgpu._machine import host
from nbgpu._record.patches import Method, Patches


class ClearGuard:
    """Calls `show_again` each time that the cell's output is erased, until it is closed."""

    def __init__(self, show_again: Callable[[], None]) -> None:
        self._show_again = show_again
        self._process, self._thread = os.getpid(), threading.current_thread()
        self._publisher = host.shell().display_pub
        self._hooks = Patches()
        self._pending: Patches | None = None  # the hooks that wait for the cell's next output
        self._captures = 0  # by `with output_widget:`, which takes what is cleared and shown

    def open(self) -> None:
        self._hooks.wrap(self._publisher, "clear_output", self._clearing)
        if output := getattr(sys.modules.get("ipywidgets"), "Output", None):
            self._hooks.wrap(output, "__enter__", lambda enter: self._counting(enter, 1))
            self._hooks.wrap(output, "__exit__", lambda leave: self._counting(leave, -1))

    def close(self) -> None:
        self._hooks.undo()
        self._restore()

    @property
    def _is_in_the_cell(self) -> bool:
        is_here = os.getpid() == self._process and threading.current_thread() is self._thread
        return is_here and self._captures <= 0

    def _clearing(self, clear_output: Method) -> Method:
        def wrapper(wait: bool = False) -> None:
            clear_output(bool(wait))  # JupyterLab would ignore 1, and the chart come twice
            if not self._is_in_the_cell:
                return
            self._pending = self._pending or Patches()
            if wait:
                # The page erases on the next output. Ours, sent now, would make the user's blink.
                self._pending.wrap(self._publisher, "publish", self._preceding)
                self._pending.wrap(sys.stdout, "write", self._preceding)
                self._pending.wrap(sys.stderr, "write", self._preceding)
            else:
                self._restore()

        return wrapper

    def _preceding(self, send: Method) -> Method:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._is_in_the_cell and not kwargs.get("update"):
                self._restore()
            return send(*args, **kwargs)

        return wrapper

    def _counting(self, method: Method, change: int) -> Method:
        def wrapper(*args: Any) -> Any:
            self._captures += change
            return method(*args)

        return wrapper

    def _restore(self) -> None:
        if self._pending:
            self._pending.undo()
            self._pending = None
            self._show_again()

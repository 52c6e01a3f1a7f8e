"""Parses source from any thread, without breaking a parse that the user's code has under way.

Before Python 3.11.8 all threads share the parser's count of its depth. A collection in the middle
of one parse can let a second one run, and then either raises SystemError.
See https://github.com/python/cpython/issues/106905.
"""

import ast
import sys
import threading
import time
import traceback
from types import FrameType

from nbgpu._machine.collector import collector_paused

_PARSERS = {("ast", "parse"), ("IPython.core.compilerop", "ast_parse")}
_LONGEST_WAIT = 5.0  # seconds: a finalizer within the other parse might be waiting for this thread


def parse_in_turn(source: str) -> ast.Module:
    """`ast.parse`, once other threads have finished theirs."""
    if sys.version_info >= (3, 11, 8):
        return ast.parse(source)
    with collector_paused():  # so any parse that begins from here on runs in one piece
        begun, deadline = _other_parses(), time.monotonic() + _LONGEST_WAIT
        while begun and begun & _other_parses() and time.monotonic() < deadline:
            time.sleep(0.001)
        return ast.parse(source)


def _other_parses() -> set[FrameType]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {
        frame
        for innermost in frames.values()
        for frame, _ in traceback.walk_stack(innermost)
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _PARSERS
    }

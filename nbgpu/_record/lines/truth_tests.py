"""Finds the time in tests such as `if loss.isnan():`, which spin until the GPU has the value.

Python handles a signal only at a call or a loop's end, so the timer's handler sees a later line.
A second thread does see the test itself, which has let go of the GIL.
"""

import sys
from types import CodeType

from nbgpu._record.lines.stacks import Stack, capture, is_truth_test


class TruthTests:
    """Corrects the samples of one thread, at which another calls `look` before each of them."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._seen: Stack = []
        self._after_tests: set[tuple[str, int, int]] = set()

    def look(self) -> None:
        self._seen = capture(sys._current_frames().get(self._thread))

    def correct(self, stack: Stack) -> Stack:
        """The stack that a sample stands for: where it has followed a test before, the look's."""
        if not (seen := self._seen):
            return stack
        place = _instruction(*stack[0][:2])
        if is_truth_test(*seen[0][:2]):
            self._after_tests.add(place)
        return seen if place in self._after_tests else stack


def _instruction(code: CodeType, offset: int) -> tuple[str, int, int]:
    return code.co_filename, code.co_firstlineno, offset

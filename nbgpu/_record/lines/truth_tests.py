"""Finds the time in tests such as `if loss.isnan():`, which spin until the GPU has the value.

Python handles a signal only at a call or a loop's end, so the timer's handler sees a later line.
A second thread does see the test itself, which has let go of the GIL.
"""

from types import CodeType

from nbgpu._record.lines.stacks import is_truth_test
from nbgpu._user_code.source import Stack


class TruthTests:
    """Corrects the timer's samples of a thread by what the second thread has last `seen` of it."""

    def __init__(self) -> None:
        self.seen: Stack = []
        self._after_tests: set[tuple[str, int, int]] = set()

    def correct(self, stack: Stack) -> Stack:
        """The stack that a sample stands for: where it has followed a test before, the one seen."""
        if not (seen := self.seen):
            return stack
        place = _instruction(*stack[0][:2])
        if is_truth_test(*seen[0][:2]):
            self._after_tests.add(place)
        return seen if place in self._after_tests else stack


def _instruction(code: CodeType, offset: int) -> tuple[str, int, int]:
    return code.co_filename, code.co_firstlineno, offset

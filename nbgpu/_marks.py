"""How lower layers speak to a watch: marks for its line sampler, and a hook for tuned steps."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import TypeVar

Marked = TypeVar("Marked", bound=Callable[..., object])

FETCH = "fetch"  # what runs beneath is a loader's work, and what is above is the loop
IGNORED = "ignored"  # not training: watching, drawing, one-off loading and trials
THREAD_WAIT = "thread_wait"  # waiting for the thread of `prefetch` or `echo`, which is not sampled

_marks: dict[CodeType, str] = {}


def marked(mark: str) -> Callable[[Marked], Marked]:
    """Marks a function, or each method and property that a class defines.

    The function is not wrapped, so calling it costs nothing more. The mark is on its code object,
    so it follows a rename or a move. A method's own mark wins over that of its class.
    """

    def decorate(target: Marked) -> Marked:
        for member in vars(target).values() if isinstance(target, type) else [target]:
            function = inspect.unwrap(getattr(member, "fget", member))
            if inspect.isfunction(function):
                _marks.setdefault(function.__code__, mark)
        return target

    return decorate


def mark_on(code: CodeType) -> str | None:
    """The mark that `marked` put on this code, if any."""
    return _marks.get(code)


def tuned_step_ran(options: tuple[str, ...], replayed: bool, updated: object | None) -> None:
    """Does nothing. `tune_step`'s steps call it as they end, and a watch wraps it.

    Args:
        options: The names of the options in use.
        replayed: Whether the backward pass was a CUDA graph's, which torch's hooks do not see.
        updated: The optimizer, if its step was a graph's too.
    """

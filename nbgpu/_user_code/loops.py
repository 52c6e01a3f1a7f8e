"""Finds the `for epoch in range(n)` loops that are running, and how far each has come."""

import ast
import functools
import operator
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sized
from inspect import getattr_static
from types import FrameType
from typing import NamedTuple

from nbgpu._user_code.holders import variables_of
from nbgpu._user_code.source import is_users_file, own_statements, scope_at, source_of

_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_PROGRESS_BARS = ("tqdm", "tqdm_notebook", "progress_bar", "master_bar", "track")
_LIGHTNING_EPOCHS = [
    ast.parse(expression, mode="eval").body
    for expression in ("self.epoch_progress.current.completed", "self.max_epochs")
]


class Loop(NamedTuple):
    """A running loop of known length."""

    place: tuple[str, int]  # its file and line
    variable: str
    done: int  # whole turns
    total: int
    may_break: bool = False


def running_loops() -> list[Loop]:
    """The loops of known length around the caller, outermost first. No user's code is run."""
    # A list that held this frame too would be a cycle, and keep every caller's variables alive.
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return [loop for frame in reversed(frames) for loop in _loops_in(frame)]


def _loops_in(frame: FrameType) -> Iterator[Loop]:
    code, module = frame.f_code, frame.f_globals.get("__name__") or ""
    if module.endswith(".loops.fit_loop") and code.co_name == "run":  # Lightning's is a `while`
        done, total = (_value(each, variables_of(frame)) for each in _LIGHTNING_EPOCHS)
        if isinstance(total, int) and isinstance(done, int) and done < total:
            yield Loop((code.co_filename, 0), "epoch", done, total)
    is_users = is_users_file(code.co_filename)
    # Trainers such as fastai's and Hugging Face's count their epochs with `range` too.
    may_train = "range" in code.co_names and module.partition(".")[0] not in ("torch", "nbgpu")
    if not (may_train or is_users) or code.co_name.endswith("comp>"):
        return
    if around := _for_statements(source_of(code.co_filename), frame.f_lineno or 0):
        variables = ChainMap(variables_of(frame), frame.f_globals)
        for statement, name, may_break in around:
            turns, now = _range_of(statement.iter, variables), variables.get(name)
            # A library's other loops, such as the kernel's event loop, say nothing of training.
            if turns and type(now) is int and now in turns and (is_users or "epoch" in name):
                place = code.co_filename, statement.lineno
                yield Loop(place, name, turns.index(now), len(turns), may_break)


@functools.lru_cache(maxsize=256)
def _for_statements(source: str, line: int) -> list[tuple[ast.For, str, bool]]:
    """Those whose body holds a line, each with its variable and whether it may be left early."""
    return [
        (each, each.target.id, _may_break(each))
        for each in own_statements(scope_at(source, line))
        if isinstance(each, ast.For)
        and isinstance(each.target, ast.Name)
        and each.body[0].lineno <= line <= (each.body[-1].end_lineno or 0)
    ]


def _may_break(loop: ast.For) -> bool:
    statements = list(own_statements(loop))
    inner = [each for each in statements if isinstance(each, ast.For | ast.While)]
    of_inner = {each for other in inner for each in own_statements(other)}
    return any(
        isinstance(each, ast.Return) or (isinstance(each, ast.Break) and each not in of_inner)
        for each in statements
    )


def _range_of(node: ast.expr, variables: Mapping[str, object]) -> range | None:
    """The range that a loop goes through, also behind a progress bar."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [first, *_] as arguments):
            if name in _PROGRESS_BARS:
                return _range_of(first, variables)
            bounds = [n for each in arguments if type(n := _value(each, variables)) is int]
            is_range = name in ("range", "trange") and len(bounds) == len(arguments) <= 3
            return range(*bounds) if is_range and bounds[2:] != [0] else None
    value = _value(node, variables)
    value = getattr_static(value, "iterable", value)  # tqdm's
    return value if isinstance(value, range) else None


def _value(node: ast.expr, variables: Mapping[str, object]) -> object:
    """The value of an expression such as `CFG.epochs + 1`; None if that would run any code."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return variables.get(name)
        case ast.Attribute(owner, name):
            return getattr_static(_value(owner, variables), name, None)
        case ast.Subscript(owner, ast.Constant(key)):
            table = _value(owner, variables)
            return dict.get(table, key) if isinstance(table, dict) else None
        case ast.Call(ast.Name("len"), [argument]):
            sized = _value(argument, variables)
            is_plain = type(sized).__name__ in ("list", "tuple", "ndarray", "Tensor")
            return len(sized) if is_plain and isinstance(sized, Sized) else None
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            a, b = _value(left, variables), _value(right, variables)
            if type(a) is int and type(b) is int and b:
                return _ARITHMETIC[type(sign)](a, b)
    return None

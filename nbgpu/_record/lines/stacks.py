"""From a stack to the user's line on it and the library call beneath."""

import ast
import functools
import linecache
import opcode
import re
from types import CodeType
from typing import NamedTuple

from nbgpu._record.lines import stages
from nbgpu._user_code.source import Stack, is_users_text, parse, position

_RESUME = opcode.opmap["RESUME"]
_TRUTH_TESTS = frozenset(
    number
    for name, number in opcode.opmap.items()
    if re.fullmatch(r"TO_BOOL|UNARY_NOT|(POP_)?JUMP_(FORWARD_)?IF_(TRUE|FALSE)(_OR_POP)?", name)
)
# These only pass calls along, so they say nothing about what is slow.
_PLUMBING = (
    "torch.nn.modules.module",
    "torch.utils.data",
    "torchvision.datasets",
    "fastai.data",
    "fastcore",
    "fasttransform",
    "plum",
    "nbgpu",
)


class Place(NamedTuple):
    """What a stack was doing: its stage, the user's line, and the library call beneath."""

    stage: str
    in_worker: bool = False
    file: str | None = None
    line: int | None = None
    call: str | None = None
    libraries: tuple[str, ...] = ()


def locate(stack: Stack) -> Place:
    # A signal is often handled on entering a function, which has then used no time yet.
    if len(stack) > 1 and stack[0][0].co_code[max(0, stack[0][1])] == _RESUME:
        stack = stack[1:]
    marks = [stages.mark_of(code, module) for code, _, module in stack]
    # What is above the fetch is the loop, or in a forked worker a stale copy of it.
    edge = next((i for i, mark in enumerate(marks) if mark in stages.FETCH_EDGES), None)
    in_worker = edge is not None and marks[edge] == stages.WORKER_LOOP
    stack, marks = stack[:edge], marks[:edge]
    user = next(
        (i for i, (code, _, _) in enumerate(stack) if is_users_text(code.co_filename)), None
    )
    beneath = stack[:user]
    leaf_call = _callee(*stack[0][:2]) if stack else None
    if edge is None:
        caller = beneath[-1][2] if beneath else None
        stage = stages.in_loop(set(marks), caller, leaf_call, stack[0][2])
    else:
        calls = {_callee(*at[:2]) for at, m in zip(stack, marks, strict=True) if m == stages.FORK}
        stage = stages.in_fetch(set(marks), calls, user is not None, in_worker)
    telling = [
        (code, offset, module)
        for code, offset, module in beneath
        if not (module.startswith(_PLUMBING) or code.co_qualname.startswith("Compose."))
    ]
    if user is None and edge is None:
        telling = telling[:1]
    if stack and stack[0][2].startswith("nbgpu."):
        leaf_call = None  # our own variables' names would mean nothing to the user
    call = f"{telling[-1][2]}.{telling[-1][0].co_qualname}" if telling else leaf_call
    libraries = tuple(sorted({stages.library_of(module) for _, _, module in telling}))
    if user is None:
        return Place(stage, in_worker, None, None, call, libraries)
    code, offset, _ = stack[user]
    return Place(stage, in_worker, code.co_filename, _line_at(code, offset), call, libraries)


def _line_at(code: CodeType, offset: int) -> int:
    """An instruction's line. A loop's jump may have none, and gets that of the one before it."""
    lines = [line for start, _, line in code.co_lines() if line and start <= offset]
    return lines[-1] if lines else code.co_firstlineno


def is_truth_test(code: CodeType, offset: int) -> bool:
    """Whether an instruction takes the truth of a value, as in `if loss.isnan():`."""
    return code.co_code[max(0, offset)] in _TRUTH_TESTS


def _callee(code: CodeType, offset: int) -> str | None:
    """What an instruction calls, as written: C functions have no frame to name them."""
    if is_truth_test(code, offset):
        return "bool"
    return _cached_callee(code.co_filename, code, offset)  # equal code may come from two files


@functools.lru_cache(maxsize=4096)
def _cached_callee(file: str, code: CodeType, offset: int) -> str | None:
    first, last, start, end = position(code, offset)
    if first is None or last is None or start is None:
        return None
    lines = [line.encode() for line in linecache.getlines(file)[first - 1 : last]]
    if not lines:
        return None
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    match parse(f"({b''.join(lines).decode(errors='replace')})").body:
        case [ast.Expr(ast.Call(func=function))]:
            return _dotted(function)
    return None


def _dotted(node: ast.expr) -> str:
    """A callee as written: `gc.collect`, or `.item` for a method of something with no name."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""

"""What the instruction that a frame has reached does, from its bytecode and its source."""

import ast
import functools
import itertools
import linecache
import opcode
import re
from types import CodeType

from nbgpu._user_code.source import parse, position

_RESUME = opcode.opmap["RESUME"]
_HANDLE_SIGNALS = ("CALL", "JUMP_BACKWARD")
_TRUTH_TESTS = frozenset(
    number
    for name, number in opcode.opmap.items()
    if re.fullmatch(r"TO_BOOL|UNARY_NOT|(POP_)?JUMP_(FORWARD_)?IF_(TRUE|FALSE)(_OR_POP)?", name)
)


def line_at(code: CodeType, offset: int) -> int:
    """An instruction's line. A loop's jump may have none, and gets that of the one before it."""
    lines = [line for start, _, line in code.co_lines() if line and start <= offset]
    return lines[-1] if lines else code.co_firstlineno


def is_entry(code: CodeType, offset: int) -> bool:
    """Whether it is the one with which a function starts, or a generator goes on."""
    return code.co_code[max(0, offset)] == _RESUME


@functools.lru_cache(maxsize=1024)
def subscripts_before(code: CodeType, offset: int) -> list[int]:
    """The offsets of the subscripts between a call and the one before, which handle no signal."""
    instructions = [(at, opcode.opname[code.co_code[at]]) for at in range(offset, 0, -2)]
    earlier = [each for each in instructions if each[1] != "CACHE"][1:]
    since = itertools.takewhile(lambda each: not each[1].startswith(_HANDLE_SIGNALS), earlier)
    return [at for at, name in since if name.endswith(("_SUBSCR", "_SLICE"))]


def is_truth_test(code: CodeType, offset: int) -> bool:
    """Whether an instruction takes the truth of a value, as in `if loss.isnan():`."""
    return code.co_code[max(0, offset)] in _TRUTH_TESTS


def callee(code: CodeType, offset: int) -> str | None:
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

"""Tells the user's code from libraries', and reads its source."""

import ast
import functools
import linecache
import os
import re
import sysconfig
import tokenize  # noqa: F401  # linecache imports it lazily, which a sampling thread must not do
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from nbgpu._machine.host import shell
from nbgpu._user_code.parser import parse_in_turn

_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
_LIBRARY_STARTS = (*(f"{folder}{os.sep}" for folder in _LIBRARY_FOLDERS), "<frozen")
_LIBRARY_MARKS = ("site-packages", "dist-packages", "torchinductor_")
_TYPED = ("<ipython-input", "<stdin>", "<python-input")
Function = ast.FunctionDef | ast.AsyncFunctionDef
TIMED = "<timed exec>"  # the file of a `%%time` cell's body, whose source IPython does not keep


# Innermost first: (code, offset of the running instruction, module). It holds no frames, which
# would keep the user's tensors alive.
Stack = list[tuple[CodeType, int, str]]
Point = tuple[int, int]  # a line from 1, and a column in UTF-8 bytes, as in the syntax tree

_sources: dict[str, tuple[list[str], str]] = {}  # linecache's lines, and the same joined
_spans: dict[tuple[int, int], tuple[CodeType, Point, Point]] = {}  # the code keeps its id taken
_MAX_SPANS = 1024


@dataclass
class Excerpt:
    """A top-level statement of the user's code, such as a class or function that a fix edits."""

    source: str
    line: int  # where it begins


@functools.lru_cache(maxsize=4096)
def is_users_file(file: str) -> bool:
    """Whether code is the user's. That with no file (`python -c`, `%%time`, `exec`) counts."""
    return not (file.startswith(_LIBRARY_STARTS) or any(mark in file for mark in _LIBRARY_MARKS))


def is_users_text(file: str) -> bool:
    """Whether its lines can be shown as the user's: not so for a dataclass's `__init__`, say."""
    return file.startswith(_TYPED) if file.startswith("<") else is_users_file(file)


def is_top_level(code: CodeType) -> bool:
    """Whether it is a module's or a cell's own code, which Colab's IPython 7 names for its line."""
    return code.co_name.startswith(("<module>", "<cell line"))


def source_of(file: str) -> str:
    if file == TIMED and (session := shell()):
        running = session.history_manager.input_hist_raw[-1]
        header, python = split_cell(running, session.transform_cell)
        return python if "%%time" in header else ""
    lines = linecache.getlines(file)
    known = _sources.get(file)
    if known is None or known[0] is not lines:  # the same string each time makes caches quick
        known = _sources[file] = lines, "".join(lines)
    return known[1]


def text_at(file: str, line: int) -> str | None:
    """A line of source, without its indentation."""
    return linecache.getline(file, line).strip() or None


@functools.lru_cache(maxsize=256)
def split_cell(cell: str, transform: Callable[[str], str]) -> tuple[str, str]:
    """A cell's `%%` lines and the blank ones around them, and the Python that its body runs as."""
    magics = re.match(r"(?:\s*%%(\w*).*\n)*((?:[ \t\r]*\n)*)", cell)
    assert magics
    # Under `%%gpu` lines are numbered as in the cell, where the magic is the first.
    blank = "\n" * (1 + magics[2].count("\n")) if magics[1] == "gpu" else ""
    return magics[0], blank + transform(cell[magics.end() :]).replace("\r\n", "\n")


def file_label(file: str) -> str:
    """`cell 4` for a notebook's cell, and otherwise the path."""
    number = _cell_number(file)
    return f"cell {number}" if number else file


def is_cell(file: str) -> bool:
    return file.startswith("<") or bool(_cell_number(file))


def is_running_cell(file: str) -> bool:
    session = shell()
    latest = len(session.history_manager.input_hist_raw) - 1 if session else None
    return file == TIMED or _cell_number(file) == latest


def _cell_number(file: str) -> int:
    """The latest cell with that file's text, or 0."""
    session = shell()
    if session is None or "ipy" not in file:
        return 0
    count = len(session.history_manager.input_hist_raw)
    return _latest_cell_with(source_of(file).strip(), session, count)


@functools.lru_cache(maxsize=256)
def _latest_cell_with(text: str, session: Any, count: int) -> int:
    history = session.history_manager
    for number in reversed(range(1, count)):
        raw, python = history.input_hist_raw[number], history.input_hist_parsed[number]
        body = split_cell(raw, session.transform_cell)[1] if raw.lstrip()[:2] == "%%" else raw
        if text in (body.strip(), python.replace("\r\n", "\n").strip()):
            return number
    return 0


@functools.lru_cache(maxsize=64)
def parse(source: str) -> ast.Module:
    """The tree of a piece of source; an empty one if it is not valid Python."""
    try:
        return parse_in_turn(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def excerpt_at(source: str, line: int) -> Excerpt | None:
    """The top-level statement around a line, with those that semicolons join to it."""
    first = last = 0
    for node in parse(source).body:
        if first_line(node) > last:
            if last >= line:
                break
            first = first_line(node)
        last = node.end_lineno or 0
    if not 0 < first <= line <= last:
        return None
    return Excerpt("\n".join(source.split("\n")[first - 1 : last]), first)


def first_line(node: ast.stmt) -> int:
    """Where a statement begins, with its decorators."""
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(maxsize=1024)
def scope_at(source: str, line: int) -> ast.Module | Function:
    """The innermost function around a line, or else the module."""
    scope: ast.Module | Function = parse(source)
    nodes: list[ast.AST] = [scope]
    for node in nodes:  # only down the statements that hold the line: a file may be long
        if not isinstance(node, ast.stmt) or spans(node, line):
            scope = node if isinstance(node, Function) else scope
            nodes += statements_in(node)
    return scope


def spans(node: ast.stmt, *lines: int) -> bool:
    return all(node.lineno <= line <= (node.end_lineno or 0) for line in lines)


def start_of(node: ast.stmt | ast.expr) -> Point:
    return node.lineno, node.col_offset


def end_of(node: ast.stmt | ast.expr) -> Point:
    return node.end_lineno or 0, node.end_col_offset or 0


def offset(source: str, point: Point) -> int:
    """The index in `source` of a point."""
    *above, line = source.split("\n")[: point[0]]
    return sum(len(each) + 1 for each in above) + len(line.encode()[: point[1]].decode())


def statements_in(node: ast.AST) -> list[ast.AST]:
    """A node's own statements, with the clauses that hold more, such as `except`."""
    kinds = ast.stmt, ast.ExceptHandler, ast.match_case
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, kinds)]


def own_statements(scope: ast.AST) -> Iterator[ast.stmt]:
    """A scope's statements, outermost first, leaving out nested functions and classes."""
    for node in statements_in(scope):
        if not isinstance(node, Function | ast.ClassDef):
            if isinstance(node, ast.stmt):
                yield node
            yield from own_statements(node)


def own_nodes(statement: ast.AST) -> Iterator[ast.AST]:
    """A statement's expressions, but not those of the block beneath it."""
    block = statements_in(statement)
    for child in ast.iter_child_nodes(statement):
        if child not in block:
            yield from ast.walk(child)


def assigned_in(nodes: Iterable[ast.AST]) -> set[str]:
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def root_of(name: str) -> str:
    """The variable that an expression such as `self.loaders[0]` starts with."""
    return name.replace("[", ".").partition(".")[0]


def last_line(code: CodeType) -> int:
    return max(line or 0 for *_, line in code.co_lines())


def capture(frame: FrameType | None) -> Stack:
    stack = []
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti, frame.f_globals.get("__name__") or ""))
        frame = frame.f_back
    return stack


def position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    return next(islice(code.co_positions(), max(0, offset) // 2, None))


def span_of(code: CodeType, offset: int) -> tuple[Point, Point]:
    """Where the expression that an instruction evaluates begins and ends."""
    key = id(code), offset  # a module's code is slow to hash, as well as to search
    if not (known := _spans.get(key)):
        line, end_line, column, end_column = (each or 0 for each in position(code, offset))
        if len(_spans) >= _MAX_SPANS:
            _spans.clear()
        known = _spans[key] = code, (line, column), (end_line, end_column)
    return known[1:]

"""Reads the source of the user's code."""

import ast
import functools
import linecache
import re
import tokenize  # noqa: F401  # linecache imports it lazily, which a sampling thread must not do
from types import CodeType

from nbgpu._machine.platform import shell
from nbgpu._record.recording import Binding, Excerpt

Function = ast.FunctionDef | ast.AsyncFunctionDef
TIMED = "<timed exec>"  # the file of a `%%time` cell's body, whose source IPython does not keep


def source_of(file: str) -> str:
    if file == TIMED and (session := shell()):
        running = session.history_manager.input_hist_raw[-1]
        magics = re.match(r"(\s*%%.*\n)+", running)
        is_timed = magics and "%%time" in magics[0]
        return session.transform_cell(running[magics.end() :]) if magics and is_timed else ""
    return "".join(linecache.getlines(file))


def file_label(file: str) -> str:
    """`cell 4` for a notebook's cell, and otherwise the path."""
    session = shell()
    if session is None or "ipy" not in file:
        return file
    history = session.history_manager
    text = source_of(file).strip()
    for number in reversed(range(1, len(history.input_hist_raw))):
        raw = history.input_hist_raw[number].strip()
        if raw.startswith("%%"):
            raw = session.transform_cell(raw.partition("\n")[2]).strip()
        if text in (raw, history.input_hist_parsed[number].strip()):
            return f"cell {number}"
    return file


@functools.lru_cache(maxsize=64)
def parse(source: str) -> ast.Module:
    """The tree of a piece of source; an empty one if it is not valid Python."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def excerpt_at(source: str, line: int) -> Excerpt | None:
    """The top-level statement around a line."""
    for node in parse(source).body:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        if first <= line <= (node.end_lineno or 0):
            return Excerpt("\n".join(source.split("\n")[first - 1 : node.end_lineno]), first)
    return None


def binding_at(name: str, code: CodeType, line: int) -> Binding:
    """A binding that a fix has to edit, on a line of `code`."""
    source = source_of(code.co_filename)
    function = getattr(scope_at(source, line), "name", None)
    return Binding(name, file_label(code.co_filename), line, function, excerpt_at(source, line))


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


def statements_in(node: ast.AST) -> list[ast.AST]:
    """With the clauses that hold statements, such as `except`."""
    kinds = ast.stmt, ast.ExceptHandler, ast.match_case
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, kinds)]

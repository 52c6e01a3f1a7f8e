"""Tells from a loop's source whether a line makes what the model then learns from."""

import ast
import functools
import linecache
import re
from collections.abc import Iterable, Sequence

from nbgpu._user_code.source import (
    Function,
    own_nodes,
    own_statements,
    parse,
    scope_at,
    source_of,
    spans,
)

Call = tuple[str, int]  # a file and a line

STEPS_AN_ENVIRONMENT = re.compile(r"env\w*\.(step|reset)\(")
_LEARNS = re.compile(r"backward|learn|optimi[sz]e\w*|train\w*_(step|batch)")
# What is assigned to these names, or comes of calling them, is the model's work.
_MODELS_OWN = re.compile(r"loss|criterion|logits|forward|^(model|net)$")


def environments_line(calls: Iterable[Call]) -> Call | None:
    """Of a stack's lines, the one that steps an environment of reinforcement learning."""
    return next((c for c in calls if STEPS_AN_ENVIRONMENT.search(linecache.getline(*c))), None)


def feeding_line(calls: Sequence[Call], stepping: Sequence[Call]) -> Call | None:
    """Of a stack's lines, innermost first, the one whose result flows into a backward pass.

    `stepping` are the lines that led to one, perhaps through a function of another cell.
    """
    for file, line in calls:
        known = tuple(at for where, at in stepping if where == file)
        feeds = _feeds(source_of(file), line, known)
        if feeds is not None:
            return (file, line) if feeds else None
    return None


@functools.lru_cache(maxsize=512)
def _feeds(source: str, line: int, stepping: tuple[int, ...]) -> bool | None:
    """Whether training uses the line's result; None if the function around it does not train."""
    learners = _functions_that_learn(source)
    statements = list(own_statements(scope_at(source, line)))
    steps = [each for each in statements if _learns(own_nodes(each), learners)]
    steps += [each for at in stepping for each in _at_line(statements, at)]
    if not steps:
        return None
    needed = {name for step in steps for name in _names(own_nodes(step))}
    feeders: list[ast.stmt] = []
    while more := [each for each in statements if each not in feeders and _sets(each) & needed]:
        feeders += more
        needed.update(name for each in more for name in _names(own_nodes(each)))
    return any(
        each in feeders
        and not any(map(_MODELS_OWN.search, _sets(each) | _callees(own_nodes(each))))
        for each in _at_line(statements, line)
    )


def _at_line(statements: list[ast.stmt], line: int) -> list[ast.stmt]:
    return [each for each in statements if spans(each, line)][-1:]


@functools.lru_cache(maxsize=16)
def _functions_that_learn(source: str) -> frozenset[str]:
    functions = (node for node in ast.walk(parse(source)) if isinstance(node, Function))
    return frozenset(each.name for each in functions if _learns(ast.walk(each), frozenset()))


def _learns(nodes: Iterable[ast.AST], learners: frozenset[str]) -> bool:
    return any(name in learners or _LEARNS.fullmatch(name) for name in _callees(nodes))


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _callees(nodes: Iterable[ast.AST]) -> set[str]:
    called = (node.func for node in nodes if isinstance(node, ast.Call))
    return {getattr(each, "attr", None) or getattr(each, "id", "") for each in called}


def _sets(statement: ast.stmt) -> set[str]:
    """The variables that it assigns or changes, as `rows[i] = x` and `buffer.add(x)` do."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner), [_, *_])):
            return _names(ast.walk(owner))
    stored = (n for n in own_nodes(statement) if isinstance(getattr(n, "ctx", None), ast.Store))
    return {name for node in stored for name in _names(ast.walk(getattr(node, "value", node)))}

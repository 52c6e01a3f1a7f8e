"""Finds in the user's source the lists and sums that grow at each step."""

import ast
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType

import torch

from nbgpu._record.out_of_memory.scopes import Scope, users_code
from nbgpu._record.out_of_memory.tensors import has_graph, is_a
from nbgpu._user_code.holders import value_of
from nbgpu._user_code.source import (
    assigned_in,
    last_line,
    own_statements,
    root_of,
    scope_at,
    source_of,
    spans,
    statements_in,
)

CONTAINERS = (list, dict, deque, defaultdict)


@dataclass
class Pile:
    """What a line adds to, as in `outputs.append(out)` or `total += loss`."""

    name: str
    value: object
    root: object  # the value of the variable that the name starts with, such as `self`
    file: str
    line: int

    def path_from(self, root: str) -> str:
        """Its name, given another for its root."""
        return root + self.name.removeprefix(root_of(self.name))


def piles_in(scope: Scope) -> Iterator[Pile]:
    """What a running loop adds to without starting afresh, unless the step goes on to use it."""
    used = {ast.unparse(loop.iter) for loop in scope.loops if isinstance(loop, ast.For)} | {
        ast.unparse(node.value)
        for node in ast.walk(scope.tree)
        if isinstance(node, ast.Attribute) and node.attr == "backward"
    }
    names = scope.frame.f_globals | scope.variables
    statements = [each for loop in scope.loops[:1] for each in own_statements(loop)]
    loops = [*scope.loops[:1], *(s for s in statements if isinstance(s, ast.For | ast.While))]
    for statement in statements:
        if (target := _added_to(statement)) and ast.unparse(target) not in used:
            body = own_statements([loop for loop in loops if spans(loop, statement.lineno)][-1])
            others = (each for each in body if not statements_in(each) and not _added_to(each))
            if ast.unparse(target) not in assigned_in(others):
                yield from _pile(statement, target, names, scope.frame.f_code)


def piles_of(values: Iterable[object], namespace: Mapping[str, object]) -> Iterator[Pile]:
    """The attributes and globals that the user's functions and methods among `values` add to."""
    for value in values:
        for code in users_code(value):
            if code.co_name == "__init__":
                continue
            names = {name: namespace.get(name) for name in code.co_names}
            names |= dict.fromkeys(code.co_varnames)
            names |= dict.fromkeys(code.co_varnames[:1], value)  # `self`
            tree = scope_at(source_of(code.co_filename), last_line(code))
            for statement in () if isinstance(tree, ast.Module) else own_statements(tree):
                if target := _added_to(statement):
                    yield from _pile(statement, target, names, code)


def _pile(
    statement: ast.stmt, target: ast.expr, names: Mapping[str, object], code: CodeType
) -> Iterator[Pile]:
    value = value_of(target, names)
    # A tensor that is only added to stays the same size, unless it keeps each addend's graph.
    is_joined = is_a(value, torch.Tensor) and "cat(" in ast.unparse(statement)
    if type(value) in CONTAINERS or has_graph(value) or is_joined:
        name = ast.unparse(target)
        yield Pile(name, value, names[root_of(name)], code.co_filename, statement.lineno)


def _added_to(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(target, "append" | "extend"))):
            return target
        case ast.AugAssign(target, ast.Add()):
            return target
        case ast.Assign([ast.Subscript(target, key)]) if not isinstance(key, ast.Constant):
            return target
        case ast.Assign([target], ast.BinOp(first, ast.Add())):
            return target if ast.unparse(target) == ast.unparse(first) else None
        case ast.Assign([target], ast.Call(args=[ast.List([one, _]) | ast.Tuple([one, _]), *_])):
            return target if ast.unparse(target) == ast.unparse(one) else None
    return None

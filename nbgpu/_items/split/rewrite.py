"""Syntax-tree surgery that lets a function stop before a statement and go on from it later."""

import ast
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

# Calls inside these run conditionally, repeatedly or later, so they must stay where they are.
_SEALED = (
    *(ast.BoolOp, ast.Compare, ast.IfExp, ast.Lambda, ast.NamedExpr, ast.JoinedStr),
    *(ast.DictComp, ast.GeneratorExp, ast.ListComp, ast.SetComp),
)
_Simple = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return


class _Unsplit(ast.If):
    """Runs `orelse`, whose calls stay nested. Released caches may resume in the dead `body`."""


class _Hoister(ast.NodeTransformer):
    """Gives each call and each subscript a statement of its own, unless that reorders effects."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        self._rebound = {node.target.id for node in nodes if isinstance(node, ast.NamedExpr)}
        self._rebound.update(*(n.names for n in nodes if isinstance(n, ast.Global | ast.Nonlocal)))
        self._hoisted: dict[_Simple, ast.Name] = {}

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for statement in statements:
            for inner in _inner_blocks(statement):
                inner[:] = self.block(inner)
            first, parts = len(self._hoisted), [statement]
            if isinstance(statement, _Simple) and statement.value:
                statement.value = self.visit(statement.value)
                parts = list(self._in_order([*self._hoisted, statement], first))
            result += parts
        return result

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _SEALED) or _is_super(node):
            return node
        if not isinstance(node := self.generic_visit(node), ast.Call | ast.Subscript):
            return node
        name = f"_nbgpu_{len(self._hoisted) + 1}"
        step = ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], node), node)
        return self._hoisted.setdefault(step, ast.copy_location(ast.Name(name, ast.Load()), node))

    def _in_order(self, steps: list[_Simple], start: int) -> Iterator[ast.stmt]:
        """Puts a step that overtakes something back, up to the step that holds them both."""
        for end, step in enumerate(steps[start:], start + 1):
            held = steps[start:end]
            roots = (s if isinstance(s, ast.AugAssign) else s.value or s for s in steps[end:])
            later = [n for root in roots for n in ast.walk(root) if isinstance(n, ast.expr)]
            is_open = any(self._hoisted[inner] in later for inner in held[:-1])
            if not is_open and not any(self._overtakes(s, later) for s in held):
                memo: dict[int, ast.expr | None] = {}  # makes deepcopy put calls for their names
                memo.update((id(self._hoisted[s]), deepcopy(s.value, memo)) for s in held[:-1])
                whole = _Unsplit(ast.Constant(False), [*held], [deepcopy(step, memo)])
                binds = any(isinstance(node, ast.NamedExpr) for node in ast.walk(step))
                yield ast.copy_location(whole, step) if held[1:] or binds else step
                start = end

    def _overtakes(self, step: ast.stmt, later: list[ast.expr]) -> bool:
        """Whether `step` would run before an effect on its left, or a read of what it is handed."""
        calls = [node for node in ast.walk(step) if isinstance(node, ast.Call)]
        handed = [getattr(part, "value", part) for c in calls for part in (c.func, *c.keywords)]
        handed += [argument for call in calls for argument in call.args]
        heads = {(n.lineno, n.col_offset) for n in later if isinstance(n, ast.Call | ast.Subscript)}
        inert = {n for e in later if isinstance(e, ast.Lambda) or _is_super(e) for n in ast.walk(e)}
        return any(
            ast.dump(n.value) in map(ast.dump, handed) and (n.lineno, n.col_offset) not in heads
            if isinstance(n, ast.Attribute | ast.Starred)  # a callee is still read on resuming
            else isinstance(n, ast.Call | ast.Subscript) or getattr(n, "id", "") in self._rebound
            for n in later
            if (n.end_lineno, n.end_col_offset) <= (step.lineno, step.col_offset) and n not in inert
        )


def one_call_a_statement(function: ast.FunctionDef) -> list[ast.stmt]:
    """The function's body, with `f(g(x))` turned into `a = g(x); b = f(a); b`."""
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and _is_super(node) and not node.args:
            # The bare form reads the function's first argument, which a resumed half lacks.
            first = [*function.args.posonlyargs, *function.args.args][0].arg
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(first, ast.Load())]
    return _Hoister(list(ast.walk(ast.fix_missing_locations(function)))).block(function.body)


def stopping_points(block: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that a function can be resumed at: those outside loops and `with`."""
    parts = (part for s in block for part in ([s], *map(stopping_points, _inner_blocks(s))))
    points = (point for part in parts for point in part)
    return sorted(points, key=lambda p: isinstance(p, _Unsplit))  # caches hold the others' numbers


def with_prologues(block: list[ast.stmt], prologues: dict[ast.stmt, ast.stmt]) -> list[ast.stmt]:
    """A copy of `block` with a statement put before each stopping point."""
    result = []
    for statement in block:
        inner = [with_prologues(inner, prologues) for inner in _inner_blocks(statement)]
        result += [prologues[statement], _with_blocks(statement, inner)]
    return result


def remainder(block: list[ast.stmt], point: ast.stmt, first: ast.stmt) -> list[ast.stmt]:
    """What is left to run on reaching `point`, with `first` in its place."""
    for place, statement in enumerate(block):
        if statement is point:
            return [first, *block[place + 1 :]]
        for inner in _inner_blocks(statement):
            if rest := remainder(inner, point, first):
                if isinstance(statement, ast.Try):  # its handlers still apply
                    rest = [_with_blocks(statement, [rest])]
                return [*rest, *block[place + 1 :]]
    return []


def names_needed(block: list[ast.stmt], assigned: set[str]) -> set[str]:
    """The names that `block` may read before it sets them. Adds those it sets to `assigned`."""
    needed: set[str] = set()
    for statement in block:
        if isinstance(statement, ast.If):
            branches = set(assigned), set(assigned)
            needed |= _names(statement.test) - assigned
            needed |= names_needed(statement.body, branches[0])
            needed |= names_needed(statement.orelse, branches[1])
            assigned |= branches[0] & branches[1]
        elif isinstance(statement, ast.Try):
            needed |= names_needed([*statement.body, *statement.orelse], set(assigned))
            for part in (*statement.handlers, *statement.finalbody):
                needed |= _names(part) - assigned
        elif isinstance(statement, ast.Assign):
            nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            needed |= {node.id for node in nodes if isinstance(node.ctx, ast.Load)} - assigned
            for target in statement.targets:
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                assigned |= {part.id for part in parts if isinstance(part, ast.Name)}
        else:
            needed |= _names(statement) - assigned
    return needed


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _is_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"


def _inner_blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, ast.If):
        return [statement.body, statement.orelse][: 1 if isinstance(statement, _Unsplit) else 2]
    # Stopping inside a try with a `finally` would run that twice.
    return [statement.body] if isinstance(statement, ast.Try) and not statement.finalbody else []


def _with_blocks(statement: ast.stmt, blocks: list[list[ast.stmt]]) -> ast.stmt:
    fields = dict(ast.iter_fields(statement), **dict(zip(("body", "orelse"), blocks, strict=False)))
    return ast.copy_location(type(statement)(**fields), statement)

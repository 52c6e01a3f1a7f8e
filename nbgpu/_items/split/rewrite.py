"""Syntax-tree surgery that lets a function stop before a statement and go on from it later."""

import ast
from collections.abc import Iterator
from typing import Any

# Calls inside these run conditionally, repeatedly or later, so they must stay where they are.
_SEALED = (
    *(ast.BoolOp, ast.Compare, ast.IfExp, ast.Lambda, ast.NamedExpr, ast.JoinedStr),
    *(ast.DictComp, ast.GeneratorExp, ast.ListComp, ast.SetComp),
)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


class _Hoister(ast.NodeTransformer):
    """Gives each call and each subscript a statement of its own, in the order they run."""

    def __init__(self) -> None:
        self._count = 0
        self._hoisted: list[ast.stmt] = []

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result = []
        for statement in statements:
            if isinstance(statement, _SIMPLE) and statement.value:
                self._hoisted = []
                statement.value = self.visit(statement.value)
                result += self._hoisted
            for inner in _inner_blocks(statement):
                inner[:] = self.block(inner)
            result.append(statement)
        return result

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _SEALED) or _is_super(node):
            return node
        self.generic_visit(node)
        if not isinstance(node, ast.Call | ast.Subscript):
            return node
        self._count += 1
        name = f"_nbgpu_{self._count}"
        self._hoisted.append(
            ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], node), node)
        )
        return ast.copy_location(ast.Name(name, ast.Load()), node)


def one_call_a_statement(function: ast.FunctionDef) -> list[ast.stmt]:
    """The function's body, with `f(g(x))` turned into `a = g(x); b = f(a); b`."""
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and _is_super(node) and not node.args:
            # The bare form reads the function's first argument, which a resumed half lacks.
            first = [*function.args.posonlyargs, *function.args.args][0].arg
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(first, ast.Load())]
    return _Hoister().block(function.body)


def stopping_points(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that a function can be resumed at: those outside loops and `with`."""
    for statement in block:
        yield statement
        for inner in _inner_blocks(statement):
            yield from stopping_points(inner)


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
        return [statement.body, statement.orelse]
    # Stopping inside a try with a `finally` would run that twice.
    return [statement.body] if isinstance(statement, ast.Try) and not statement.finalbody else []


def _with_blocks(statement: ast.stmt, blocks: list[list[ast.stmt]]) -> ast.stmt:
    fields = dict(ast.iter_fields(statement)) | dict(zip(("body", "orelse"), blocks, strict=False))
    kind: Any = type(statement)
    copy: ast.stmt = kind(**fields)
    return ast.copy_location(copy, statement)

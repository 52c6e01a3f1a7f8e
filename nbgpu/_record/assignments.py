"""Reads from the user's source where a variable gets its value."""

import ast
from collections.abc import Iterator

from nbgpu._record.user_code import Function, spans, statements_in

Assignment = ast.Assign | ast.AnnAssign | ast.For


def assignments(scope: ast.AST, name: str) -> list[Assignment]:
    """The statements that assign `name`, or the variable that it is a member of, in order."""
    root = name.replace("[", ".").partition(".")[0]
    found = []
    for node in _own_nodes(scope):
        if isinstance(node, Assignment):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            stored = (
                # A key may be computed, so any entry counts.
                ast.unparse(part.value if isinstance(part, ast.Subscript) else part)
                for target in targets
                for part in ast.walk(target)
                if isinstance(getattr(part, "ctx", None), ast.Store)
            )
            if {name, root}.intersection(stored):
                found.append(node)
    return found


def only_passes_on(scope: ast.AST, assignment: Assignment, running: int) -> bool:
    """As in `loader = loaders[phase]`: a fix there would be applied anew for every pass."""
    if isinstance(assignment, ast.For):
        return True
    repeats = isinstance(scope, Function) or any(
        isinstance(node, ast.For | ast.While) and spans(node, running, assignment.lineno)
        for node in _own_nodes(scope)
    )
    return repeats and not any(isinstance(node, ast.Call) for node in ast.walk(assignment))


def settled_by(scope: ast.AST, assignment: Assignment, running: int) -> ast.stmt:
    """The whole of the `if` or loop around an assignment, if that ends above the running line."""
    return next(
        (
            node
            for node in _own_nodes(scope)
            if isinstance(node, ast.stmt)
            and spans(node, assignment.lineno)
            and not spans(node, running)
        ),
        assignment,
    )


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Outermost first, leaving out nested functions and classes."""
    for node in statements_in(scope):
        if not isinstance(node, Function | ast.ClassDef):
            yield node
            yield from _own_nodes(node)

"""Follows a loop from its batch to its backward pass, to see what its loss is made of."""

import ast
import re
from collections.abc import Iterator

_UNKNOWN = "?"
_MOVE = r"\.(to|cuda)\((?![^()]*(dtype|float|double|half|long|int|bool))[^()]*\)"
_COPIES = (
    r"\{(\w+): (\w+) for \(?\1, \2\)? in (?P<of>\w+)\.items\(\)\}",
    r"[\[(](\w+) for \1 in (?P<of>\w+)[\])]",
)
_IN_PLACE = r"\b(\w+)(?:\[[^]]*\])?\.(?:\w+_|pop)\("


def written_loss(loop: ast.For, values: dict[str, object]) -> str:
    """The loss as one expression of `batch`, without the moves to a device.

    It has a `?` for whatever is not assigned in a straight line.
    """
    target, known = loop.target, dict[str, str]()
    match target:
        case ast.Tuple([ast.Name(number), batch]) if type(values.get(number)) is int:  # enumerate
            target = batch
    known.update(_bound(target, "batch"))
    for statement in _straight(loop.body):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(loss, "backward"), [])):
                match loss:
                    case ast.Call(ast.Attribute(_, "scale"), [unscaled]):
                        loss = unscaled
                return _expanded(loss, known)
            case ast.Assign([ast.Tuple(names)], ast.Tuple(parts)) if len(names) == len(parts):
                texts = [_expanded(part, known) for part in parts]
                for name, text in zip(names, texts, strict=True):
                    known.update(_bound(name, text))
            case ast.Assign([name], value):
                known.update(_bound(name, _expanded(value, known)))
            case _:
                stored = (n for n in ast.walk(statement) if type(getattr(n, "ctx", 0)) is ast.Store)
                known.update(pair for node in stored for pair in _bound(node, _UNKNOWN))
        known.update(dict.fromkeys(re.findall(_IN_PLACE, ast.unparse(statement)), _UNKNOWN))
    return _UNKNOWN


def _straight(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements in the order in which they lead to the backward pass."""
    for statement in body:
        is_entered = isinstance(statement, ast.With) or ".backward(" in ast.unparse(statement)
        if is_entered and isinstance(statement, ast.With | ast.If):
            yield from _straight(statement.body)
        else:
            yield statement


def _bound(target: ast.AST, text: str) -> Iterator[tuple[str, str]]:
    """The names that an assignment changes, and what they are then."""
    match target:
        case ast.Name(name):
            yield name, text
        case ast.Tuple(parts) | ast.List(parts):
            for place, part in enumerate(parts):
                yield from _bound(part, f"{text}[{place}]")
        case ast.Subscript(whole) | ast.Attribute(whole) | ast.Starred(whole):
            yield from _bound(whole, _UNKNOWN)


def _expanded(node: ast.AST, known: dict[str, str]) -> str:
    text = re.sub(_MOVE, "", ast.unparse(node))
    for copy in _COPIES:
        text = re.sub(copy, r"\g<of>", text)
    return re.sub(r"(?<![\w.])\w+", lambda name: known.get(name[0], name[0]), text)

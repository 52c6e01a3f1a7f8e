"""Finds the expressions in the user's running code that hold an object, and runs none of it."""

import ast
import functools
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

from nbgpu._user_code.source import TIMED, is_top_level, is_users_text, scope_at, source_of

_MAX_MEMBERS = 200  # looked at in each dict or object
_HOLD_NOTHING = (type, ModuleType, FunctionType, NoneType, str, int, float)
_Member = ast.Attribute | ast.Subscript


class Holder(NamedTuple):
    """An expression that holds what is sought."""

    name: str
    owner: object = None  # whose member it is

    @property
    def frozen(self) -> str | None:
        """The kind of its owner, if that takes no assignment."""
        kind = type(self.owner)
        if issubclass(kind, tuple):
            return "tuple" if kind is tuple else "namedtuple"
        is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
        return "dataclass" if is_frozen else None


class Namespace(NamedTuple):
    """A frame's own variables, or else the globals of its module, and the holders among them."""

    frame: FrameType
    is_local: bool
    holders: list[Holder]  # variables, then their members


def namespaces(holds: Callable[[object], bool]) -> Iterator[Namespace]:
    """The running namespaces that hold a value for which `holds` is true, the outermost first."""
    frames = user_frames()
    for frame in frames:
        variables = variables_of(frame)
        found = _holders_among(variables, holds)
        for chain in _chains(scope_at(source_of(frame.f_code.co_filename), frame.f_lineno)):
            if holds(value_of(chain, variables)):
                owner = value_of(chain.value, variables)
                found += [Holder(ast.unparse(chain), owner)] if _uses_members(owner) else []
        if found:
            yield Namespace(frame, True, found)
    seen = {id(frame.f_globals) for frame in frames if is_top_level(frame.f_code)}
    for frame in frames:
        if id(frame.f_globals) not in seen:
            seen.add(id(frame.f_globals))
            if found := _holders_among(dict(frame.f_globals), holds):
                yield Namespace(frame, False, found)


def _holders_among(variables: dict[str, object], holds: Callable[[object], bool]) -> list[Holder]:
    found = [Holder(name) for name, value in variables.items() if holds(value) and is_public(name)]
    for name, owner in variables.items():
        if not issubclass(type(owner), _HOLD_NOTHING) and is_public(name):
            members = _members(owner, holds)
            found += [Holder(name + each, owner) for each in members if _uses_members(owner)]
    return found


def _members(owner: Any, holds: Callable[[object], bool]) -> list[str]:
    """The members that hold a value, as in `loaders["train"]` and `learn.dls`."""
    kind = type(owner)
    entries: Iterable[tuple[object, object]]
    if kind in (dict, list, tuple):
        entries = list(islice(owner.items() if kind is dict else enumerate(owner), _MAX_MEMBERS))
        return [f"[{key!r}]" for key, value in entries if holds(value) and type(key) in (str, int)]
    if issubclass(kind, tuple):
        entries = zip(getattr(kind, "_fields", ()), tuple.__iter__(owner), strict=False)
    else:
        entries = list(islice(attributes(owner).items(), _MAX_MEMBERS))  # threads may add some
    return [f".{name}" for name, value in entries if holds(value) and is_public(name)]


@functools.lru_cache(maxsize=256)
def _chains(scope: ast.AST) -> list[_Member]:
    """The members of members that code names, such as `cfg.data.train`, too many to search for."""
    members = (node for node in ast.walk(scope) if isinstance(node, _Member))
    deep = {ast.unparse(node): node for node in members if isinstance(node.value, _Member)}
    return list(deep.values())


def value_of(node: ast.expr, variables: Mapping[str, object]) -> object:
    """An expression's value, where that can be had without running anything."""
    match node:
        case ast.Name(name):
            return variables.get(name)
        case ast.Attribute(owner, name):
            return attributes(value_of(owner, variables)).get(name)
        case ast.Subscript(owner, ast.Constant(key)):
            table = value_of(owner, variables)
            if type(table) is dict or type(table) is defaultdict:
                return table.get(key)
            if type(table) is list and type(key) is int and key < len(table):
                return table[key]
    return None


def is_public(name: object) -> bool:
    """Whether a fix may use this name: not a private one, nor IPython's history."""
    return isinstance(name, str) and name.isidentifier() and name[0] != "_" and name != "Out"


def _uses_members(owner: object) -> bool:
    """Whether replacing its members has an effect, unlike a loader's or a progress bar's."""
    kind = type(owner)
    is_wrapper = hasattr(kind, "__iter__") and not issubclass(kind, dict | list | tuple)
    return not is_wrapper or bool(users_methods(owner))


def users_methods(owner: object) -> list[CodeType]:
    """The code of those of an object's methods that the user wrote."""
    members = (member for base in type(owner).__mro__ for member in vars(base).values())
    codes = (member.__code__ for member in members if type(member) is FunctionType)
    return [code for code in codes if is_users_text(code.co_filename)]


def attributes(value: object) -> dict[str, Any]:
    """An instance's own attributes."""
    if issubclass(type(value), _HOLD_NOTHING):
        return {}
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def user_frames() -> list[FrameType]:
    """The user's frames, outermost first. A magic's body stands for the cell around it."""
    frames: dict[object, FrameType] = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        file = code.co_filename
        if is_top_level(code) and (is_users_text(file) or (file == TIMED and source_of(file))):
            frames.setdefault(id(frame.f_globals), frame)
        elif is_users_text(file) and code.co_name[0] != "<":  # no statement fits in a comprehension
            frames[frame] = frame
    return list(frames.values())[::-1]


def variables_of(frame: FrameType) -> dict[str, object]:
    """A copy of a frame's variables, which keeps none of them alive once it is dropped."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 a function's frame keeps this snapshot, and with it a model that the
    # function goes on to delete. Empty it, unless a debugger or `locals()` also uses it.
    is_snapshot = sys.version_info < (3, 13) and frame.f_code.co_flags & 0x1  # CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(snapshot) <= 3 and frame.f_trace is None:
        snapshot.clear()
    return variables

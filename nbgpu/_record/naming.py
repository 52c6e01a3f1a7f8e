"""Finds the variable in which the user's code keeps a loader."""

import ast
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

from nbgpu._record.hooks import Tracked
from nbgpu._record.recording import Binding
from nbgpu._record.user_code import Function, excerpt_at, file_label, scope_at, source_of
from nbgpu._whose import is_users_text

_MAX_MEMBERS = 200  # looked at in each dict or object


def find_binding(loader: Any) -> Binding | None:
    """The outermost variable on the call stack that holds `loader`, or its fastai container."""
    if isinstance(loader, Tracked):
        loader = loader.iterable

    def holds(value: Any) -> bool:
        if hasattr(type(loader), "one_batch"):  # fastai's is replaced with its DataLoaders
            return any(each is loader for each in _attributes(value).get("loaders") or ())
        return value is loader

    frames = [(frame, _variables(frame)) for frame in _user_frames()]
    for search in (_by_name, _by_member):
        for frame, variables in frames:
            if name := search(variables, holds):
                return _bind(name, frame, variables)
        for frame, _ in frames:
            if name := search(dict(frame.f_globals), holds):
                return Binding(name, imported="nbgpu" in frame.f_globals)
    return None


def _bind(name: str, frame: FrameType, variables: dict[str, Any]) -> Binding:
    source = source_of(frame.f_code.co_filename)
    in_function = not frame.f_code.co_name.startswith("<")
    scope = scope_at(source, frame.f_lineno)
    binding = Binding(name, imported="nbgpu" in frame.f_globals)
    binding.function = frame.f_code.co_name if in_function else None
    if line := _assigned_at(scope, name, frame.f_lineno):
        binding.file, binding.line = file_label(frame.f_code.co_filename), line
        binding.excerpt = excerpt_at(source, line)
    # A Learner that was built before this code ran would keep the old DataLoaders.
    if name in variables:
        learner = _by_name(variables, lambda v: _attributes(v).get("dls") is variables[name])
        if learner and not _assigned_at(scope, learner, frame.f_lineno):
            binding.learner = learner
    return binding


def _assigned_at(scope: ast.AST, name: str, before: int) -> int | None:
    """The line that ends the last statement above `before` to assign `name` or its holder."""
    root = name.replace("[", ".").partition(".")[0]
    return max(
        (
            statement.end_lineno or statement.lineno
            for statement in _own_nodes(scope)
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.lineno < before
            for node in ast.walk(statement)
            if isinstance(getattr(node, "ctx", None), ast.Store)
            and ast.unparse(node) in (name, root)
        ),
        default=None,
    )


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        if not isinstance(node, Function | ast.ClassDef):
            yield node
            yield from _own_nodes(node)


def _by_name(variables: dict[str, Any], holds: Callable[[Any], bool]) -> str | None:
    names = (n for n, v in variables.items() if n.isidentifier() and n[0] != "_" and holds(v))
    return next(names, None)


def _by_member(variables: dict[str, Any], holds: Callable[[Any], bool]) -> str | None:
    """As in `loaders["train"]`, `self.train_loader` and `learn.dls`."""
    for name, holder in variables.items():
        if not name.isidentifier() or name[0] == "_" or name == "Out":
            continue
        if type(holder) in (dict, list):
            members = holder.items() if isinstance(holder, dict) else enumerate(holder)
            for key, value in islice(members, _MAX_MEMBERS):
                if type(key) in (str, int) and holds(value):
                    return f"{name}[{key!r}]"
        elif member := _by_name(dict(islice(_attributes(holder).items(), _MAX_MEMBERS)), holds):
            return f"{name}.{member}"
    return None


def _attributes(value: Any) -> dict[str, Any]:
    """An instance's own attributes, without running any of its code."""
    if issubclass(type(value), type | ModuleType):
        return {}
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def _user_frames() -> list[FrameType]:
    """Outermost first. Of a magic's cell and its body, which share their variables, the body."""
    frames: dict[object, FrameType] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_users_text(frame.f_code.co_filename):
            is_module = frame.f_code.co_name == "<module>"
            frames.setdefault(id(frame.f_globals) if is_module else frame, frame)
        frame = frame.f_back
    return list(frames.values())[::-1]


def _variables(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 a function's frame keeps this snapshot, and with it a model that the
    # function goes on to delete. Empty it, unless a debugger or `locals()` also uses it.
    is_snapshot = sys.version_info < (3, 13) and frame.f_code.co_flags & 0x1  # CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(snapshot) <= 3 and frame.f_trace is None:
        snapshot.clear()
    return variables

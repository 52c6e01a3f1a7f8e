"""Reads from the user's running code which variables it still needs."""

import ast
from collections.abc import Mapping
from functools import cached_property
from types import CodeType, FrameType, FunctionType

from nbgpu._user_code.holders import users_methods, variables_of
from nbgpu._user_code.source import (
    assigned_in,
    is_top_level,
    is_users_text,
    own_statements,
    scope_at,
    source_of,
    spans,
)


class Scope:
    """One of the user's frames, at the line that it was running."""

    def __init__(self, frame: FrameType, line: int) -> None:
        self.frame, self.line = frame, line
        self.is_module = is_top_level(frame.f_code)
        self.variables = variables_of(frame)
        self.used = _names_in(frame.f_code)
        self.tree = scope_at(source_of(frame.f_code.co_filename), line)
        self._running = [each for each in own_statements(self.tree) if spans(each, line)]
        self.loops = [each for each in self._running if isinstance(each, ast.For | ast.While)]

    @cached_property
    def needed(self) -> set[str]:
        """The names that it uses from the running statement on, or in the loop around that."""
        if not self._running:  # there is no source
            return {*self.frame.f_code.co_varnames, *self.used}
        start = (self.loops or self._running[-1:])[0].lineno
        names = (node for node in ast.walk(self.tree) if isinstance(node, ast.Name))
        return {name.id for name in names if name.lineno >= start}

    @property
    def needed_globals(self) -> set[str]:
        code = self.frame.f_code
        return self.needed - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}

    @cached_property
    def of_the_step(self) -> set[str]:
        """The variables that each step sets anew."""
        if self.loops:
            return assigned_in(self.loops)
        return set() if self.is_module else set(self.variables)

    @property
    def builds_a_list(self) -> bool:
        """Whether the line is in a comprehension, whose results no variable holds yet."""
        nodes = (node for statement in self._running[-1:] for node in ast.walk(statement))
        return any(isinstance(node, ast.ListComp) and node.lineno <= self.line for node in nodes)


def with_their_needs(names: set[str], namespace: Mapping[str, object]) -> set[str]:
    """These globals, and those that the user's functions and objects among them use."""
    found, todo = set[str](), list(names)
    while todo:
        if (name := todo.pop()) in namespace and name not in found:
            found.add(name)
            todo += [each for code in users_code(namespace[name]) for each in _names_in(code)]
    return found


def users_code(value: object) -> list[CodeType]:
    """The code of a function, or of an object's methods, as far as the user wrote it."""
    codes = [value.__code__] if type(value) is FunctionType else users_methods(value)
    return [code for code in codes if is_users_text(code.co_filename)]


def _names_in(code: CodeType) -> set[str]:
    """The globals that code may use, with those of the functions that it defines."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)

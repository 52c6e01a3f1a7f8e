"""A digest of everything that decides a result: code, and the values that the code can reach.

Equal digests mean equal results, in any process. Where in doubt more is taken in, which can cost
hits but not correctness.
"""

import functools
import hashlib
import importlib.util
import os
import random
import sys
import types
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from nbgpu._feed.cache import traits
from nbgpu._feed.cache.changes import Changes
from nbgpu._feed.cache.files import is_file
from nbgpu._feed.cache.uses import Chain, class_name, is_users_class, is_users_module, uses
from nbgpu._feed.storage.raw import raw_bytes
from nbgpu._sources import pipelines
from nbgpu._sources.parts import is_users, nested, package
from nbgpu._sources.streams import GENERATORS
from nbgpu._user_code.source import is_users_file

_ATOMS = {int, float, bool, str, bytes, complex, type(None), type(...), range, slice}
# Their state does not go into an item.
_INERT = {"IPython", "_thread", "ipykernel", "logging", "multiprocessing", "threading", "tqdm"}
_MISSING = object()


class Fingerprint:
    """`cuts` maps the id of a pipeline to the step from which its results are not kept."""

    def __init__(self, cuts: Mapping[int, int] | None = None) -> None:
        self.changes = Changes()
        self.paths: list[str] = []  # texts that may name a file
        self.generators: list[Any] = []
        self.classes: list[type] = []
        self.parts: list[Any] = []  # in an order that an equal digest guarantees
        self.opaque: list[Any] = []  # objects whose state cannot be read
        self.may_hide_draws = self._takes_all_paths = False
        self._cuts, self._hash = cuts or {}, hashlib.sha1(usedforsecurity=False)
        self._seen: dict[Any, tuple[int, Any]] = {}

    def finish(self) -> bytes:
        self._seen.clear()
        return self._hash.digest()

    def add(self, value: Any, *, listed: bool = False) -> None:
        """`listed` is for one of many, such as the path of some other item."""
        kind = type(value)
        if kind is bytes:
            self._note("bytes", len(value))
            self._hash.update(value)
        elif kind in _ATOMS or isinstance(value, PurePath | np.generic | torch.dtype | np.dtype):
            text = str(value) if isinstance(value, str | PurePath) else None
            self._note(kind.__name__, value.tobytes() if isinstance(value, np.generic) else value)
            if text and (self._takes_all_paths or not listed):
                self.paths.append(text)
        elif kind in (tuple, list, set, frozenset, dict):
            self._container(value)
        elif isinstance(value, types.MethodType):
            self.call(value.__func__, value.__self__)
        elif self._is_new(value):
            try:
                self._object(value)
            except Exception:  # a chain too long to follow, or a proxy that refuses
                self.opaque.append(value)

    def add_argument(self, value: Any) -> None:
        """Any text in an argument may name the item's file."""
        self._takes_all_paths = True
        self.add(value)

    def call(self, function: Any, first: Any) -> None:
        """A function, and what it reads of its first argument."""
        if not self._is_new(function, first):
            return
        self.add(function)
        self.parts.append(first)
        while "__wrapped__" in getattr(function, "__dict__", ()) and not traits.is_users_function(
            function
        ):
            function = function.__wrapped__
        code = getattr(function, "__code__", None)
        self.argument(function, code.co_varnames[0] if code and code.co_argcount else "", first)

    def argument(self, function: Any, name: str, value: Any) -> None:
        """What `function` reads of its argument `name`: for `self`, perhaps one attribute."""
        code = function.__code__ if traits.is_users_function(function) else None
        if not code or "__class__" in code.co_freevars or name not in code.co_varnames:
            return self.add(value)  # `super()` takes all of it
        if {"locals", "eval"} & {*code.co_names}:
            return self.add(value)
        self._note("argument", name)
        for is_global, chain in uses(code).reads:
            if chain[0] == name and not is_global:
                self._follow(value, chain[1:])
        return None

    def _follow(self, value: Any, chain: Chain) -> None:
        """Takes in `value.a.b` and not the whole of `value`, as far as that is certain."""
        for place, name in enumerate(chain):
            if isinstance(value, types.ModuleType) and not is_users_module(value):
                return self._note(traits.release(value.__name__), value.__name__, chain[place:])
            if name == "value" and package(value) in ("multiprocessing", "ctypes"):
                self.changes.watch_value(functools.partial(getattr, value, name))
                return self.add(value.value)
            found, is_own = self._attribute(value, name)
            if found is _MISSING or (hasattr(type(found), "__get__") and not is_own):
                if found is not _MISSING and self._member(found, value):
                    return None
                break
            value = found
        return self.add(value)

    def _attribute(self, owner: Any, name: str) -> tuple[Any, bool]:
        """An attribute as it is stored, and whether in the owner and not in its class."""
        kind = owner if isinstance(owner, type) else type(owner)
        spaces = [vars(base) for base in kind.__mro__] if is_users_class(kind) else []
        own = {} if owner is kind else getattr(owner, "__dict__", {})
        for space in (own, *spaces):
            if (found := self.changes.get(space, name, _MISSING)) is not _MISSING:
                return found, space is own
        return _MISSING, False

    def _member(self, member: Any, owner: Any) -> bool:
        if isinstance(member, staticmethod) or (isinstance(owner, type) and callable(member)):
            self.add(member)
        elif isinstance(member, classmethod):
            self.call(member.__func__, owner if isinstance(owner, type) else type(owner))
        elif (function := traits.function_of(member)) is not None:
            self.call(function, owner)
        else:
            return False
        return True

    def _container(self, value: Any) -> None:
        kind = type(value)
        if kind in (list, dict, set):
            self.changes.watch(value)
        self._note(kind.__name__, len(value))
        entries = [*value, *value.values()] if kind is dict else value
        if kind in (set, frozenset):
            entries = sorted(value, key=repr)
        if {*map(type, entries)} <= _ATOMS and len(entries) > 16:
            self._note(entries)
            if self._takes_all_paths:
                self.paths += [entry for entry in entries if isinstance(entry, str)]
        elif kind is tuple or self._is_new(value):
            named = kind is dict and len(value) <= 16  # settings, and not a table
            for entry in entries:
                self.add(entry, listed=not named)

    def _object(self, value: Any) -> None:
        kind, home = type(value), package(value)
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.ModuleType):
            self._module(value.__name__)
        elif isinstance(value, GENERATORS):
            self.generators.append(value)
            self.parts.append(value)
            self.may_hide_draws |= isinstance(value, random.SystemRandom)
        elif isinstance(value, np.ndarray | torch.Tensor):
            self._array(value)
        elif home != "plum" and (function := traits.function_of(value)) is not None:
            self.add(function)
        elif isinstance(value, types.BuiltinFunctionType):
            self._note(value.__qualname__)
            self.add(value.__self__)
        elif home == "plum":  # fastai's transforms choose a function by the type of an item
            self.add([method.implementation for method in getattr(value, "methods", ())])
        elif home in _INERT:
            self._note(home)
        elif home == "pandas" and hasattr(value, "iloc"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            self.add([(c.name, str(c.dtype), c.to_numpy()) for c in (value.index, *columns)])
            self.changes.watch_value(functools.partial(getattr, value, "shape"))
            self.parts.append(value)
        elif (file := traits.file_behind(value)) is not None:
            self._note(kind.__name__, file, getattr(value, "name", None))
            self.paths.append(file)
        else:
            self._instance(value)

    def _instance(self, value: Any) -> None:
        kind = type(value)
        self.add(kind)
        self.parts.append(value)
        if package(value) == "albumentations":  # they tell which of their draws decide nothing
            self.generators.append(value)
        attributes = getattr(value, "__dict__", None)
        if (
            type(attributes) is not dict
            or not traits.is_made_plainly(kind)
            or traits.has_slots(kind)
        ):
            try:  # it has state beside its attributes, which it would tell pickle of
                _, *state = value.__reduce_ex__(2)
                self.add([list(s) if hasattr(s, "__next__") else s for s in state])
            except Exception:
                self.opaque.append(value)
            if isinstance(value, dict | list):
                self.changes.watch(value)
            if type(attributes) is dict:
                self.changes.watch(attributes)
            return
        left_out = traits.scratch(kind)
        if pipelines.is_pipeline(value):
            self.add(tuple(pipelines.steps(value)[: self._cuts.get(id(value))]))
            left_out |= {"transforms", "fs", "_transforms_dict", "_modules"}
            self.changes.watch_all(lambda: pipelines.steps(value))
        for name in sorted(attributes.keys() - left_out):
            self._note(name)
            self.add(self.changes.get(attributes, name, _MISSING))
        self.changes.watch_value(lambda: len(attributes.keys() - left_out))

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self.parts.append(function)
        if not is_users(code):
            self._note(class_name(function), traits.release(function.__module__))
            self.add(vars(function).get("__wrapped__"))
            if "<locals>" in code.co_qualname and "__wrapped__" not in vars(function):
                self.add([self.changes.cell(cell, None) for cell in cells.values()])
            return
        for part in nested(code):
            self._note(part.co_code, part.co_names, part.co_varnames, part.co_exceptiontable)
            for constant in part.co_consts:
                if not isinstance(constant, types.CodeType):
                    self.add(constant)
                if isinstance(constant, str) and {"environ", "getenv"} & {*part.co_names}:
                    self.changes.watch_value(functools.partial(os.getenv, constant))
                    self.add(os.getenv(constant))
        self.may_hide_draws |= bool(uses(code).hidden_draws)
        self.add((function.__defaults__, function.__kwdefaults__))
        for is_global, (name, *chain) in uses(code).reads:
            if is_global:
                self._follow(self.changes.get(function.__globals__, name, None), tuple(chain))
            elif name in cells:
                self._follow(self.changes.cell(cells[name], None), tuple(chain))
        for name in uses(code).imports:
            self._module(name)

    def _class(self, kind: type) -> None:
        self.classes.append(kind)
        if not is_users_class(kind):
            return self._note(class_name(kind), traits.release(kind.__module__))
        self._note(kind.__qualname__)
        self.add(kind.__bases__)
        for name, member in sorted(vars(kind).items()):
            is_code = traits.function_of(member) is not None or package(member) == "plum"
            is_data = not (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__"))
            if (is_code or is_data) and name not in traits.scratch(kind):
                self._note(name)
                self.add(self.changes.get(vars(kind), name, None))
        return None

    def _module(self, name: str) -> None:
        """A whole module, which may not be imported yet."""
        self._note(name)
        with suppress(ImportError, ValueError, AttributeError, TypeError):
            module = sys.modules.get(name) or None
            spec = None if module else importlib.util.find_spec(name.partition(".")[0])
            file: Any = module.__file__ if module else spec and spec.origin
            if is_users_file(file) and is_file(file):
                self.paths.append(file)

    def _array(self, value: Any) -> None:
        self.changes.watch_array(value)
        self._note(type(value).__name__, str(value.dtype), tuple(value.shape))
        if isinstance(value, np.memmap) and value.filename and value.mode != "c":
            self._note(traits.place_in_file(value))
        elif isinstance(value, torch.Tensor):
            self._note(value.device.type)
            self._hash.update(raw_bytes(value).data)
        elif value.dtype.kind in "OT":
            self._container(tuple(value.ravel().tolist()))
        else:
            self._hash.update(raw_bytes(value).data)

    def _is_new(self, *values: Any) -> bool:
        key = tuple(map(id, values))
        if key in self._seen:
            self._note("again", self._seen[key][0])
            return False
        self._seen[key] = len(self._seen), values  # kept alive, so that no id is reused
        return True

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode(errors="backslashreplace"))

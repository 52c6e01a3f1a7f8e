"""A digest of everything that decides a result: code, and the values that the code can reach.

Equal digests mean equal results, in any process. Where in doubt more is taken in, which can cost
hits but not correctness.
"""

import hashlib
import importlib.util
import os
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import PurePath
from typing import Any, Self

import numpy as np
import torch

from nbgpu._compact import raw_bytes
from nbgpu._items import pipelines, rng, traits
from nbgpu._items.bytecode import Chain, nested, uses
from nbgpu._items.changes import Changes, Ignored
from nbgpu._items.file_tracking import is_file
from nbgpu._items.ownership import is_users_class, is_users_function, is_users_module
from nbgpu._items.parts import SHORT, Internal, cells_of, package, value_in
from nbgpu._items.snapshots import is_table
from nbgpu._items.source import Source
from nbgpu._items.stored_names import class_name, version_of_package
from nbgpu._user_code.source import is_users_file

_ATOMS = {int, float, bool, str, bytes, complex, type(None), type(...), range, slice}
# Their state does not go into an item.
_INERT = {"IPython", "_thread", "ipykernel", "logging", "multiprocessing", "threading", "tqdm"}
_LOGS = (list, set, deque)
_MISSING = object()
_LARGEST_HASHED_MAP = 64_000_000  # bytes of a file that is mapped for writing


class Fingerprint:
    """Walks code and values, hashes them, and has `changes` watch them.

    What is random is left out: `cuts` gives the first such step of each pipeline, by its id, and
    `last_lines` the last fixed line of some functions. Without `hashing` there is no digest, and
    the walk stays out of the data. The order of the walk is part of the cache's format.
    """

    def __init__(
        self,
        cuts: Mapping[int, int] | None = None,
        *,
        last_lines: Mapping[types.CodeType, int] | None = None,
        ignored: Ignored = (),
        hashing: bool = True,
    ) -> None:
        self.changes = Changes(ignored)
        self.paths: list[str] = []  # texts that may name a file
        self.names: set[str] = set()  # of the libraries' functions that the code calls
        self.generators: list[object] = []
        self.classes: list[type] = []
        self.parts: list[object] = []  # in an order that an equal digest guarantees
        self.opaque: list[object] = []  # objects whose state cannot be read
        self.builtins: list[object] = []  # functions in C that the code holds directly
        self.may_hide_draws = self._takes_all_paths = False
        self._cuts, self._last_lines, self._hashing = cuts or {}, last_lines or {}, hashing
        self._hash = hashlib.sha1(usedforsecurity=False)
        self._seen: dict[tuple[int, ...], tuple[int, object]] = {}
        self._namespaces: list[dict[str, object]] = []  # looked into by `globals()[name]`

    def add_source(self, source: Source, key: object = None) -> Self:
        """Takes in all that decides a source's items."""
        dataset, kind = source.dataset, type(source.dataset)
        self.parts.append(source)
        self._attribute(kind, "__getitem__")
        self.call(kind.__getitem__, dataset)
        self.add((source.steps, key))
        if is_users_function(read_many := getattr(kind, "__getitems__", None)):
            self.call(read_many, dataset)
        self.changes.watch_value(partial(_length, source), f"The length of {source.name}")
        return self

    def finish(self) -> bytes:
        """The digest."""
        for namespace in self._namespaces:  # whichever globals a text that was met could name
            texts = tuple(text for text in self.paths if len(text) > 2 and text.isidentifier())
            for name in sorted(name for name in namespace if name.startswith(texts)):
                self.add(self.changes.get(namespace, namespace, name, None))
        self.changes.watch_value(torch.get_default_dtype, "torch's default dtype")
        if torch.get_default_dtype() != torch.float32:
            self.add(torch.get_default_dtype())
        self._seen.clear()
        return self._hash.digest()

    def watched(self) -> Changes:
        """Ends the walk, and starts to watch all that it has reached."""
        self.finish()
        self.changes.start()
        return self.changes

    def add(self, value: Any, *, listed: bool = False) -> None:
        """Takes in a value. `listed` is for one of many, such as the path of some other item."""
        kind = type(value)
        if kind is bytes:
            self._note("bytes", len(value))
            self._hash.update(value)
        elif kind in _ATOMS or isinstance(value, PurePath | np.generic | torch.dtype | np.dtype):
            text = str(value) if isinstance(value, str | PurePath) else None
            self._note(kind.__name__, value.tobytes() if isinstance(value, np.generic) else value)
            if text and (self._takes_all_paths or not listed):
                self.paths.append(text)
            else:
                self.changes.watch_file(value)
        elif kind in (tuple, list, set, frozenset, dict):
            self._container(value)
        elif isinstance(value, types.MethodType):
            self.call(value.__func__, value.__self__)
        elif self._is_new(value) and (self._hashing or not issubclass(kind, Internal)):
            try:
                self._object(value)
            except Exception:  # a chain too long to follow, or a proxy that refuses
                self.opaque.append(value)

    def add_argument(self, value: Any) -> None:
        """Takes in an argument, in which any text may name the item's file."""
        self._takes_all_paths = True
        self.add(value)

    def call(self, function: Any, first: Any) -> None:
        """A function, and what it reads of its first argument."""
        if not self._is_new(function, first):
            return
        self.add(function)
        self.parts.append(first)
        while _is_library_wrapper(function):
            function = function.__wrapped__
        code = getattr(function, "__code__", None)
        self.argument(function, code.co_varnames[0] if code and code.co_argcount else "", first)

    def argument(self, function: Any, name: str, value: Any) -> None:
        """What `function` reads of its argument `name`: for `self`, perhaps one attribute."""
        code = function.__code__ if is_users_function(function) else None
        if not code or "__class__" in code.co_freevars or name not in code.co_varnames:
            return self.add(value)  # `super()` takes all of it
        if {"locals", "eval"} & {*code.co_names}:
            return self.add(value)
        self._note("argument", name)
        return self._reads(
            code, lambda root, is_global: value if root == name and not is_global else _MISSING
        )

    def _reads(self, code: types.CodeType, find: Callable[[str, bool], object]) -> None:
        """Follows what the code reads of each name that `find` has a value for."""
        found, last_line = uses(code), self._last_lines.get(code, sys.maxsize)
        loads = [load for load, line in found.reads.items() if line <= last_line]
        with self.changes.muted():
            for (is_global, (name, *chain)), left_out in found.logging_calls.items():
                if traits.leads_to_users_code(find(name, is_global), tuple(chain)):
                    loads += left_out
        for is_global, (name, *chain) in loads:
            if (value := find(name, is_global)) is not _MISSING:
                self._follow(value, tuple(chain))

    def _follow(self, value: Any, chain: Chain) -> None:
        """Takes in `value.a.b` and not the whole of `value`, as far as that is certain."""
        for place, name in enumerate(chain):
            if isinstance(value, types.ModuleType) and not is_users_module(value):
                return self._note(version_of_package(value.__name__), value.__name__, chain[place:])
            if name in ("add", "append", "extend") and type(value) in _LOGS and not self._hashing:
                return None  # whatever is in it, these give nothing
            if name == "value" and package(value) in ("multiprocessing", "ctypes"):
                self.changes.watch_value(partial(getattr, value, name))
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
        spaces = [(base, vars(base)) for base in kind.__mro__] if is_users_class(kind) else []
        own = {} if owner is kind else getattr(owner, "__dict__", {})
        for holder, space in ((owner, own), *spaces):
            if (found := self.changes.get(holder, space, name, _MISSING)) is not _MISSING:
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
        is_long = len(value) > SHORT
        if kind in (list, dict, set) or is_long:
            self.changes.watch(value)
        if is_long and not self._hashing:  # its first entry shows what code the others lead to
            return self.add(next(iter(value.values() if kind is dict else value)), listed=True)
        self._note(kind.__name__, len(value))
        entries = [*value, *value.values()] if kind is dict else value
        if kind in (set, frozenset):
            entries = sorted(value, key=repr)
        if {*map(type, entries)} <= _ATOMS and len(entries) > 16:
            self._note(entries)
            if self._takes_all_paths:
                self.paths += [entry for entry in entries if isinstance(entry, str)]
            for entry in entries if not is_long else ():
                self.changes.watch_file(entry)
        elif kind is tuple or self._is_new(value):
            named = kind is dict and len(value) <= 16  # settings, and not a table
            with self.changes.muted() if is_long else nullcontext():
                for entry in entries:
                    self.add(entry, listed=not named)
        return None

    def _object(self, value: Any) -> None:
        kind, home = type(value), package(value)
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.ModuleType):
            self._module(value.__name__)
        elif isinstance(value, rng.KINDS):
            self.generators.append(value)
            self.parts.append(value)
            self.may_hide_draws |= isinstance(value, random.SystemRandom)
        elif isinstance(value, np.ndarray | torch.Tensor):
            self._array(value)
        elif home != "plum" and (function := traits.function_of(value)) is not None:
            self.add(function)
        elif isinstance(value, types.BuiltinFunctionType):
            self._note(value.__qualname__)
            self.names.add(value.__name__)
            self.builtins.append(value)
            self.add(value.__self__)
        elif home == "plum":  # fastai's transforms choose a function by the type of an item
            self.add([method.implementation for method in getattr(value, "methods", ())])
        elif home in _INERT:
            self._note(home)
        elif home == "pandas" and is_table(value):
            self._table(value)
        elif (file := traits.file_behind(value)) is not None:
            self._note(kind.__name__, file, getattr(value, "name", None))
            self.paths.append(file)
        else:
            self._instance(value)

    def _table(self, table: Any) -> None:
        self.changes.watch(table)
        if self._hashing:
            columns = [column for _, column in table.items()] if table.ndim == 2 else [table]
            with self.changes.muted():
                self.add([(c.name, str(c.dtype), c.to_numpy()) for c in (table.index, *columns)])
        self.parts.append(table)

    def _instance(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, dict | list):
            self.changes.watch(value)
        self.add(kind)
        self.parts.append(value)
        if package(value) == "albumentations":  # they tell which of their draws decide nothing
            self.generators.append(value)
        attributes = getattr(value, "__dict__", None)
        is_plain = traits.is_made_plainly(kind) and not traits.has_slots(kind)
        if type(attributes) is not dict or not is_plain:
            try:  # it has state beside its attributes, which it would tell pickle of
                _, *state = value.__reduce_ex__(2)
                self.add([list(s) if hasattr(s, "__next__") else s for s in state])
            except Exception:
                self.opaque.append(value)
            self.changes.watch_slots(value)
            if type(attributes) is dict:
                self.changes.watch_names(value)
                for name in attributes:
                    self.changes.get(value, attributes, name, None)
            return
        # A tally that is the user's own object may do more than count.
        left_out = {n for n in traits.scratch(kind) if not is_users_class(type(attributes.get(n)))}
        if pipelines.is_pipeline(value):
            self.add(tuple(pipelines.steps(value)[: self._cuts.get(id(value))]))
            left_out |= {"transforms", "fs", "_transforms_dict", "_modules"}
            steps = self.changes.get(value, attributes, pipelines.steps_attribute(value), ())
            self.changes.watch(getattr(steps, "items", steps))  # fastai's are in an `L`
        for name in sorted(attributes.keys() - left_out):
            self._note(name)
            self.add(self.changes.get(value, attributes, name, _MISSING))
        self.changes.watch_names(value, left_out)

    def _function(self, function: types.FunctionType) -> None:
        code, cells = function.__code__, cells_of(function)
        self.parts.append(function)
        if not is_users_function(function):
            self.names.add(function.__name__)
            self._note(class_name(function), version_of_package(function.__module__))
            self.add(vars(function).get("__wrapped__"))
            if "<locals>" in code.co_qualname and "__wrapped__" not in vars(function):
                self.add([self._cell(name, cell) for name, cell in cells.items()])
            return
        for part in nested(code):
            self._note(part.co_code, part.co_names, part.co_varnames, part.co_exceptiontable)
            for constant in part.co_consts:
                if not isinstance(constant, types.CodeType):
                    self.add(constant)
                if isinstance(constant, str) and {"environ", "getenv"} & {*part.co_names}:
                    self.changes.watch_value(partial(os.getenv, constant), constant)
                    self.add(os.getenv(constant))
        found, namespace = uses(code), function.__globals__
        self.may_hide_draws |= bool(found.hidden_draws)
        self.names |= found.names
        self._namespaces += [namespace] if "globals" in found.globals else []
        self.changes.watch_value(partial(getattr, function, "__code__"), function.__qualname__)
        self.add((function.__defaults__, function.__kwdefaults__))

        def find(name: str, is_global: bool) -> object:
            if is_global:
                return self.changes.get(namespace, namespace, name, None)
            return self._cell(name, cells[name]) if name in cells else _MISSING

        self._reads(code, find)
        for name in found.imports:
            self._module(name)

    def _cell(self, name: str, cell: types.CellType) -> object:
        self.changes.watch_cell(cell, name)
        return value_in(cell)

    def _class(self, kind: type) -> None:
        self.classes.append(kind)
        if not is_users_class(kind):
            return self._note(class_name(kind), version_of_package(kind.__module__))
        self._note(kind.__qualname__)
        self.add(kind.__bases__)
        for name, member in sorted(vars(kind).items()):
            is_code = traits.function_of(member) is not None or package(member) == "plum"
            is_data = not (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__"))
            if (is_code or is_data) and name not in traits.scratch(kind):
                self._note(name)
                self.add(self.changes.get(kind, vars(kind), name, None))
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
        self._note(type(value).__name__, str(value.dtype), tuple(value.shape))
        if isinstance(value, np.memmap) and value.filename and value.mode != "c":
            self._note(traits.place_in_file(value))
            self.paths.append(str(value.filename))
            # Writing to a map need not change its file's times.
            if value.mode == "r" or value.nbytes > _LARGEST_HASHED_MAP:
                return
        self.changes.watch(value)
        if isinstance(value, torch.Tensor):
            self._note(value.device.type)
        if self._hashing and not isinstance(value, torch.Tensor) and value.dtype.kind in "OT":
            with self.changes.muted():
                self._container(tuple(value.ravel().tolist()))
        elif self._hashing:
            self._hash.update(raw_bytes(value).data)

    def _is_new(self, *values: Any) -> bool:
        key = tuple(map(id, values))
        if key in self._seen:
            self._note("again", self._seen[key][0])
            return False
        self._seen[key] = len(self._seen), values  # kept alive, so that no id is reused
        return True

    def _note(self, *facts: Any) -> None:
        if self._hashing:
            self._hash.update(repr(facts).encode(errors="backslashreplace"))


def _is_library_wrapper(function: object) -> bool:
    return "__wrapped__" in getattr(function, "__dict__", ()) and not is_users_function(function)


def _length(source: Source) -> int | None:
    with suppress(Exception):  # the user may have freed what it is worked out from
        return len(source)
    return None

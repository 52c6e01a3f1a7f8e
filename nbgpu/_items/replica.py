"""Private copies of a dataset, on which nbgpu does its own reading.

Reading sets attributes, opens files and moves generators, and splitting a reading needs pipelines
with other steps. None of that may touch the user's objects, even for a moment: an interrupt or
another thread can land there. A replica copies the objects concerned and all that lead to them,
through attributes, containers, closures, globals and classes. It shares the rest, which includes
large arrays that the user's code is not seen to edit.
"""

import abc
import copy
import functools
import random
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from nbgpu._batches import same
from nbgpu._items.bytecode import uses
from nbgpu._items.parts import Parts, StandIn, has_attributes, held_by, slots_of
from nbgpu._items.rng import is_generator
from nbgpu._items.slots import Slot, assign, contents_of
from nbgpu._items.stateful import does_work, stateful_parts

Root = TypeVar("Root")


class Replica(Generic[Root]):
    """A copy of `original`, as `root`, in which `substitutes` replace the parts with those ids.

    Unless it is `private`, only what leads to a substitute is copied. Globals that the user's code
    only counts or logs in are shared, unless it is made `with_logs`.
    """

    def __init__(
        self,
        original: Root,
        substitutes: Mapping[int, object] | None = None,
        *,
        private: bool = True,
        parts: Parts | None = None,
        with_logs: bool = False,
    ) -> None:
        self._with_logs = with_logs
        self.parts = parts = parts or Parts(original)
        self._copies: dict[int, Any] = dict(substitutes or {})
        self._originals = dict(parts.by_id)
        self._states: list[tuple[object, object, dict[Any, object]]] = []
        own = [parts.by_id[key] for key in self._copies if key in parts.by_id]
        self._copied = _leading_to([*own, *(self._stateful() if private else ())], parts)
        self.root: Root = self._copy(original)
        for _, made, before in self._states:  # a module's functions have each added to its globals
            before.update(made if isinstance(made, _Globals) else ())

    @functools.cached_property
    def to_copies(self) -> dict[int, object]:
        """The replica's version of each part, by the id of either version."""
        copies = {key: self._copies.get(key, part) for key, part in self._originals.items()}
        return copies | {id(part): part for part in copies.values()}

    @functools.cached_property
    def to_originals(self) -> dict[int, object]:
        """The user's version of each part, by the id of either version."""
        copied = self._copies.keys() & self._originals.keys()
        # A stand-in and the dataset that it stands for may have one copy, which is the dataset's.
        pairs = ((self._copies[key], self._originals[key]) for key in copied)
        return self._originals | {id(c): part for c, part in pairs if not isinstance(part, StandIn)}

    def modified(self) -> Iterator[Slot]:
        """The slots of the replica that have changed since it was made."""
        for original, made, before in self._states:
            if isinstance(made, np.ndarray | torch.Tensor):
                if not same(made, original):
                    yield made, ...
            else:
                now = contents_of(made)
                gone = before.keys() - now.keys()
                new = (key for key in now if key not in before or now[key] is not before[key])
                # Pickling notes that name in a class.
                yield from ((made, key) for key in (*new, *gone) if key != "__slotnames__")

    def write_back(self) -> None:
        """Gives the originals the attributes that the user's own code has set on the copies."""
        for original, made, before in self._states:
            if has_attributes(made) and not isinstance(made, dict | list):
                for name, value in [*vars(made).items()]:
                    if name not in before or value is not before[name]:
                        before[name] = vars(original)[name] = value

    def _stateful(self) -> Iterator[object]:
        """The parts that are copied for their own sake. A subclass may choose others."""
        return stateful_parts(self.parts, with_logs=self._with_logs)

    def _copy(self, part: Any) -> Any:
        if id(part) in self._copies:
            return self._copies[id(part)]
        if id(part) not in self._copied:
            return part
        made = self._copies.setdefault(id(part), self._blank(part))
        if made is not part:
            self._fill(part, made)
        return made

    def _blank(self, part: Any) -> Any:
        """A copy that may still refer to the originals, which lets cycles be copied."""
        match part:
            case StandIn():
                return self._copy(vars(part)["__wrapped__"])
            case types.MethodType():
                return types.MethodType(self._copy(part.__func__), self._copy(part.__self__))
            case types.BuiltinMethodType():
                return getattr(self._copy(part.__self__), part.__name__)
            case types.FunctionType():
                return self._function(part)
            case types.CellType():
                return types.CellType(*held_by(part))
            case staticmethod() | classmethod():
                return type(part)(self._copy(part.__func__))
            case property():
                return part.getter(self._copy(part.fget))
            case functools.partial():
                function, args, keywords = map(self._copy, (part.func, part.args, part.keywords))
                return functools.partial(function, *args, **keywords)
            case tuple():
                return tuple.__new__(type(part), map(self._copy, part))
            case type():
                return _subclass(part)
            case torch.Tensor():
                return part.clone()
        if type(part) is random.Random:  # a deep copy would visit each number of its state
            return copy.copy(part)
        if is_generator(part):
            return part.clone_state() if isinstance(part, torch.Generator) else copy.deepcopy(part)
        if isinstance(part, dict | list | set | np.ndarray | types.SimpleNamespace):
            return copy.copy(part)
        kind = self._copy(type(part))
        with suppress(TypeError):  # it has state in C
            return _instance(_subclass(kind) if hasattr(kind, "__del__") else kind, part)
        return part

    def _fill(self, part: Any, made: Any) -> None:
        """Makes a blank copy refer to the other copies."""
        if isinstance(part, types.FunctionType):
            made.__defaults__ = self._copy(part.__defaults__)
            for name in uses(part.__code__).globals:
                if (value := self._copy(old := part.__globals__.get(name))) is not old:
                    made.__globals__[name] = value
            self._states.append((part.__globals__, made.__globals__, dict(made.__globals__)))
        elif isinstance(part, type):
            members = {k: v for base in part.__mro__[::-1] for k, v in vars(base).items()}
            for name, member in members.items():
                if (value := self._copy(member)) is not member:
                    setattr(made, name, value)
            self._states.append((part, made, contents_of(made)))
        elif isinstance(part, np.ndarray | torch.Tensor):
            self._states.append((part, made, {}))
        elif isinstance(part, dict | list | types.CellType) or _is_instance(part):
            for key, value in contents_of(part).items():
                if id(value) in self._copied:
                    assign((made, key), self._copy(value))
            self._states.append((part, made, contents_of(made)))

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        namespace = function.__globals__
        if id(namespace) not in self._copies:
            self._copies[id(namespace)] = _Globals(namespace)
            self._originals[id(namespace)] = namespace
        cells = tuple(map(self._copy, function.__closure__ or ()))
        made = types.FunctionType(function.__code__, self._copies[id(namespace)], closure=cells)
        made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
        vars(made).update(vars(function))
        return made


class _Globals(dict[str, object]):
    """A module's globals as a copied function sees them: the copies, and else the originals."""

    def __init__(self, originals: dict[str, object]) -> None:
        super().__init__({k: v for k, v in originals.items() if k.startswith("__")})
        self._originals = originals

    def __missing__(self, name: str) -> object:
        return self._originals[name]

    def get(self, name: str, default: object = None, /) -> object:
        return super().get(name, self._originals.get(name, default))


class _Unannounced:
    """As the first base, it keeps a subclass out of a registry that `__init_subclass__` fills."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def _leading_to(targets: list[object], parts: Parts) -> set[int]:
    """The ids of `targets` and of all that refers to them."""
    found = {id(target) for target in targets}
    for part in targets:
        for holder in parts.holders.get(id(part), ()):
            if id(holder) not in found and _passes_on(holder, part):
                found.add(id(holder))
                targets.append(holder)
    return found


def _passes_on(holder: object, part: object) -> bool:
    """Whether `holder` is copied so that it can refer to a copy of `part`."""
    if isinstance(holder, StandIn):
        return holder._is_random  # else it is read as it is, and serves what it has kept
    if isinstance(holder, type) and isinstance(part, types.FunctionType):
        return does_work(holder)
    return True


def _is_instance(part: object) -> bool:
    has_own_way = isinstance(part, StandIn | tuple | functools.partial | staticmethod | classmethod)
    return has_attributes(part) and not (has_own_way or is_generator(part))


def _subclass(kind: type) -> type:
    """A class that can be given other attributes, and whose instances close nothing of theirs."""
    if type(kind) not in (type, abc.ABCMeta):  # a metaclass may do anything
        return kind
    namespace: dict[str, object] = {"__module__": kind.__module__, "__slots__": ()}
    namespace["__qualname__"] = kind.__qualname__
    if hasattr(kind, "__del__"):
        namespace["__del__"] = lambda self: None
    bases = (kind,) if issubclass(kind, _Unannounced) else (_Unannounced, kind)
    return type(kind)(kind.__name__, bases, namespace)


def _instance(kind: type, original: object) -> object:
    made: object = object.__new__(kind)
    vars(made).update(vars(original))
    for name, value in slots_of(original).items():
        object.__setattr__(made, name, value)
    return made

"""Private copies of a dataset, on which nbgpu does its own reading.

Reading sets attributes, opens files and moves generators, and splitting a reading needs pipelines
with other steps. None of that may touch the user's objects, even for a moment: an interrupt or
another thread can land there. A replica copies the objects concerned and all that lead to them,
through attributes, containers, closures, globals and classes. It shares the rest, which includes
large arrays that the user's code is not seen to edit.
"""

import abc
import copy
import dataclasses
import functools
import random
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset

from nbgpu._batches import is_dense, same
from nbgpu._items.bytecode import edited_through_locals, is_users_class, is_users_function, uses
from nbgpu._items.parts import SHORT, Parts, StandIn, has_attributes, held_by, package, slots_of
from nbgpu._items.pipelines import is_pipeline
from nbgpu._items.rng import Generators, is_generator
from nbgpu._one_off import one_off

Root = TypeVar("Root")
Slot = tuple[object, object]  # an object, and the name, key or index of a value in it

_STATEFUL_PACKAGES = {"albumentations", "fastai", "fasttransform"}  # steps keep their latest draw
_EDITS = {"clear", "insert", "pop", "popitem", "remove", "setdefault"}  # a container's methods
_SETUP = ("__init__", "__post_init__")
_SMALL_ARRAY, _LARGEST_COPY = 1_000_000, 256_000_000  # bytes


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
                now = _contents(made)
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
        """The parts that reading an item may change."""
        codes = [
            f.__code__ for f in self.parts if is_users_function(f) and f.__name__ not in _SETUP
        ]
        written = {name for code in codes for name in uses(code).written_names}
        written = written.union(*map(edited_through_locals, codes))
        for part in self.parts:
            if is_users_function(part):
                yield from self._outer_state(part)
            elif isinstance(part, type) and is_users_class(part):
                members = {k: v for k, v in vars(part).items() if k in written}
                yield from self._mutable(members, written)
                if members and (_does_work(part) or not dataclasses.is_dataclass(part)):
                    yield part
            elif has_attributes(part) and not isinstance(part, StandIn):
                if isinstance(part, Dataset) or is_users_class(type(part)):
                    yield from (part, *self._mutable(vars(part), written))
                elif package(part) in _STATEFUL_PACKAGES or is_pipeline(part):
                    yield part
            if is_generator(part):
                yield part

    def _mutable(self, attributes: Mapping[str, object], written: set[str]) -> list[object]:
        """The containers and arrays among these that are small, or that code writes to."""
        found = ((name, v) for name, v in attributes.items() if id(v) in self.parts.by_id)
        return [value for name, value in found if _is_worth_copying(value, name in written)]

    def _outer_state(self, function: types.FunctionType) -> Iterator[object]:
        """The globals and closure variables that a function writes."""
        found, code = uses(function.__code__), function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        edits = {chain for _, chain in found.reads if len(chain) > 1 and chain[-1] in _EDITS}
        writes = found.writes if self._with_logs else found.writes - found.tallies
        for name in {chain[0] for chain in writes | edits}:
            values = held_by(cells[name]) if name in cells else ()
            values += (function.__globals__.get(name),) * (name in found.globals)
            yield from (each for value in values for each in self._mutable({name: value}, {name}))
            if name in found.rebinds:
                yield cells.get(name, function)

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
            for name, member in {
                k: v for c in part.__mro__[::-1] for k, v in vars(c).items()
            }.items():
                if (value := self._copy(member)) is not member:
                    setattr(made, name, value)
            self._states.append((part, made, _contents(made)))
        elif isinstance(part, np.ndarray | torch.Tensor):
            self._states.append((part, made, {}))
        elif isinstance(part, dict | list | types.CellType) or _is_instance(part):
            for key, value in _contents(part).items():
                if id(value) in self._copied:
                    assign((made, key), self._copy(value))
            self._states.append((part, made, _contents(made)))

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


def value_of(slot: Slot) -> Any:
    """What is in a slot, or None."""
    holder, key = slot
    return holder if key is ... else _contents(holder).get(key)


def assign(slot: Slot, value: Any) -> None:
    """Puts a value into a slot, without running the holder's own `__setattr__`."""
    holder: Any = slot[0]
    key: Any = slot[1]
    if isinstance(holder, type | types.CellType):
        setattr(holder, key, value)
    elif isinstance(holder, dict | list | np.ndarray | torch.Tensor):
        holder[key] = value
    else:
        vars(holder)[key] = value


def _contents(holder: object) -> dict[Any, object]:
    if isinstance(holder, types.CellType):
        return dict(zip(["cell_contents"], held_by(holder), strict=False))
    if isinstance(holder, list):
        return dict(enumerate(holder))
    return dict(holder if isinstance(holder, dict) else vars(holder))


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
        return _does_work(holder)
    return True


def _does_work(kind: type) -> bool:
    """Whether it is like a dataset or a transform, and not a class of items, which must stay."""
    return any("__call__" in vars(base) or "__getitem__" in vars(base) for base in kind.__mro__)


def _is_worth_copying(value: Any, is_written: bool) -> bool:
    if isinstance(value, dict | list | set):
        return is_written or len(value) <= SHORT
    # Shared memory is how processes are meant to count together.
    is_tensor = is_dense(value) and value.is_cpu and not (value.is_shared() or value.requires_grad)
    limit = _LARGEST_COPY if is_written else _SMALL_ARRAY
    return (is_tensor or type(value) is np.ndarray) and value.nbytes <= limit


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


@contextmanager
def quietly(root: object) -> Iterator[None]:
    """Hides the block from a watch, and takes back its draws, those of `root`'s generators too."""
    with one_off(), Generators(Parts(root)).preserved():
        yield

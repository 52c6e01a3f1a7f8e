"""The objects that a dataset is made of, found by following its attributes and its code."""

import functools
import io
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from multiprocessing.pool import Pool
from typing import TypeVar

import numpy as np
import torch

from nbgpu._items.bytecode import uses
from nbgpu._items.ownership import is_users_class, is_users_function

Instance = TypeVar("Instance")

SCALARS = (int, float, complex, str, bytes, type(None), np.generic)
SHORT = 256  # entries; a longer container holds the data itself, and is not searched
# A dead proxy raises even in `isinstance`.
_ENDS = (*SCALARS, weakref.ProxyType, weakref.CallableProxyType)
_MAX_PARTS = 20_000
_HANDLES = {"h5py", "lmdb", "netCDF4", "soundfile", "sqlite3", "tables"}
_CLOSED = _HANDLES | {"IPython", "PIL", "logging", "multiprocessing", "pandas", "pathlib", "plum"}


class Internal:
    """The base of nbgpu's own machinery, which a search of the user's objects does not enter."""

    __slots__ = ()


class StandIn:
    """The base of the datasets that a fix returns. `__wrapped__` is the original, if any."""

    _is_random: bool  # whether random steps run on the original's objects at each reading


class Parts:
    """Everything that can be reached from `root`, and what refers to what."""

    def __init__(self, root: object) -> None:
        self.by_id = {id(root): root}
        self.holders = defaultdict[int, list[object]](list)
        found = [root]
        for part in found:
            for child in _children(part) if len(found) < _MAX_PARTS else ():
                if not issubclass(type(child), _ENDS):
                    self.holders[id(child)].append(part)
                    if id(child) not in self.by_id:
                        self.by_id[id(child)] = child
                        found.append(child)

    def __iter__(self) -> Iterator[object]:
        return iter(self.by_id.values())

    def holds_open_files(self) -> bool:
        """Whether forked workers would share a file's position, and read each other's bytes."""
        return any(isinstance(part, io.IOBase) or package(part) in _HANDLES for part in self)

    def holds_threads(self) -> bool:
        """Whether a forked worker could wait for ever for threads that only its parent has."""
        return any(isinstance(part, Executor | Pool | threading.Thread) for part in self)


def package(value: object) -> str:
    """The top-level package that defines the value's class."""
    return str(type(value).__module__).partition(".")[0]


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """A function's closure, by variable name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def held_by(cell: types.CellType) -> tuple[object, ...]:
    """A closure cell's value, or nothing if it is not assigned yet."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def value_in(cell: types.CellType) -> object:
    """A closure cell's value, or None."""
    return next(iter(held_by(cell)), None)


def slots_of(part: object) -> dict[str, object]:
    """The values in an instance's `__slots__`."""
    state = object.__getstate__(part) if hasattr(type(part), "__slots__") else None
    return state[1] if isinstance(state, tuple) else {}


def shallow_copy(original: Instance, **changes: object) -> Instance:
    """A copy with these attributes, made past the class's own ways to copy and to pickle."""
    made = object.__new__(type(original))
    vars(made).update(vars(original), **changes)
    return made


def has_attributes(part: object) -> bool:
    """Whether it is an instance whose attributes are worth following."""
    if isinstance(part, type | types.ModuleType | torch.Tensor | np.ndarray | Internal):
        return False
    if type(part).__dictoffset__ == 0 or package(part) in _CLOSED:
        return False
    try:  # some built-in types, such as TypeVar, have a dict and do not show it
        return isinstance(vars(part), dict)
    except Exception:
        return False


def has_users_code(kind: type) -> bool:
    """Whether the user has written this class, or one of its bases."""
    members = (member for base in kind.__mro__[:-1] for member in vars(base).values())
    return kind.__module__ == "__main__" or any(map(is_users_function, members))


def _children(part: object) -> list[object]:
    match part:
        case StandIn():
            return [vars(part).get("__wrapped__")]
        case types.MethodType():
            return [part.__self__, part.__func__]
        case types.BuiltinMethodType():  # rng.random, say
            return [part.__self__]
        case types.FunctionType():
            return _named_by(part) if is_users_function(part) else []
        case types.CellType():
            return list(held_by(part))
        case staticmethod() | classmethod():
            return [part.__func__]
        case property():
            return [part.fget]
        case functools.partial():
            return [part.func, part.args, part.keywords]
        case dict():
            return list(part.values()) if len(part) <= SHORT else []
        case list() | tuple():
            is_searched = len(part) <= SHORT or isinstance(part[0], torch.utils.data.Dataset)
            return list(part) if is_searched else []
        case type():  # class attributes, as in the usual `class CFG`
            is_users = has_users_code(part) or is_users_class(part)
            return [*vars(part).values(), *part.__bases__] if is_users else []
    return [*vars(part).values(), type(part)] if has_attributes(part) else []


def _named_by(function: types.FunctionType) -> list[object]:
    named = map(function.__globals__.get, uses(function.__code__).globals)
    enclosed = [cell for name, cell in cells_of(function).items() if name != "__class__"]
    return [*named, *enclosed, function.__defaults__]

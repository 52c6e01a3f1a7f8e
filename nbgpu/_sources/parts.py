"""The objects that a dataset is made of, found by following its attributes and its code."""

import functools
import io
import types
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from nbgpu._user_code.source import is_users_file

SCALARS = (int, float, complex, str, bytes, type(None), np.generic)
# A dead proxy raises even in `isinstance`.
_ENDS = (*SCALARS, weakref.ProxyType, weakref.CallableProxyType)
_MAX_PARTS = 20_000
_MAX_ENTRIES = 256  # a longer container holds the data itself, and is not searched
_HANDLES = {"h5py", "lmdb", "netCDF4", "soundfile", "sqlite3", "tables"}
_OPAQUE = _HANDLES | {"IPython", "PIL", "logging", "multiprocessing", "pandas", "pathlib", "plum"}


class Parts:
    def __init__(self, root: Any) -> None:
        self.by_id = {id(root): root}
        found = [root]
        for part in found:
            for child in _children(part) if len(found) < _MAX_PARTS else ():
                if not issubclass(type(child), _ENDS) and id(child) not in self.by_id:
                    self.by_id[id(child)] = child
                    found.append(child)
        self.datasets = [part for part in found if _is_dataset(part)]
        self.bookkeeping: set[tuple[int, str]] = set()  # attributes that reading itself sets

    def __iter__(self) -> Iterator[Any]:
        return iter(self.by_id.values())

    def holds_open_files(self) -> bool:
        """Forked workers would share such a file's position, and read each other's bytes."""
        return any(isinstance(part, io.IOBase) or package(part) in _HANDLES for part in self)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Undoes what reading does to the datasets, such as opening a file on first use."""
        owners = [part for part in self if _has_attributes(part) and _is_restored(part)]
        before = [(part, dict(vars(part))) for part in owners]
        containers = [
            ((id(part), name), value, value.copy())
            for part, attributes in before
            for name, value in attributes.items()
            if type(value) in (dict, list) and len(value) <= _MAX_ENTRIES
        ]
        try:
            yield
        finally:
            for part, attributes in before:
                now = vars(part)
                for name in [*now]:
                    if name not in attributes or now[name] is not attributes[name]:
                        self.bookkeeping.add((id(part), name))
                _refill(now, attributes)
            for key, container, contents in containers:
                if len(container) != len(contents):
                    self.bookkeeping.add(key)
                _refill(container, contents)


def package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def is_users(code: types.CodeType) -> bool:
    return is_users_file(code.co_filename)


def nested(code: types.CodeType) -> list[types.CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    codes = [code]
    for outer in codes:
        codes += [inner for inner in outer.co_consts if isinstance(inner, types.CodeType)]
    return codes


def held_by(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # not assigned yet
        return ()


def _is_dataset(part: Any) -> bool:
    indexed = hasattr(type(part), "__getitem__") and _has_attributes(part)
    return isinstance(part, Dataset) or (indexed and bool(_users_methods(type(part))))


def _is_restored(part: Any) -> bool:
    return isinstance(part, Dataset) or bool(_users_methods(type(part)))


def _has_attributes(part: Any) -> bool:
    if isinstance(part, type | types.ModuleType | torch.Tensor | np.ndarray):
        return False
    if type(part).__dictoffset__ == 0 or package(part) in _OPAQUE:
        return False
    try:  # some built-in types, such as TypeVar, have a dict and do not show it
        return isinstance(vars(part), dict)
    except Exception:
        return False


def _users_methods(kind: type) -> list[types.FunctionType]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [m for m in members if isinstance(m, types.FunctionType) and is_users(m.__code__)]


def _children(part: Any) -> list[Any]:
    if isinstance(part, types.MethodType):
        return [part.__self__, part.__func__]
    if isinstance(part, types.BuiltinMethodType):  # rng.random, say
        return [part.__self__]
    if isinstance(part, types.FunctionType):
        return _named_by(part) if is_users(part.__code__) else []
    if isinstance(part, functools.partial):
        return [part.func, part.args, part.keywords]
    if isinstance(part, dict):
        return list(part.values()) if len(part) <= _MAX_ENTRIES else []
    if isinstance(part, list | tuple):
        return list(part) if len(part) <= _MAX_ENTRIES or isinstance(part[0], Dataset) else []
    if isinstance(part, type):  # class attributes, as in the usual `class CFG`
        users = _users_methods(part) or part.__module__ == "__main__"
        return [*vars(part).values(), *part.__bases__] if users else []
    return [*vars(part).values(), type(part)] if _has_attributes(part) else []


def _named_by(function: types.FunctionType) -> list[Any]:
    names = (name for code in nested(function.__code__) for name in code.co_names)
    enclosed = (value for cell in function.__closure__ or () for value in held_by(cell))
    return [*map(function.__globals__.get, names), *enclosed, function.__defaults__]


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    else:
        container.update(contents)
        for key in container.keys() - contents.keys():
            del container[key]

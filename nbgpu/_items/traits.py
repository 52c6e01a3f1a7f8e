"""What a fingerprint needs to know of particular kinds of object."""

import dis
import functools
import inspect
import io
import types
from typing import Any

import numpy as np

from nbgpu._items.bytecode import uses
from nbgpu._items.file_tracking import stamp
from nbgpu._items.ownership import is_users_class, is_users_function
from nbgpu._items.parts import package

_HUGGING_FACE_STREAMS = ("datasets.iterable_dataset", "datasets.utils.", "datasets.data_files")


def function_of(value: Any) -> Any:
    """The function in a property or another wrapper, such as a cached function."""
    if isinstance(value, types.FunctionType):
        return value
    if isinstance(value, property | functools.cached_property):
        return getattr(value, "fget", None) or getattr(value, "func", None)
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return None if isinstance(value, type) else getattr(value, "__dict__", {}).get("__wrapped__")


def leads_to_users_code(value: object, chain: tuple[str, ...]) -> bool:
    """Whether `value.a.add` is the user's own, and so may do more than add to a log."""
    for name in chain:
        value = inspect.getattr_static(value, name, None)
    is_callable_object = is_users_class(type(value)) or isinstance(value, functools.partial)
    return is_callable_object or is_users_function(function_of(value))


def scratch(kind: type) -> set[str]:
    """Attributes that a call leaves behind, and that no later call reads."""
    is_albumentations = kind.__module__.startswith("albumentations.")
    latest = {"params", "applied_config"} if is_albumentations else set()
    if kind.__module__.startswith(_HUGGING_FACE_STREAMS):  # how far the last pass has got
        latest = {"_state_dict", "_interleaved", "last_item"}
    return latest | _tallies(kind) | _per_call(kind)


def place_in_file(array: Any) -> tuple[Any, ...]:
    """What stands for a mapped array, which may be larger than the machine's memory."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    start = array.ctypes.data - whole.ctypes.data + whole.offset
    return str(array.filename), (stamp(str(array.filename)) or [])[:2] or None, start, array.strides


def _tallies(kind: type) -> set[str]:
    """Attributes in which a dataset only counts its own reads."""
    read = getattr(kind, "__getitem__", None)
    chains = uses(read.__code__).tallies if is_users_function(read) else ()
    return {
        chain[-1] for chain in chains if len(chain) == 2 and chain[0] in ("self", kind.__name__)
    }


def _per_call(kind: type) -> set[str]:
    """The attributes that `before_call` sets, where fastai's transforms keep their last draw."""
    code = getattr(getattr(kind, "before_call", None), "__code__", None)
    steps = dis.get_instructions(code) if code else ()
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def is_made_plainly(kind: Any) -> bool:
    return kind.__new__ is object.__new__


def has_slots(kind: type) -> bool:
    return any({*vars(base).get("__slots__", ())} - {"__weakref__"} for base in kind.__mro__)


def file_behind(value: Any) -> str | None:
    """The path of an open file, in which only the position changes."""
    home = package(value)
    if home == "h5py":
        return str(value.file.filename) if value else ""
    if home in ("soundfile", "zipfile", "tarfile") or isinstance(value, io.IOBase):
        name = getattr(value, "filename", None) or getattr(value, "name", None)
        return None if name is None else str(name)
    return None

"""Taking objects apart into plain values, and putting them together without running their code."""

import collections
import dataclasses
import enum
import types
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image

from nbgpu._batches import is_dense
from nbgpu._items.ownership import is_users_class
from nbgpu._items.parts import package
from nbgpu._items.split.deferring import Deferred
from nbgpu._items.traits import is_made_plainly


def state(value: Any) -> tuple[Any, dict[str, Any]] | None:
    """An object's content as a plainer type, and its attributes. `built` is the inverse."""
    kind, attributes = type(value), dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.Tensor):
        if not is_dense(value):
            return None
        plain = torch.Tensor.as_subclass(value, torch.Tensor).detach()
        vars(plain).clear()  # fastai copies them over
        return plain, attributes
    if isinstance(value, Image.Image):
        extras = {name: attributes[name] for name in ("format",) if name in attributes}
        return value.__getstate__(), extras
    if isinstance(value, enum.Enum | PurePath):
        return getattr(value, "value", str(value)), {}
    if isinstance(value, tuple | list):
        return None if hasattr(kind, "n_fields") else (list(value), attributes)  # not if made in C
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    if isinstance(value, dict):
        return dict(value), attributes
    if not _is_record(kind):
        return None
    slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    return None, attributes | {n: getattr(value, n) for n in slots if not n.startswith("__")}


def built(kind: Any, content: Any, attributes: dict[str, Any]) -> Any:
    if issubclass(kind, enum.Enum | PurePath):
        return kind(content)
    if issubclass(kind, torch.Tensor):
        value = content.as_subclass(kind)
    elif issubclass(kind, tuple):
        value = tuple.__new__(kind, content)
    elif issubclass(kind, list):
        list.extend(value := list.__new__(kind), content)
    elif issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        value = base.__new__(kind)
        for pair in content.items():
            base.__setitem__(value, *pair)
    elif issubclass(kind, Image.Image):
        (value := object.__new__(kind)).__setstate__(content)
    elif _is_record(kind):
        value = kind() if kind is types.SimpleNamespace else object.__new__(kind)
    else:
        raise TypeError(f"a record may not hold a {kind.__name__}")
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value


def is_simple_table(value: Any) -> bool:
    if package(value) != "pandas" or type(value).__name__ not in ("Series", "DataFrame"):
        return False
    dtypes = [*(axis.dtype for axis in value.axes), *np.atleast_1d(np.array(value.dtypes, object))]
    is_flat = all(axis.nlevels == 1 for axis in value.axes)
    return is_flat and all(isinstance(dtype, np.dtype) or dtype == "str" for dtype in dtypes)


def table_parts(table: Any) -> list[Any]:
    """The values, dtype and name of each axis, then of each column."""
    columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
    return [(part.to_numpy(), str(part.dtype), part.name) for part in (*table.axes, *columns)]


def table(kind: str, parts: list[Any]) -> Any:
    import pandas as pd

    count = 1 if kind == "Series" else 2
    axes = [pd.Index(values, dtype, name=name) for values, dtype, name in parts[:count]]
    columns = [pd.Series(values, axes[0], dtype, name) for values, dtype, name in parts[count:]]
    if kind == "Series":
        return columns[0]
    return pd.DataFrame(dict(enumerate(columns)), axes[0]).set_axis(axes[1], axis=1)


def _is_record(kind: type) -> bool:
    """Whether instances are their attributes and nothing more."""
    if kind is types.SimpleNamespace:
        return True
    known = (
        issubclass(kind, Deferred)
        or is_users_class(kind)
        or dataclasses.is_dataclass(kind)
        or issubclass(kind, Mapping)
    )
    return known and is_made_plainly(kind) and not hasattr(kind, "__del__")

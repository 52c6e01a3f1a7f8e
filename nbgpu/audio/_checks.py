"""Checking arguments, and that the libraries which only audio needs are there."""

import functools
import math
import os
from collections.abc import Iterable, Mapping, Set
from importlib import import_module
from typing import Any

from nbgpu._errors import NbgpuError


@functools.cache
def library(name: str) -> Any:
    try:
        return import_module(name)
    except (ImportError, OSError) as error:  # soundfile raises OSError without libsndfile
        raise NbgpuError(
            f"Reading audio needs {name}, which cannot be imported ({error}). "
            "Run: pip install soundfile soxr"
        ) from error


def as_number(name: str, value: Any, kind: str = "a number of seconds") -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise NbgpuError(f"{name} is {value!r}. Pass {kind}, 0 or more.")
    return number


def as_count(name: str, value: Any) -> int:
    try:
        if value >= 1 and value == int(value):
            return int(value)
    except (OverflowError, TypeError, ValueError):
        pass
    raise NbgpuError(f"{name} is {value!r}. Pass a whole number, 1 or more.")


def as_path(value: Any) -> str:
    try:
        return os.fsdecode(value)
    except TypeError:
        raise NbgpuError(f"{value!r:.80} is not a path. Pass the path of an audio file.") from None


def one_of(name: str, value: Any, *choices: str) -> str:
    if not (isinstance(value, str) and value in choices):
        raise NbgpuError(f"{name} is {value!r}. Pass {' or '.join(map(repr, choices))}.")
    return value


def as_list(name: str, values: Any, length: int | None = None) -> list[Any]:
    """Plain entries by position, whatever the index of a pandas column says."""
    is_scalar = isinstance(values, str | bytes) or getattr(values, "ndim", None) == 0
    if is_scalar or isinstance(values, Mapping | Set) or not isinstance(values, Iterable):
        raise NbgpuError(
            f"{name} is a {type(values).__name__}. Pass a list, an array or a column, in order."
        )
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    entries = [entry.tolist() if hasattr(entry, "tolist") else entry for entry in values]
    if length is not None and len(entries) != length:
        raise NbgpuError(
            f"There are {length:,} paths, but {name} has {len(entries):,} entries. "
            "Pass one for each path."
        )
    return entries

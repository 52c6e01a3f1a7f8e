"""Checks that long containers, arrays, tables and files are still as they were."""

import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from nbgpu._compact import axis_order, raw_bytes
from nbgpu._items.file_tracking import looks_like_path, stamp
from nbgpu._items.ownership import is_users_class
from nbgpu._items.parts import has_attributes, slots_of

_NUMBERS = {int, float}
_LARGE_TENSOR = 8_000_000  # bytes
_MAX_ENTRIES = 4_000_000  # copied from one container and those inside it, at 8 bytes each
_LISTING_SECONDS = 0.2  # for a first look at files, which on a network may take minutes


def is_table(data: object) -> bool:
    return hasattr(type(data), "iloc")  # a config's `__getattr__` may answer to any name


def columns(table: Any) -> list[Callable[[], object]]:
    """For each axis and each column of a pandas table, a function that gives its values now."""
    axes = [partial(lambda axis: table.axes[axis].to_numpy(), axis) for axis in range(table.ndim)]
    if table.ndim == 1:
        return [*axes, table.to_numpy]
    places = range(table.shape[1])
    return [*axes, *(partial(lambda place: table.iloc[:, place].to_numpy(), n) for n in places)]


def unchanged(read: Callable[[], Any], paths: list[str | PurePath]) -> list[Callable[[], bool]]:
    """Checks that what `read` gives is as it is now, to any depth. Adds its texts to `paths`."""
    data = read()
    if isinstance(data, np.ndarray) and data.dtype.kind in "OTU":
        entries = data.ravel().tolist()
        return [lambda: _equal(read().ravel().tolist(), entries), *unchanged(entries.copy, paths)]
    if isinstance(data, np.ndarray | torch.Tensor):
        checksum = _checksum(data)
        return [lambda: _checksum(read()) == checksum]
    containers, arrays, records = _mutable_parts(data, paths)
    copies = [container.copy() for container in containers]
    checksums, slots = [*map(_checksum, arrays)], [*map(slots_of, records)]
    return [
        lambda: _equal(containers, copies) and _equal([*map(slots_of, records)], slots),
        lambda: [*map(_checksum, arrays)] == checksums,
    ]


def _mutable_parts(data: object, paths: list[str | PurePath]) -> tuple[list[Any], ...]:
    """The lists, dicts and sets in `data`, its arrays, and its objects with slots."""
    containers, arrays, records = [], [], []
    found, seen, room = [data], set(), _MAX_ENTRIES
    for part in found:
        if isinstance(part, np.ndarray | torch.Tensor):
            arrays.append(part)
        elif isinstance(part, list | tuple | dict | set):
            if (room := room - len(part)) < 0 and part is not data:
                break
            if not isinstance(part, tuple):
                if id(part) in seen:
                    continue
                seen.add(id(part))
                containers.append(part)
            entries = part.values() if isinstance(part, dict) else part
            if not {*map(type, entries)} <= _NUMBERS:  # which is far quicker, for token ids
                found += [entry for entry in entries if type(entry) not in _NUMBERS]
        elif isinstance(part, str | PurePath):
            paths.append(part)
        elif isinstance(part, SimpleNamespace) or is_users_class(type(part)):
            found += [vars(part)] if has_attributes(part) else []
            if id(part) not in seen and (slots := slots_of(part)):
                seen.add(id(part))
                records.append(part)
                found += slots.values()
    return containers, arrays, records


def files_unchanged(texts: list[str | PurePath]) -> list[Callable[[], bool]]:
    """Checks the files among these texts. One that has been removed is no change."""
    stamps, deadline = {}, time.perf_counter() + _LISTING_SECONDS
    for path in filter(looks_like_path, map(str, texts)):
        if time.perf_counter() > deadline:
            break
        if (found := stamp(path)) and found[0]:  # a folder has no size
            stamps[path] = found
    return [lambda: all(stamp(path) in (was, None) for path, was in stamps.items())]


def _equal(ours: list[Any], theirs: list[Any]) -> bool:
    """Whether two lists are equal. It is fast, since it skips entries that are the same object."""
    try:
        return ours == theirs
    except (RuntimeError, TypeError, ValueError):  # an array was replaced by another
        return False


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _checksum(array: Any) -> int | None:
    if isinstance(array, torch.Tensor):
        # torch counts a tensor's edits, except those through NumPy or `.data`.
        is_plain = array.is_cpu and array.layout == torch.strided and not array.is_nested
        if not is_plain or (array.nbytes > _LARGE_TENSOR and array.untyped_storage().resizable()):
            return version_of(array)
        return zlib.crc32(raw_bytes(array.permute(axis_order(array.stride()))).data)
    if array.dtype.hasobject:
        return zlib.crc32(array.tobytes())
    return zlib.crc32(raw_bytes(array.transpose(axis_order(array.strides))).data)

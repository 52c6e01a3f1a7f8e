"""Decoded datasets as safetensors files in the user's cache folder. docs/load.md has the format."""

import hashlib
import json
import math
import os
import shutil
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from nbgpu._datasets.contents import Array, Contents, Request, Split
from nbgpu._datasets.files import Files
from nbgpu._errors import NbgpuWarning
from nbgpu._units import format_bytes

VERSION = "1"
LIMIT_BYTES = 20_000_000_000  # beyond this, the entries used longest ago are deleted
_DTYPES: dict[str, np.dtype[Any]] = {
    "U8": np.dtype("u1"),
    "F32": np.dtype("<f4"),
    "I64": np.dtype("<i8"),
}
_CLOCK_TICK_NS = 20_000_000


def cache_root() -> Path:
    """`NBGPU_CACHE`, else the user's cache folder."""
    if chosen := os.environ.get("NBGPU_CACHE"):
        return Path(chosen).expanduser()
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(base).expanduser() / "nbgpu"


def entry_for(files: Files, request: Request) -> Path:
    """`<what was asked>-<the state of its files>.safetensors`, so a change is a different entry."""
    asked = (VERSION, str(files.path.resolve()), request.image_size, request.label, request.decimal)
    state, newest = hashlib.sha256(repr(files.unreadable).encode()), 0
    for name in (*files.images, *files.tables, *files.arrays):
        stat = os.stat(files.locate(name))  # noqa: PTH116 - a Path per file doubles the time
        # ctime moves even when a copy or an archive puts the old mtime back.
        state.update(f"{name!a} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode())
        newest = max(newest, stat.st_ctime_ns)
    if abs(time.time_ns() - newest) < _CLOCK_TICK_NS:
        time.sleep(_CLOCK_TICK_NS / 1e9)  # or an edit in the same tick would keep this ctime
    key = hashlib.sha256(repr(asked).encode()).hexdigest()[:16]
    return cache_root() / "decoded" / f"{key}-{state.hexdigest()[:16]}.safetensors"


def read(entry: Path, request: Request) -> Contents | None:
    """The cached dataset, or None if the entry is missing, damaged or of another version."""
    try:
        with safe_open(entry, "np") as file:  # it checks the header against the file's size
            about = file.metadata() or {}
        if about["version"] != VERSION:
            return None
        request.ensure_room(entry.stat().st_size)
        arrays = _read_arrays(entry)
        splits = {
            name: Split(arrays[f"{name}.x"], arrays.get(f"{name}.labels"))
            for name in json.loads(about["splits"])
        }
        contents = Contents(splits, json.loads(about["classes"]), json.loads(about["notes"]))
    except (OSError, SafetensorError, KeyError, ValueError):
        return None
    with suppress(OSError):
        os.utime(entry)  # for eviction
    return contents


def _read_arrays(entry: Path) -> dict[str, Array]:
    """By hand, because the library's mapping of the file would count as a second copy."""
    with entry.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        del header["__metadata__"]
        origin, arrays = file.tell(), {}
        for name, stored in header.items():
            file.seek(origin + stored["data_offsets"][0])
            values = np.fromfile(file, _DTYPES[stored["dtype"]], math.prod(stored["shape"]))
            arrays[name] = values.reshape(stored["shape"])
    return arrays


def write(entry: Path, contents: Contents) -> None:
    """Save an entry whole or not at all. A cache that cannot be written only costs time."""
    partial = entry.parent / "entry.partial"
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        # One writer at a time, so a killed writer's leftover is overwritten by the next.
        with FileLock(entry.parent / "writer.lock"):
            _make_room(entry, sum(split.x.nbytes for split in contents.splits.values()))
            try:
                with partial.open("wb") as file:
                    _write_safetensors(file, contents)
                partial.replace(entry)
            finally:
                partial.unlink(missing_ok=True)
    except (OSError, NotImplementedError) as error:
        warnings.warn(
            f"The data is loaded, but could not be cached in {entry.parent}: {error}. "
            "Set NBGPU_CACHE to a writable folder with room to make the next load faster.",
            NbgpuWarning,
            stacklevel=5,
        )


def _make_room(entry: Path, nbytes: int) -> None:
    key = entry.stem.partition("-")[0]
    for stale in entry.parent.glob(f"{key}-*.safetensors"):
        stale.unlink()
    total = nbytes
    for other in sorted(entry.parent.glob("*.safetensors"), key=lambda path: -path.stat().st_mtime):
        total += other.stat().st_size
        if total > LIMIT_BYTES:
            other.unlink()
    if 2 * nbytes > (free := shutil.disk_usage(entry.parent).free):
        raise OSError(f"{format_bytes(nbytes)} is over half of the {format_bytes(free)} free there")


def _write_safetensors(file: IO[bytes], contents: Contents) -> None:
    """By hand, because the library's writer copies every array in the versions that hosts ship."""
    arrays = {f"{name}.x": split.x for name, split in contents.splits.items()}
    for name, split in contents.splits.items():
        if split.labels is not None:
            arrays[f"{name}.labels"] = split.labels
    about = {"splits": list(contents.splits), "classes": contents.classes, "notes": contents.notes}
    header: dict[str, object] = {
        "__metadata__": {"version": VERSION} | {key: json.dumps(about[key]) for key in about}
    }
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)  # keeps each one aligned
    end = 0
    for name in names:
        array = arrays[name]
        start, end = end, end + array.nbytes
        header[name] = dict(dtype=codes[array.dtype], shape=array.shape, data_offsets=(start, end))  # noqa: C408
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(np.ascontiguousarray(arrays[name]).data)

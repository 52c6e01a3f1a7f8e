"""Decoded datasets as safetensors files in the user's cache folder. docs/load.md has the format."""

import hashlib
import json
import os
import shutil
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError, __version__, safe_open
from safetensors.numpy import save_file

from nbgpu._datasets.contents import Array, Contents, Request, Split, row_chunks
from nbgpu._datasets.files import Files
from nbgpu._errors import NbgpuWarning
from nbgpu._machine.devices import device_memory
from nbgpu._units import format_bytes

VERSION = "1"
LIMIT_BYTES = 20_000_000_000  # beyond this, the entries used longest ago are deleted
_CLOCK_TICK_NS = 20_000_000
_WRITER_COPIES = tuple(map(int, __version__.split(".")[:2])) < (0, 8)


def cache_root() -> Path:
    """The cache's folder: `NBGPU_CACHE`, else the user's cache folder."""
    if chosen := os.environ.get("NBGPU_CACHE"):
        return Path(chosen).expanduser()
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(base).expanduser() / "nbgpu"


def entry_for(files: Files, request: Request) -> Path:
    """The entry's path, named for the request and its files' state, so that a change misses."""
    asked = (VERSION, str(files.path.resolve()), request.image_size, request.label, request.decimal)
    options = (request.features, request.task) if request.features or request.task else ()
    state, newest = hashlib.sha256(repr(files.unreadable).encode()), 0
    for name in (*files.images, *files.tables, *files.arrays):
        stat = os.stat(files.locate(name))  # noqa: PTH116 - a Path per file doubles the time
        # ctime moves even when a copy or an archive puts the old mtime back.
        state.update(f"{name!a} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode())
        newest = max(newest, stat.st_ctime_ns)
    if abs(time.time_ns() - newest) < _CLOCK_TICK_NS:
        time.sleep(_CLOCK_TICK_NS / 1e9)  # or an edit in the same tick would keep this ctime
    key = hashlib.sha256(repr(asked + options).encode()).hexdigest()[:16]
    return cache_root() / "decoded" / f"{key}-{state.hexdigest()[:16]}.safetensors"


def read(entry: Path, request: Request) -> Contents | None:
    """The cached dataset, or None if the entry is missing, damaged or of another version."""
    try:
        with safe_open(entry, "np") as file:
            about, keys = file.metadata() or {}, file.keys()
        if about["version"] != VERSION:
            return None
        request.ensure_room(entry.stat().st_size)
        arrays = {key: _read_array(entry, key) for key in keys}
        names, classes, notes = (json.loads(about[key]) for key in ("splits", "classes", "notes"))
        origins, roles = (json.loads(about.get(key, "{}")) for key in ("origins", "roles"))
        splits = {
            name: Split(arrays[f"{name}.x"], arrays.get(f"{name}.labels"), origins.get(name, ""))
            for name in names
        }
    except (OSError, RuntimeError, SafetensorError, KeyError, ValueError):
        return None
    with suppress(OSError):
        os.utime(entry)  # for eviction
    return Contents(splits, classes, notes, roles)


def _read_array(entry: Path, key: str) -> Array:
    """Copy a tensor out of the file, mapping it anew for each chunk so that memory stays flat."""

    def mapped() -> Array:
        with safe_open(entry, "pt") as file:  # for NumPy, the library would copy it all
            return np.asarray(file.get_tensor(key))

    array = np.empty_like(mapped())
    for rows in row_chunks(len(array), array[:1].nbytes):
        array[rows] = mapped()[rows]
    return array


def write(entry: Path, contents: Contents) -> None:
    """Save an entry whole or not at all. A cache that cannot be written only costs time."""
    arrays = {
        f"{name}.{part}": np.ascontiguousarray(array)
        for name, split in contents.splits.items()
        for part, array in (("x", split.x), ("labels", split.labels))
        if array is not None
    }
    about = {"splits": list(contents.splits), "classes": contents.classes, "notes": contents.notes}
    origins = {name: split.origin for name, split in contents.splits.items()}
    added = {"origins": origins, "roles": contents.roles}
    metadata = {"version": VERSION} | {
        key: json.dumps(value) for key, value in (about | added).items()
    }
    draft = entry.parent / "writer.partial" / entry.name
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        # One writer at a time, so each can delete what a killed one left behind.
        with FileLock(entry.parent / "writer.lock"):
            _make_room(entry, sum(array.nbytes for array in arrays.values()))
            draft.parent.mkdir(exist_ok=True)
            try:
                save_file(arrays, draft, metadata)
                draft.replace(entry)
            finally:
                shutil.rmtree(draft.parent)
    except (OSError, SafetensorError, NotImplementedError) as error:
        warnings.warn(
            f"The data is loaded, but could not be cached in {entry.parent}: {error}. "
            "Set NBGPU_CACHE to a writable folder with room to make the next load faster.",
            NbgpuWarning,
            stacklevel=5,
        )


def _make_room(entry: Path, nbytes: int) -> None:
    """Evict stale and least recently used entries. Raises OSError if there is still no room."""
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
    if _WRITER_COPIES and nbytes > device_memory(torch.device("cpu")).free * 0.8:
        raise OSError("safetensors before 0.8 needs a second copy in RAM, so upgrade it")

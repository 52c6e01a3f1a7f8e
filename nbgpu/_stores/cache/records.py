"""Records by key, in two files that only grow: the one structure behind RAM and disk.

The index is a trie that is searched in the file, so no process keeps a table of its own. A record
is written first, then its node, then the link to that node: readers need no lock, and a writer
may die at any point. docs/cache.md gives the layout.
"""

import json
import os
import struct
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nbgpu._compact import Bytes
from nbgpu._stores.cache.shared_files import SharedFile

VERSION = 1
_MANIFEST = "nbgpu-cache.json"
_FILES = ("nbgpu-cache.index", "nbgpu-cache.data")
KEY_BYTES = 16
_ENTRY = struct.Struct(f"<{KEY_BYTES}sQQ")  # a key, and its record's start and size
_LINK = struct.Struct("<I")  # the number of a later node
_BRANCHES = 8
_NODE_BYTES = _ENTRY.size + _BRANCHES * _LINK.size
_BLOCK = 16384  # each has its own checksum, so that a slice is checked without reading the rest


class Record(NamedTuple):
    """Where one record lies in its file."""

    records: "RecordFile"
    key: bytes
    start: int
    size: int

    @property
    def is_on_disk(self) -> bool:
        return self.records.checked

    def read(self, start: int, size: int) -> Bytes:
        """A copy of some of its bytes. Raises OSError if they are damaged or gone."""
        data = self.records.data
        if not self.records.checked or not size:
            return data.read(self.start + start, size)
        if start + size > self.size or self.start + self.size > data.size:
            raise OSError("the record is cut short")
        first, stop = start // _BLOCK, _blocks(start + size)
        low, high = first * _BLOCK, min(stop * _BLOCK, self.size)
        blocks = data.read(self.start + low, high - low)
        expected = data.read(self.start + self.size + 4 * first, 4 * (stop - first))
        if _checksums(self.key, blocks) != expected.tobytes():
            raise OSError("the record is damaged")
        return blocks[start - low :][:size]


class RecordFile:
    """The two files. With `checked`, as on disk, records have checksums."""

    def __init__(self, index: SharedFile, data: SharedFile, *, checked: bool) -> None:
        self.index, self.data, self.checked = index, data, checked

    def __len__(self) -> int:
        return self.index.size // _NODE_BYTES

    @property
    def nbytes(self) -> int:
        return self.index.size + self.data.size

    def find(self, key: bytes) -> Record | None:
        return self._search(key)[0]

    def put(
        self,
        key: bytes,
        parts: Sequence[bytes | Bytes],
        admits: Callable[[int], bool],
        replaces: Record | None,
    ) -> bool:
        """Whether the record is there now. `admits` is asked about its size, under the lock."""
        size = sum(map(len, parts))
        needed = size + _NODE_BYTES + (4 * _blocks(size) if self.checked else 0)
        if not admits(needed):  # a full file costs no copy and no waiting
            return False
        if self.checked:
            whole = np.concatenate([np.frombuffer(part, np.uint8) for part in parts])
            parts = [whole, _checksums(key, whole)]
        with self.index.locked():
            found, place = self._search(key)
            if found not in (None, replaces):
                return True  # another process was quicker
            if self.data.is_retired or not admits(needed):
                return False
            self._append(parts, _ENTRY.pack(key, self.data.size, size), place, found is None)
        return True

    def retire(self) -> None:
        with self.index.locked():
            self.data.retire()
            self.index.retire()

    def _append(
        self, parts: Sequence[bytes | Bytes], entry: bytes, place: int, is_new: bool
    ) -> None:
        end = start = self.data.size
        try:
            for part in parts:
                self.data.write(end, part)
                end += len(part)
        except BaseException:
            with suppress(OSError):
                os.ftruncate(self.data.descriptor, start)
            raise
        if not is_new:
            self.index.write(place, entry)
            return
        number = len(self)
        self.index.write(number * _NODE_BYTES, entry.ljust(_NODE_BYTES, b"\0"))
        if number:
            self.index.write(place, _LINK.pack(number))

    def _search(self, key: bytes) -> tuple[Record | None, int]:
        """The record and its node's place in the index; or else the place of the missing link."""
        path, number, place = int.from_bytes(key, "little"), 0, 0
        while len(node := self._node(number)) == _NODE_BYTES:
            if node.startswith(key):
                return Record(self, *_ENTRY.unpack_from(node)), number * _NODE_BYTES
            path, branch = divmod(path, _BRANCHES)
            link = _ENTRY.size + branch * _LINK.size
            place, (child,) = number * _NODE_BYTES + link, _LINK.unpack_from(node, link)
            if child <= number:  # zero, unless it is damaged
                break
            number = child
        return None, place

    def _node(self, number: int) -> bytes:
        return os.pread(self.index.descriptor, _NODE_BYTES, number * _NODE_BYTES)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _checksums(key: bytes, data: Bytes) -> bytes:
    """One for each block, seeded with the key so that another record in its place fails."""
    seed, view = zlib.crc32(key), data.data
    sums = [zlib.crc32(view[start : start + _BLOCK], seed) for start in range(0, len(data), _BLOCK)]
    return struct.pack(f"<{len(sums)}I", *sums)


def open_folder(folder: Path) -> tuple[RecordFile, bool]:
    """The folder's records, and whether it can be written. Raises OSError if it is of no use."""
    version = _version(folder)
    if version not in (None, VERSION):
        raise OSError(f"it holds a cache of format {version}, and this nbgpu reads {VERSION}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        records = _open_files(folder, os.O_RDWR | os.O_CREAT)
        if version is None:
            with records.index.locked():
                manifest = {"format": "nbgpu-cache", "version": VERSION}
                (folder / _MANIFEST).write_text(json.dumps(manifest) + "\n")
    except OSError:
        if version is None:
            raise
        return _open_files(folder, os.O_RDONLY), False
    return records, not records.data.is_retired  # root may write even where it is not meant to


def _version(folder: Path) -> object:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((folder / _MANIFEST).read_text())["version"]
    return None


def _open_files(folder: Path, flags: int) -> RecordFile:
    index, data = (SharedFile(os.open(folder / name, flags, 0o666)) for name in _FILES)
    return RecordFile(index, data, checked=True)

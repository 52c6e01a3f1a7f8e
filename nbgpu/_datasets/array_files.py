"""`.npy`, `.npz` and IDX files as headers that are read at once and rows that are read later."""

import math
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from nbgpu._datasets.contents import Array, chunk_rows
from nbgpu._datasets.unpacking import DAMAGE, damaged, open_bytes
from nbgpu._errors import NbgpuError

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


@dataclass(frozen=True)
class StoredArray:
    path: Path
    member: str | None  # its name inside an .npz
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    offset: int

    def __str__(self) -> str:
        return f"{self.key} in {self.path}" if self.member else str(self.path)

    @property
    def key(self) -> str:
        return re.sub(r"\.npy$", "", self.member or self.path.name, flags=re.IGNORECASE)

    def chunks(self) -> Iterator[Array]:
        """Its rows, a few megabytes at a time."""
        if self.dtype.hasobject:
            raise NbgpuError(
                f"{self} holds pickled Python objects, and unpickling can run any code. "
                "Save it again as an array of numbers, or of text with .astype(str)."
            )
        count, *row = self.shape
        row_bytes = math.prod(row) * self.dtype.itemsize
        step = count if self.fortran else chunk_rows(row_bytes)
        with _opened(self.path, self.member) as stream:
            stream.read(self.offset)
            for start in range(0, count, step):
                rows = min(step, count - start)
                data = stream.read(rows * row_bytes)
                if len(data) < rows * row_bytes:
                    raise damaged(self, f"it ends before its {count:,} rows do")
                flat = np.frombuffer(data, self.dtype)
                yield flat.reshape((rows, *row), order="F" if self.fortran else "C")
            if stream.read(1):  # reading to the end also checks a compressed file's checksum
                raise damaged(self, f"it goes on after the {count:,} rows that its header gives")

    def whole(self) -> Array:
        return np.concatenate(list(self.chunks()))


def stored_arrays(path: Path) -> list[StoredArray]:
    """The arrays that a file holds, by its contents rather than its suffix."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return [_read_header(path, None)]
    try:
        with zipfile.ZipFile(path) as archive:
            return [_read_header(path, member) for member in archive.namelist()]
    except DAMAGE as error:
        raise damaged(path, error) from error


def _read_header(path: Path, member: str | None) -> StoredArray:
    with _opened(path, member) as stream:
        start = stream.read(4)
        if start == npy.MAGIC_PREFIX[:4]:
            major = stream.read(4)[2:3]
            header = npy.read_array_header_1_0 if major == b"\1" else npy.read_array_header_2_0
            shape, fortran, dtype = header(stream)
        elif len(start) == 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES:
            shape = struct.unpack(f">{start[3]}I", stream.read(4 * start[3]))
            fortran, dtype = False, np.dtype(_IDX_TYPES[start[2]])
        else:
            pickled = " (it looks like a pickle, which is never opened)" * start.startswith(b"\x80")
            raise damaged(path, f"it is not a NumPy or IDX file{pickled}")
        return StoredArray(path, member, shape, dtype, fortran, stream.tell())


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    try:
        with open_bytes(path, member) as stream:
            yield stream
    except (ValueError, SyntaxError, TokenError, struct.error) as error:
        raise damaged(path, error) from error

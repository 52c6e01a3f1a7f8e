"""An array in a `.npy`, `.npz` or IDX file."""

import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from nbgpu._datasets.contents import Array, row_chunks
from nbgpu._datasets.opening import damaged, open_bytes
from nbgpu._errors import NbgpuError

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


@dataclass(frozen=True)
class StoredArray:
    """An array whose shape and type are known before it is read."""

    path: Path
    member: str | None  # its name inside an .npz
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    is_idx: bool
    mapped: bool  # only a plain .npy can be; the others are unpacked whole

    def __str__(self) -> str:
        return f"{self.key} in {self.path}" if self.member else str(self.path)

    @property
    def key(self) -> str:
        name = self.member or self.path.name
        return name[:-4] if name.lower().endswith(".npy") else name

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        if self.dtype.hasobject:
            raise NbgpuError(
                f"{self} holds pickled Python objects, and unpickling can run any code. "
                "Save it again as an array of numbers, or of text with .astype(str)."
            )
        try:
            with open_bytes(self.path, self.member) as stream:
                if self.is_idx:
                    start = 4 + 4 * len(self.shape)
                    return np.frombuffer(stream.read(), self.dtype, -1, start).reshape(self.shape)
                values: Array = np.load(self.path, "r") if self.mapped else npy.read_array(stream)
                if isinstance(values, np.memmap):
                    stream.seek(values.offset + values.nbytes)
                if stream.read(1):  # reading to the end also checks a compressed file's checksum
                    raise ValueError("it goes on after the rows that its header gives")
        except ValueError as error:
            raise damaged(self, error) from error
        return np.char.decode(values, "utf-8", "replace") if self.dtype.kind == "S" else values

    def chunks(self) -> Iterator[Array]:
        """Its rows, a few megabytes at a time. Mapping it anew for each keeps memory flat."""
        whole = self.read()
        for rows in row_chunks(len(whole), whole[:1].nbytes):
            yield np.asarray((self.read() if self.mapped else whole)[rows])


def arrays_in(path: Path) -> Iterator[StoredArray]:
    """The arrays that a file holds, by its contents rather than its suffix."""
    with path.open("rb") as file:
        start = file.read(4)
    try:
        members: Sequence[str | None] = [None]
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                members = archive.namelist()
        for member in members:
            with open_bytes(path, member) as stream:
                if (magic := stream.read(4)) == npy.MAGIC_PREFIX[:4]:
                    first = stream.read(4)[2:3] == b"\1"
                    header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
                    shape, _, dtype = header(stream)
                    yield StoredArray(path, member, shape, dtype, False, magic == start)
                elif len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _IDX_TYPES:
                    shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
                    yield StoredArray(
                        path, member, shape, np.dtype(_IDX_TYPES[magic[2]]), True, False
                    )
                else:
                    pickled = magic[:1] == b"\x80"
                    hint = " (it looks like a pickle, which is never opened)" if pickled else ""
                    raise ValueError(f"it is not a NumPy or IDX file{hint}")
    except (zipfile.BadZipFile, ValueError, SyntaxError, TokenError, struct.error) as error:
        raise damaged(path, error) from error

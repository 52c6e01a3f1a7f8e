"""Datasets kept as arrays: which are samples and which labels, and whether they are images."""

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

from nbgpu._datasets.contents import Array, Contents, Request, Split, encode_labels, row_chunks
from nbgpu._datasets.files import (
    DAMAGE,
    Files,
    damaged,
    left_out,
    name_some,
    open_bytes,
    split_of,
    words,
)
from nbgpu._errors import NbgpuError

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

_ROLES = {
    "classes": {"classes", "names", "classnames", "vocab"},
    "labels": {"y", "label", "labels", "lbl", "lbls", "target", "targets", "class"},
    "x": {"x", "image", "images", "img", "imgs", "data", "features", "input", "inputs", "samples"},
}
_SMALLEST_IMAGE = 8  # smaller squares of plain numbers are more likely matrices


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
        with _opened(self.path, self.member) as stream:
            stream.read(self.offset)
            for chunk in [slice(0, count)] if self.fortran else row_chunks(count, row_bytes):
                rows = chunk.stop - chunk.start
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


def read_arrays(files: Files, request: Request) -> Contents:
    roles, unused = _assign_roles(files, request)
    samples = {split: _Samples.of(array) for (split, role), array in roles.items() if role == "x"}
    if len({each.shape[1:] for each in samples.values()}) > 1:
        shapes = name_some(f"{each.array} is {each.array.shape}" for each in samples.values())
        raise NbgpuError(f"The splits' samples differ in shape: {shapes}. Load them one by one.")
    if (
        ("train", "labels") not in roles
        and any(role == "labels" for _, role in roles)
        and "train" in samples
    ):
        raise NbgpuError(
            f"{samples['train'].array} has no labels, unlike the other splits. Add them."
        )
    values = sum(math.prod(each.shape) for each in samples.values())
    pixels = all(len(each.shape) == 4 for each in samples.values())
    if pixels:  # the least they could take, before reading them all to find out
        request.ensure_room(values)
        pixels = all(each.holds_pixels() for each in samples.values())
    request.ensure_room(values * (1 if pixels else 4))
    splits = {}
    for split, each in samples.items():
        labels = (
            _read_labels(roles[split, "labels"], each.array) if (split, "labels") in roles else None
        )
        splits[split] = Split(each.read(np.uint8 if pixels else np.float32), labels)
    contents = encode_labels(splits, left_out(files.path, unused, "neither samples nor labels"))
    if (names := roles.get(("train", "classes"))) and contents.classes:
        given = [str(name) for name in _decoded(names.whole())]
        if contents.classes == [str(n) for n in range(len(contents.classes))][: len(given)]:
            contents.classes = given
    return contents


def _assign_roles(
    files: Files, request: Request
) -> tuple[dict[tuple[str, str], StoredArray], list[str]]:
    """`{(split, role): array}` from names such as `x_train`, and the arrays that have no role."""
    arrays = {
        f"{name}/{array.key}" if array.member else name: array
        for name in files.arrays
        for array in stored_arrays(files.root / name)
    }
    if request.label is not None and request.label not in [a.key for a in arrays.values()]:
        raise NbgpuError(
            f"{files.path} has no array {request.label!r}. "
            f"Pass as label= one of: {name_some((repr(a.key) for a in arrays.values()), 12)}."
        )
    roles: dict[tuple[str, str], StoredArray] = {}
    unnamed: dict[str, list[StoredArray]] = {}
    for name, array in arrays.items():
        split, role = split_of(name) or "train", _role(name, array, request)
        if role is None or len(arrays) == 1:
            unnamed.setdefault(split, []).append(array)
        elif not _is_duplicate(other := roles.setdefault((split, role), array), array):
            raise NbgpuError(
                f"{other} and {array} could both be the {split} "
                f"{'samples' if role == 'x' else role}. Keep one, or name them as in x_train, "
                "y_train, x_test and y_test."
            )
    unused: list[StoredArray] = []
    for split, rest in unnamed.items():
        rest = sorted(rest, key=lambda array: -math.prod(array.shape))
        if (split, "x") not in roles and _stands_out(rest):
            roles[split, "x"] = rest.pop(0)
            # np.savez(file, images, labels) calls them arr_0 and arr_1.
            if len(rest) == 1 and rest[0].key.startswith("arr_") and (split, "labels") not in roles:
                roles[split, "labels"] = rest.pop()
        unused += rest
    if not roles or any((split, "x") not in roles for split, _ in roles):
        raise NbgpuError(
            f"{files.path} does not say which arrays are the samples: it has "
            f"{name_some((f'{name} {array.shape}' for name, array in arrays.items()), 6) or 'none'}. "
            "Name them x and y (or x_train, y_train, x_test, y_test), or use nbgpu.preload."
        )
    return roles, [array.key for array in unused]


def _role(name: str, array: StoredArray, request: Request) -> str | None:
    if array.key == request.label:
        return "labels"
    # The file's name speaks for an .npz only where its array has none: train-labels.npz/arr_0.
    file_name = array.path.name.lower().removesuffix(".npz")
    said = set(words(file_name if name.endswith("/arr_0") else array.key))
    role = next((role for role, spellings in _ROLES.items() if said & spellings), None)
    if role == "classes" and (array.dtype.kind not in "US" or said & {"feature", "file", "image"}):
        return None
    return None if role == "labels" and request.label is not None else role


def _is_duplicate(first: StoredArray, second: StoredArray) -> bool:
    """IDX folders often hold each file twice: packed and unpacked, or with a dot for a dash."""
    names = [[word for word in words(array.key) if word != "gz"] for array in (first, second)]
    alike = names[0] == names[1] and (first.shape, first.dtype) == (second.shape, second.dtype)
    return alike and all(map(np.array_equal, first.chunks(), second.chunks()))


def _stands_out(largest_first: list[StoredArray]) -> bool:
    sizes = [math.prod(array.shape) for array in largest_first]
    lengths = {array.shape[:1] for array in largest_first}
    return len(sizes) == 1 or (len(sizes) == 2 and sizes[0] > sizes[1] and len(lengths) == 1)


def _read_labels(array: StoredArray, samples: StoredArray) -> Array:
    if array.shape[:1] != samples.shape[:1]:
        raise NbgpuError(
            f"{array} has shape {array.shape}, but {samples} has {samples.shape[0]:,} samples. "
            "Save one label for each sample."
        )
    labels = _decoded(array.whole())
    if labels.dtype.kind not in "U":
        _check_numbers(array, labels, 0)
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def _decoded(values: Array) -> Array:
    return np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values


def _check_numbers(array: StoredArray, piece: Array, start: int) -> None:
    if piece.dtype.kind not in "biuf":
        raise NbgpuError(f"{array} holds {piece.dtype}, not plain numbers. Save it as float32.")
    if piece.dtype.kind == "f":
        usable = (np.abs(piece) <= np.finfo(np.float32).max).reshape(len(piece), -1).all(1)
        if not usable.all():
            raise NbgpuError(
                f"{array} has NaN, infinity or a number too large for float32 in row "
                f"{start + int(usable.argmin()):,}. Fill it in or remove the row; "
                "nbgpu.preload takes arrays as they are."
            )


@dataclass(frozen=True)
class _Samples:
    """An array and the shape in which it is served."""

    array: StoredArray
    shape: tuple[int, ...]
    channels_last: bool = False

    @classmethod
    def of(cls, array: StoredArray) -> "_Samples":
        shape = array.shape
        if not shape or 0 in shape:
            raise NbgpuError(f"{array} has shape {shape}, so no samples. Save one row for each.")
        if len(shape) == 1:
            return cls(array, (*shape, 1))
        if len(shape) == 3:
            square = shape[1] == shape[2] >= _SMALLEST_IMAGE
            if square or array.dtype == np.uint8:
                return cls(array, (shape[0], 1, *shape[1:]))
        if len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] not in (1, 3):
            return cls(array, (shape[0], shape[3], *shape[1:3]), channels_last=True)
        return cls(array, shape)

    def holds_pixels(self) -> bool:
        """Images whose values run from 0 to 255, whatever type they were saved in."""
        if self.array.dtype.kind not in "iuf":
            return False
        if self.array.dtype == np.uint8:
            return True
        brightest = 0
        for piece in self.array.chunks():
            if not (piece.min() >= 0 and piece.max() <= 255 and (piece == piece.round()).all()):
                return False
            brightest = max(brightest, piece.max())
        return bool(brightest > 1)

    def read(self, dtype: type) -> Array:
        result: Array = np.empty(self.shape, dtype)
        start = 0
        for piece in self.array.chunks():
            _check_numbers(self.array, piece, start)
            rows = result[start : start + len(piece)]
            rows[:] = np.moveaxis(piece, 3, 1) if self.channels_last else piece.reshape(rows.shape)
            if len(self.shape) == 4 and piece.dtype.str[1:] == "u2" and dtype is np.float32:
                rows /= 65535
            start += len(piece)
        return result

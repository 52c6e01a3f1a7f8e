"""Opens a file, packed or not, and refuses one that is damaged."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from nbgpu._errors import NbgpuError

_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}


def damaged(name: object, cause: object) -> NbgpuError:
    return NbgpuError(
        f"{name} cannot be read: {str(cause).rstrip('.')}. "
        "If it is damaged or incomplete, fetch or save it again, or remove it."
    )


@contextmanager
def open_bytes(path: Path, member: str | None = None) -> Iterator[IO[bytes]]:
    """Open a file, unpacking it by its contents: browsers unpack downloads and keep the name."""
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        start = stream.read(8)
        stream.seek(0)
        try:
            if start.startswith(b"PK\3\4"):
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(member or _only_member(archive, path)))
            for magic, unpack in _UNPACKERS.items():
                if start.startswith(magic):
                    stream = stack.enter_context(unpack(stream))
            yield stream
        except _DAMAGE as error:
            raise damaged(path, error) from error


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise NbgpuError(f"{path} is an archive of several files. Unpack it and pass the folder.")
    return names[0]

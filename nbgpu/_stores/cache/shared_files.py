"""Files that processes share, in memory or on disk.

They are read and written by position and never mapped, so running out of room is an error to
handle and not a bus error. Their locks are the system's, which die with the process.
"""

import multiprocessing
import os
import stat
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from nbgpu._compact import Bytes

SUPPORTED = hasattr(os, "preadv")
# The system's locks keep only other processes out. These are by process id, so that a fork finds
# its own free, whichever of its parent's threads held one.
_thread_locks: dict[int, threading.RLock] = {}


class SharedFile:
    """An open file that any process may read, write and lock."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    @property
    def is_retired(self) -> bool:
        return not os.fstat(self.descriptor).st_mode & stat.S_IWUSR

    def retire(self) -> None:
        """Gives the memory back, though forks may still have the file open."""
        os.fchmod(self.descriptor, stat.S_IRUSR)
        os.ftruncate(self.descriptor, 0)

    def read(self, start: int, size: int) -> Bytes:
        into, done = np.empty(size, np.uint8), 0
        while done < size:
            if not (count := os.preadv(self.descriptor, [into.data[done:]], start + done)):
                raise OSError("the file ends early")
            done += count
        return into

    def write(self, start: int, data: bytes | Bytes) -> None:
        rest = memoryview(data)  # type: ignore[arg-type, unused-ignore]
        while rest:
            count = os.pwrite(self.descriptor, rest, start)
            start, rest = start + count, rest[count:]

    @contextmanager
    def locked(self) -> Iterator[None]:
        with _thread_locks.setdefault(os.getpid(), threading.RLock()):
            try:
                os.lockf(self.descriptor, os.F_LOCK, 0)
                yield
            finally:
                os.lockf(self.descriptor, os.F_ULOCK, 0)


def memory_files(name: str, parts: Sequence[str]) -> list[SharedFile]:
    """Nameless files, outside /dev/shm and its limit, that go when the last process does."""
    group = f"nbgpu:{name}:{os.urandom(4).hex()}"
    try:
        return [SharedFile(os.memfd_create(f"{group}:{part}")) for part in parts]
    except (AttributeError, OSError):  # not Linux
        return [_temporary() for _ in parts]


def parents_files(name: str, parts: Sequence[str]) -> list[SharedFile] | None:
    """The parent's `memory_files`, for a worker that was spawned and so inherited none."""
    if (parent := multiprocessing.parent_process()) is None:
        return None
    with suppress(OSError, KeyError, ValueError):
        links = {_label(link): link for link in Path(f"/proc/{parent.pid}/fd").iterdir()}
        group = min(label for label in links if label.startswith(f"/memfd:nbgpu:{name}:"))
        labels = [f"{group.rpartition(':')[0]}:{part}" for part in parts]
        files = [SharedFile(os.open(links[label], os.O_RDWR)) for label in labels]
        # The parent may have closed a descriptor meanwhile, and reused its number.
        if [_label(Path(f"/proc/self/fd/{file.descriptor}")) for file in files] == labels:
            return files
    return None


def _label(link: Path) -> str:
    try:
        return str(link.readlink()).removesuffix(" (deleted)")
    except OSError:
        return ""


def _temporary() -> SharedFile:
    with tempfile.TemporaryFile() as file:
        return SharedFile(os.dup(file.fileno()))

"""RAM and disk as one store, with the counts and the warnings that all its workers share."""

import os
import struct
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Literal, get_args

from nbgpu._compact import Bytes
from nbgpu._errors import NbgpuWarning
from nbgpu._stores.cache.options import Options
from nbgpu._stores.cache.records import Record, RecordFile, open_folder
from nbgpu._stores.cache.room import disk_room, ram_pool
from nbgpu._stores.cache.shared_files import SharedFile, memory_files, parents_files
from nbgpu._units import format_bytes

Outcome = Literal["GPU", "RAM", "disk", "computed"]
Trouble = Literal["no room", "no GPU", "odd item", "odd state", "random", "stale"]
_COUNTS: tuple[str, ...] = (
    *get_args(Outcome),
    *get_args(Trouble),
    "RAM full",
    "disk failed",
    "audited",
    "outdated",
)
_COUNT = struct.Struct("<Q")
_PARTS = ("index", "data", "counts")
TierReport = tuple[str, int, int, str]  # a tier, its items, its bytes and its budget


class Tiers:
    """A cache's records. A spawned worker shares the RAM of its parent's with the same name."""

    def __init__(self, name: str | None, options: Options) -> None:
        self.name, self.options = name or os.urandom(8).hex(), options
        self.disk: RecordFile | None = None
        self._writes_disk, self._warned = False, set[Trouble]()
        self._retire: Callable[[], object] = lambda: None
        self.clear()
        self._unused_in = os.getpid()
        if options.folder:
            try:
                self.disk, self._writes_disk = open_folder(options.folder)
            except OSError as error:
                self._disk_failed(error)

    def clear(self) -> None:
        """Frees the RAM. The folder stays as it is."""
        self._retire()
        self._use(memory_files(self.name, _PARTS))
        self._retire = weakref.finalize(self, _retire, self.ram, os.getpid())

    def records(self, key: bytes) -> Iterator[tuple[Outcome, Record]]:
        if self._unused_in == os.getpid():
            self._unused_in = 0
            if files := parents_files(self.name, _PARTS):
                self._use(files)
        if record := self.ram.find(key):
            yield "RAM", record
        with suppress(OSError):
            if self.disk is not None and (record := self.disk.find(key)):
                yield "disk", record

    def keep(
        self,
        key: bytes,
        parts: Sequence[bytes | Bytes],
        bad: dict[Outcome, Record],
        *,
        disk: bool,
        ram: bool,
    ) -> None:
        """Stores a record.

        RAM gets only what the disk has no room for, so that two small budgets add up.
        """
        if disk and self.disk is not None and self._can_write_disk():
            try:
                if self.disk.put(key, parts, self._disk_admits, bad.get("disk")):
                    return
            except OSError as error:
                self._disk_failed(error)
        try:
            if ram and not self.ram.put(key, parts, self._ram_admits, bad.get("RAM")):
                self.add("RAM full")
        except OSError as error:
            self._ram_failed(error)

    def has_room(self, nbytes: int) -> bool:
        """Whether a record of this size would be kept."""
        try:
            if self._can_write_disk() and self._disk_admits(nbytes):
                return True
        except OSError as error:
            self._disk_failed(error)
        try:
            return self._ram_admits(nbytes)
        except OSError as error:
            self._ram_failed(error)
        return False

    def promote(self, record: Record, replaces: Record | None) -> None:
        """Copies a record from disk to RAM, if there is room."""
        try:
            if self._ram_admits(record.size):
                self.ram.put(record.key, [record.read(0, record.size)], self._ram_admits, replaces)
        except OSError as error:
            self._ram_failed(error)

    @property
    def reads(self) -> int:
        return sum(map(self.count, get_args(Outcome)))

    def locked(self) -> AbstractContextManager[None]:
        """Keeps the other threads and workers of this cache waiting."""
        return self._counts.locked()

    def count(self, name: str) -> int:
        raw = os.pread(self._counts.descriptor, _COUNT.size, _COUNTS.index(name) * _COUNT.size)
        return int.from_bytes(raw, "little")

    def add(self, name: str, amount: int = 1) -> int:
        """Adds to a count, and gives it as it was."""
        before = 0
        with suppress(OSError), self._counts.locked():
            before = self.count(name)
            self._counts.write(_COUNTS.index(name) * _COUNT.size, _COUNT.pack(before + amount))
        return before

    def warn(self, trouble: Trouble, message: str) -> None:
        """Warns once, whichever process meets the trouble."""
        if trouble not in self._warned and not self.add(trouble):
            self._warned.add(trouble)
            warnings.warn(message, NbgpuWarning, stacklevel=2)

    def table(self, title: str, *rows: TierReport) -> str:
        options, tiers = self.options, list(rows)
        if options.ram != 0:
            budget = f"{format_bytes(ram_pool.limit)}, shared" if options.ram is None else None
            tiers.append(
                ("RAM", len(self.ram), self.ram.nbytes, budget or format_bytes(options.ram or 0))
            )
        if self.disk is not None:
            limit = options.disk or self.disk.nbytes + max(0, disk_room(self.disk))
            budget = format_bytes(limit) if self._writes_disk else "read-only"
            tiers.append(("disk", len(self.disk), self.disk.nbytes, budget))
        reads = self.reads
        hits = reads - self.count("computed")
        share = f" ({hits / reads:.0%})" if reads else ""
        lines = [f"Cache of {title}: {hits:,} hits in {reads:,} reads{share}"]
        lines.append(f"{'tier':<5}{'hits':>12}{'items':>12}{'size':>10}  budget")
        lines += [
            f"{tier:<5}{self.count(tier):>12,}{items:>12,}{format_bytes(nbytes):>10}  {budget}"
            for tier, items, nbytes, budget in tiers
        ]
        return "\n".join(lines)

    def _use(self, files: list[SharedFile]) -> None:
        index, data, self._counts = files
        self.ram = RecordFile(index, data, checked=False)
        if self.options.ram is None:
            ram_pool.join(self.ram)

    def _can_write_disk(self) -> bool:
        return self._writes_disk and not self.count("disk failed")

    def _ram_admits(self, nbytes: int) -> bool:
        budget = self.options.ram
        if budget is None:
            return ram_pool.admits(nbytes) and ram_pool.machine_admits(nbytes)
        if self.ram.nbytes + nbytes > budget:
            return False
        if not ram_pool.machine_admits(nbytes):
            raise OSError("the machine is running out of memory")
        return True

    def _disk_admits(self, nbytes: int) -> bool:
        assert self.disk is not None
        if self.options.disk is not None:
            return self.disk.nbytes + nbytes <= self.options.disk
        if nbytes > disk_room(self.disk):
            raise OSError("the disk is nearly full")
        return True

    def _ram_failed(self, error: OSError) -> None:
        self.warn(
            "no room",
            f"nbgpu.cache stopped filling RAM at {format_bytes(self.ram.nbytes)}: {error}. "
            "The other items are computed each time; folder= would keep them on disk.",
        )

    def _disk_failed(self, error: OSError) -> None:
        self.add("disk failed")
        self.warn(
            "no room",
            f"nbgpu.cache cannot write to {self.options.folder}: {error}. Only speed is lost. "
            "Make room, or pass another folder=, and run the line again.",
        )


def _retire(records: RecordFile, owner: int) -> None:
    if os.getpid() == owner:
        records.retire()

"""How much each tier may hold."""

import gc
import os
import re
import weakref
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from nbgpu._errors import NbgpuError
from nbgpu._feed.budget import room_for_data
from nbgpu._feed.cache.shelf import Shelf
from nbgpu._machine import host
from nbgpu._machine.devices import device_memory

Size = int | float | str
Budget = int | None  # None is "auto"

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d+)?|\.\d+) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_RAM_RESERVE = 0.15, 4e9  # the share of RAM, up to these bytes, that filling always leaves free
_DISK_RESERVE = 0.1, 2e9  # likewise of a disk, for checkpoints, unless a budget is given
_LOOK_EVERY = 4_000_000  # bytes; reading the machine's memory takes longer than storing an item


@dataclass(frozen=True)
class Options:
    ram: Budget
    gpu: Budget
    folder: Path | None
    disk: Budget
    key: Any

    @classmethod
    def checked(cls, ram: Size, gpu: Size, folder: Any, disk: Size, key: Any) -> "Options":
        sizes = parse_size("ram", ram), parse_size("gpu", gpu), parse_size("disk", disk)
        if folder is None and sizes[2]:
            raise NbgpuError(f"disk={disk!r} needs a place. Pass folder='cache' as well.")
        if folder is not None:
            if not isinstance(folder, str | os.PathLike) or folder == "":
                raise NbgpuError(f"folder={folder!r} is not a path. Pass one, such as 'cache'.")
            folder = Path(folder).expanduser().absolute()
            if folder.is_file():
                raise NbgpuError(f"{folder} is a file. Pass a folder, which need not exist yet.")
        return cls(sizes[0], sizes[1], None if sizes[2] == 0 else folder, sizes[2], key)


def parse_size(name: str, size: Any) -> Budget:
    if isinstance(size, str):
        if size == "auto":
            return None
        if match := _SIZE.fullmatch(size.strip()):
            power = " kmgt".index((match[2] or " ").lower())
            return int(round(float(match[1]) * (1024 if match[3] else 1000) ** power, 0))
    elif isinstance(size, Real) and not isinstance(size, bool):
        number = float(size)
        if number == 0 or 1 <= number < float("inf"):
            return int(number)
    raise NbgpuError(
        f"{name}={size!r} is not a size. Pass bytes, text such as '8GB', 'auto', or 0 for none."
    )


class RamPool:
    """What all the "auto" budgets of a process and its workers share."""

    def __init__(self) -> None:
        self.limit = 0
        self._shelves = weakref.WeakSet[Shelf]()
        self._allowance = 0

    def join(self, shelf: Shelf) -> None:
        if self._held() > self.limit / 4:
            gc.collect()  # the last fold's cache may be garbage already
        memory = host.ram()
        self.limit = room_for_data(min(memory.free + self._held(), memory.total), memory.total)
        self._shelves.add(shelf)

    def admits(self, nbytes: int) -> bool:
        return self._held() + nbytes <= self.limit

    def machine_admits(self, nbytes: int) -> bool:
        """Other notebooks and ranks fill too, and the model may have grown since `join`."""
        if nbytes > self._allowance:
            memory = host.ram()
            spare = memory.free - _reserve(memory.total, *_RAM_RESERVE)
            self._allowance = min(spare, nbytes + _LOOK_EVERY)
        self._allowance -= nbytes
        return self._allowance >= 0

    def _held(self) -> int:
        return sum(shelf.nbytes for shelf in list(self._shelves))


ram_pool = RamPool()


def disk_room(shelf: Shelf) -> int:
    disk = os.fstatvfs(shelf.data.descriptor)
    return disk.f_bavail * disk.f_frsize - _reserve(disk.f_blocks * disk.f_frsize, *_DISK_RESERVE)


def device_room(device: torch.device) -> int:
    """Earlier caches have taken their part already, so this too is one pool."""
    memory = device_memory(device)
    return room_for_data(memory.free, memory.total)


def _reserve(total: int, share: float, most: float) -> int:
    return int(min(total * share, most))

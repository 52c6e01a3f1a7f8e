"""What an "auto" budget allows in RAM and on disk."""

import gc
import os
import weakref
from dataclasses import replace

from nbgpu._machine import host
from nbgpu._stores.budget import CPU, budget_on
from nbgpu._stores.cache.records import RecordFile

_RAM_RESERVE = 0.15, 4e9  # the share of RAM, up to these bytes, that filling always leaves free
_DISK_RESERVE = 0.1, 2e9  # likewise of a disk, for checkpoints, unless a budget is given
_LOOK_EVERY = 4_000_000  # bytes; reading the machine's memory takes longer than storing an item


class RamPool:
    """What all the "auto" budgets of a process and its workers share."""

    def __init__(self) -> None:
        self.limit = 0
        self._files = weakref.WeakSet[RecordFile]()
        self._allowance = 0

    def join(self, records: RecordFile) -> None:
        if self._held() > self.limit / 4:
            gc.collect()  # the last fold's cache may be garbage already
        budget = budget_on(CPU)
        self.limit = replace(budget, free=min(budget.free + self._held(), budget.total)).room
        self._files.add(records)

    def admits(self, nbytes: int) -> bool:
        return self._held() + nbytes <= self.limit

    def machine_admits(self, nbytes: int) -> bool:
        """Whether the machine can still spare so much RAM.

        Other notebooks and ranks fill too, and the model may have grown since `join`.
        """
        if nbytes > self._allowance:
            memory = host.ram()
            spare = memory.free - _reserve(memory.total, *_RAM_RESERVE)
            self._allowance = min(spare, nbytes + _LOOK_EVERY)
        self._allowance -= nbytes
        return self._allowance >= 0

    def _held(self) -> int:
        return sum(records.nbytes for records in list(self._files))


ram_pool = RamPool()


def disk_room(records: RecordFile) -> int:
    disk = os.fstatvfs(records.data.descriptor)
    return disk.f_bavail * disk.f_frsize - _reserve(disk.f_blocks * disk.f_frsize, *_DISK_RESERVE)


def _reserve(total: int, share: float, most: float) -> int:
    return int(min(total * share, most))

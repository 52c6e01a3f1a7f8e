"""Shared memory on which forked workers hand over large results, since a pipe is slow."""

import mmap
import pickle
from contextlib import suppress
from typing import NamedTuple

from nbgpu._items.packing import Packer
from nbgpu._items.source import Item

_CAPACITY = 2**28  # of addresses: only what is written takes memory
_LEAST_BYTES = 4096
_ALIGNMENT = 64
_NORESERVE = 0x4000  # Linux's, which Python names from 3.13 on


class Parcel(NamedTuple):
    """What goes through the pipe: a pickle, and where on the tray its large arrays are."""

    pickled: bytes
    places: list[slice]


class Tray:
    """Carries one result at a time. Unlike torch's shared tensors it needs no /dev/shm."""

    def __init__(self, packer: Packer) -> None:
        self._packer, self._memory = packer, memoryview(bytearray())
        with suppress(OSError):  # without it, all goes through the pipe
            self._memory = memoryview(mmap.mmap(-1, _CAPACITY, mmap.MAP_SHARED | _NORESERVE))

    def put(self, result: Item) -> Parcel:
        places = list[slice]()

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            raw, start = buffer.raw(), places[-1].stop if places else 0
            start += -start % _ALIGNMENT
            if not _LEAST_BYTES <= len(raw) <= len(self._memory) - start:
                return True
            places.append(slice(start, start + len(raw)))
            self._memory[places[-1]] = raw
            return False

        return Parcel(self._packer.dumps(result, stays_in_pickle), places)

    def get(self, parcel: Parcel, lends: bool) -> Item:
        """The result. If it `lends` the arrays, the next `put` overwrites them."""
        arrays = (self._memory[place] for place in parcel.places)
        copies = (memoryview(bytearray(array)) for array in arrays)
        return self._packer.loads(parcel.pickled, arrays if lends else copies)

    def clear(self) -> None:
        """Gives the memory back, even if a traceback still refers to it."""
        if isinstance(memory := self._memory.obj, mmap.mmap):
            with suppress(OSError):  # a sandbox's kernel may not know how
                memory.madvise(mmap.MADV_REMOVE)

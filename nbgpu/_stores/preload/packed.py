"""Items of any shape and type, as bytes in RAM.

Forked workers share these bytes, whereas reference counts would make each copy a list of objects.
"""

import pickle
from typing import Any

import numpy as np
import torch

from nbgpu._batches import same
from nbgpu._compact import Bytes
from nbgpu._errors import NbgpuError
from nbgpu._items.packing import Packer
from nbgpu._items.source import Item
from nbgpu._stores.budget import CPU, ensure_fits

_SLAB_BYTES = 2**26  # NumPy asks for huge pages, which are several times quicker to fill


class Packed:
    """Storage on the host: blocks of bytes, and each item's block, start and stop."""

    device = CPU
    tensors: tuple[torch.Tensor, ...] = ()

    def __init__(self, blocks: list[Bytes], places: np.ndarray[Any, Any], packer: Packer) -> None:
        self._blocks, self._places, self._packer = blocks, places, packer

    def __len__(self) -> int:
        return len(self._places)

    def item(self, row: int) -> Item:
        block, start, stop = self._places[row].tolist()
        return self._packer.loads(memoryview(self._blocks[block])[start:stop])

    def holds(self, row: int, fixed: Item) -> bool:
        return same(self.item(row), fixed)


class PackedWriter:
    """Sizes packed storage from a sample, and fills it a run of items at a time."""

    device = Packed.device

    def __init__(self, sample: list[Item], packer: Packer, length: int) -> None:
        self._packer = packer
        self._blocks: list[Bytes] = []
        self._spare: Bytes = np.empty(0, np.uint8)  # the rest of the latest slab
        self._places: list[np.ndarray[Any, Any]] = []
        sampled = sum(len(self.prepare(item)) for item in sample)
        self._allowed = self.nbytes = sampled * length // max(1, len(sample))

    @property
    def written(self) -> int:
        return sum(map(len, self._blocks))

    def prepare(self, item: Item) -> bytes:
        try:
            return self._packer.dumps(item)
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise NbgpuError(
                f"An item holds something that cannot be copied ({error}). Return the data "
                "itself from the dataset, and not a handle or a generator."
            ) from error

    def pack(self, items: list[bytes]) -> tuple[Bytes, list[int]]:
        return np.frombuffer(b"".join(items), np.uint8), [len(item) for item in items]

    def write(self, start: int, pack: tuple[Bytes, list[int]]) -> None:
        block, sizes = pack
        self._allowed -= len(block)
        if self._allowed < 0:  # the items are larger than the sample's
            self._allowed = max(len(block), self.nbytes // 20)
            ensure_rest_fits(self._allowed, start)
        stops = np.cumsum(sizes)
        self._places.append(
            np.stack([np.full_like(stops, len(self._blocks)), stops - sizes, stops], 1)
        )
        if len(block) > len(self._spare):
            room = min(max(0, self._allowed), max(_SLAB_BYTES, 16 * len(block)))
            self._spare = np.empty(len(block) + room, np.uint8)
        kept, self._spare = np.split(self._spare, [len(block)])
        kept[:] = block
        self._blocks.append(kept)

    def finish(self) -> Packed:
        places = np.concatenate([np.empty((0, 3), np.int64), *self._places])
        return Packed(self._blocks, places, self._packer)

    def discard(self) -> None:
        self._blocks.clear()
        self._places.clear()
        self._spare = np.empty(0, np.uint8)


def ensure_rest_fits(nbytes: int, written: int) -> None:
    """Refuses unless RAM has room for more than was planned, after so many items."""
    way_out = f"The items are larger than estimated. Preload a Subset of the first {written:,}."
    ensure_fits(nbytes, CPU, "the rest of this data", way_out)

"""The GPU tier: rows of batches that have passed by, kept where the model is.

Workers cannot reach the device. So they leave out the items that have a row there, and the
training process joins what they send to those rows. Of an item with random steps, a row has the
fixed part.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from nbgpu._batches import as_tensor, flatten
from nbgpu._items.parts import Internal
from nbgpu._items.probe import Probe
from nbgpu._items.source import Collate, Item
from nbgpu._machine.accelerator import release_memory
from nbgpu._machine.peaks import empty_data
from nbgpu._machine.uploads import to_device
from nbgpu._stores.base import Batch
from nbgpu._stores.batched.handover import Handover, Mixed, Unfinished
from nbgpu._stores.budget import budget_on
from nbgpu._stores.cache.options import Limit
from nbgpu._stores.cache.tiers import TierReport
from nbgpu._stores.preload.table import Column, Layout, Table, Texts
from nbgpu._units import format_bytes

if TYPE_CHECKING:
    from nbgpu._stores.cache.store import Cached

_NOWHERE, _UNFIT = -1, -2  # in place of a row


class Entry(NamedTuple):
    """An item's fixed part on its way from a worker, unless its row holds it."""

    number: int
    row: int
    is_held: bool
    item: Item = None


class Delivery(NamedTuple):
    """A batch on its way from a worker: `batch` has the items that are not held."""

    entries: Sequence[tuple[int, int, bool]]
    batch: Batch


class RowReader(Internal):
    """The workers' half of the tier. Which item has which row is in shared memory."""

    _views: tuple[memoryview, memoryview] | None = None  # far quicker to index than tensors

    def __init__(self, store: "Cached", stack: Collate, capacity: int) -> None:
        self.store, self._stack, self.version = store, stack, store.version
        self._is_unfinished = store.is_random
        # The last entry counts the rows that are taken.
        self.row_of = torch.full((len(store) + 1,), _NOWHERE, device="cpu").share_memory_()
        self.is_filled = torch.zeros(capacity, dtype=torch.bool, device="cpu").share_memory_()

    def read(self, index: int) -> Entry:
        if not self._views:  # a batch starts
            self.store.start_batch()
            self._views = self.row_of.numpy().data, self.is_filled.numpy().data
            if self.store.version != self.version:
                self.version = None  # the rows are of no use until the next epoch makes new ones
        (row_of, is_filled), row = self._views, _NOWHERE
        if self.version is not None:
            index = range(len(row_of) - 1)[index]
            row = row_of[index]
        if row >= 0 and is_filled[row]:
            return Entry(index, row, True)
        if self.version is not None and row == _NOWHERE and row_of[-1] + 1 < len(is_filled):
            with self.store.tiers.locked():
                if row_of[-1] + 1 < len(is_filled):
                    row = row_of[index] = row_of[-1] = row_of[-1] + 1
        kept, is_fixed = self.store.fixed_part(index, wants_ram=row < 0)
        item = kept if self._is_unfinished else self.store.reader.finish(kept, index)
        return Entry(index, row if is_fixed else _NOWHERE, False, item)

    def reject(self, index: int) -> None:
        """Leaves an item to the other tiers."""
        self.row_of[index] = _UNFIT

    def end_batch(self) -> None:
        self._views = None
        self.store.end_batch()

    def collate(self, entries: list[Entry]) -> Delivery:
        self.end_batch()
        items = [item for _, _, is_held, item in entries if not is_held]
        return Delivery([entry[:3] for entry in entries], self._stack(items) if items else None)


class GpuTier:
    """The training process's half. `budget` is in bytes, or None for what there is room for."""

    def __init__(
        self, device: torch.device, budget: Limit, batch_augment: bool | None = False
    ) -> None:
        self.device, self.budget, self.batch_augment = device, budget, batch_augment
        self._handover: Handover | None = None
        self.reader: RowReader | None = None
        self._table: Table | None = None
        self._width = self._allowed = 0

    @property
    def nbytes(self) -> int:
        return self._width * len(self.reader.is_filled) if self.reader else 0

    def start_epoch(
        self,
        store: "Cached",
        stack: Collate | None,
        handover: Handover | None = None,
        why: str = "",
    ) -> RowReader | None:
        """Drops the rows of a dataset that has changed. None if these items can have no rows.

        Items with random steps need a `handover`. `why` is the reason that they have none.
        """
        self._handover = handover
        if store.is_random:
            stack = default_collate if handover else None
        if self.reader and stack and self.reader.version == store.version:
            return self.reader
        self.reader = self._table = None  # first, so that their memory counts as free
        if stack and len(store):
            self._allocate(store, stack)
        if not self.reader:
            cause = "its batches are not just tensors and texts stacked from the items"
            if store.is_random:
                cause = f"the random steps run for each item: {why}"
            store.tiers.warn(
                "no GPU",
                f"nbgpu.cache keeps nothing on the GPU, since {cause}. Items go to RAM instead.",
            )
        return self.reader

    def join(self, delivery: Batch) -> Batch:
        """The whole batch. The items that were sent fill the rows that were reserved for them."""
        if isinstance(delivery, Unfinished | Mixed):
            return delivery._replace(fields=self.join(delivery.fields))
        if not isinstance(delivery, Delivery):  # each item was finished by itself
            return delivery
        assert self._table is not None
        assert self.reader
        numbers, rows, is_held = map(np.array, zip(*delivery.entries, strict=True))
        held, sent = np.flatnonzero(is_held), np.flatnonzero(~is_held)
        if len(held):
            self.reader.store.tiers.add("GPU", len(held))
        if not len(sent):
            return self._table.batch(torch.from_numpy(rows))
        batch = to_device(delivery.batch, self.device)
        leaves = self._leaves(batch)
        places = np.flatnonzero(rows[sent] >= 0)
        if not self._table.fits(leaves):
            self.reader.row_of[numbers[sent][places]] = _UNFIT
        elif len(places):
            self._table.put(rows[sent][places], leaves, places)
            self.reader.is_filled.numpy()[rows[sent][places]] = True
        if not len(held):
            return batch
        order = np.argsort(np.concatenate([held, sent]))
        return self._table.batch_with(torch.from_numpy(rows[held]), leaves, torch.from_numpy(order))

    def holds(self, index: int, item: Item) -> bool:
        """False if the item has a row, and is not what the row has."""
        row = int(self.reader.row_of[index]) if self.reader else _NOWHERE
        is_held = self.reader and row >= 0 and self.reader.is_filled[row]
        if self._handover and (item := self._handover.fields(item)) is None:
            return True  # it has another pipeline now, which the change detector judges
        return not is_held or self._table is None or self._table.holds(row, item)

    def release(self) -> None:
        self.reader = self._table = None
        release_memory(self.device)

    def report(self) -> TierReport:
        """Its line in what a cache prints."""
        count = int(self.reader.is_filled.sum()) if self.reader else 0
        note = ", on the CPU" if self.device.type == "cpu" else ""
        return "GPU", count, count * self._width, format_bytes(self._allowed) + note

    def _allocate(self, store: "Cached", stack: Collate) -> None:
        probe = Probe(store.source)
        with probe.quietly():
            item = self._handover.example if self._handover else probe.read(0)
            batch = stack([item])
        self._structure = flatten(item)[1] or False
        leaves = self._leaves(batch)
        if not all(isinstance(leaf, torch.Tensor | tuple | list) for leaf in leaves):
            return
        room = budget_on(self.device).room
        self._allowed = room if self.budget is None else min(self.budget, room)
        self._width = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
        capacity = min(len(store), self._allowed // max(1, self._width))
        columns = [
            Column(empty_data((capacity, *leaf.shape[1:]), leaf.dtype, self.device))
            if isinstance(leaf, torch.Tensor)
            else Texts(capacity)
            for leaf in leaves
        ]
        layout = Layout(item)
        self._table = Table(columns, layout, Layout(batch, layout), self.device)
        self.reader = RowReader(store, stack, capacity)

    def _leaves(self, batch: Batch) -> list[Any]:
        leaves = flatten(batch, like=self._structure)[0]
        return [as_tensor(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]

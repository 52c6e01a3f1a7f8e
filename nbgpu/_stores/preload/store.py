"""Preloaded data: shared by its subsets, kept true to its source, and released at once."""

import warnings
from typing import Any, Self

import torch
from torch.utils.data import get_worker_info

from nbgpu._batches import bytes_in
from nbgpu._errors import NbgpuError, NbgpuWarning
from nbgpu._items.changes import Change, Changes
from nbgpu._items.parts import Internal, shallow_copy
from nbgpu._items.reader import ItemReader
from nbgpu._items.source import Item, Read, Source, unwrap
from nbgpu._machine.accelerator import release_memory
from nbgpu._machine.uploads import to_device
from nbgpu._one_off import say
from nbgpu._stores.base import BatchTransform, ItemStore, is_beside_training
from nbgpu._stores.budget import CPU
from nbgpu._stores.preload.packed import Packed
from nbgpu._stores.preload.plan import DEFAULTS, Plan, PreloadOptions, Storage, ensure_all_fit
from nbgpu._stores.preload.planning import plan_for
from nbgpu._stores.preload.table import Rows, Table
from nbgpu._units import format_bytes


class PreloadedData(Internal):
    """Storage that is kept true to its source.

    `device` is where batches go, which for storage on the host may be somewhere else.
    """

    reader: ItemReader | None = None
    original: object = None  # the user's dataset, where there is no reader to hold it
    options = DEFAULTS
    _changes: Changes | None = None
    _seen: Change | None = None  # in the midst of an epoch, and not yet acted on
    _has_warned = False

    def __init__(self, storage: Storage, device: torch.device) -> None:
        self._storage: Storage | None = storage
        self.device, self.length, self.version = device, len(storage), 0

    @classmethod
    def filled(cls, plan: Plan) -> Self:
        data = cls(plan.fill(), plan.device)
        data.reader, data.options, data._changes = plan.reader, plan.options, plan.watch()
        if plan.remark:
            say(plan.remark)
        return data

    @classmethod
    def of(cls, source: Source, device: torch.device, options: PreloadOptions) -> Self:
        plan = plan_for(source, device, options)
        ensure_all_fit([plan])
        return cls.filled(plan)

    @property
    def storage(self) -> Storage:
        if self._storage is None and self.reader:  # reading it again was interrupted
            self._read_again(plan_for(self.reader.source, self.device, self.options))
        if self._storage is None:
            raise NbgpuError("This data was released. Run the line that loaded it again.")
        return self._storage

    @property
    def by_item(self) -> Storage:
        """Where single items are read from."""
        storage = self.storage
        return storage.on_host or storage if isinstance(storage, Table) else storage

    @property
    def is_unfinished(self) -> bool:
        """Whether each item has random steps left that run on the host."""
        return isinstance(self._storage, Packed) and bool(self.reader and self.reader.is_random)

    @property
    def is_shared(self) -> bool:
        """Whether the storage is the source's own memory, or has no source to differ from."""
        if self.reader is None:
            return True
        source = self.reader.source
        return bool(source.arrays()) and source.shares(self.storage.tensors)

    def serves(self, device: torch.device, options: PreloadOptions) -> bool:
        """Whether preloading again, with these options, would only make a copy of this."""
        is_random = self.reader is not None and self.reader.is_random
        reaugments = options.batch_augment not in (None, self.options.batch_augment)
        reshrinks = options.shrink not in (None, self.options.shrink)
        differs = reshrinks or (is_random and (options.freeze or reaugments))
        return self._storage is not None and device == self.device and not differs

    def item(self, row: int) -> Item:
        kept = self.by_item.item(row)
        return self.reader.finish(kept, row) if self.reader and self.is_unfinished else kept

    def accept(self) -> None:
        """Accepts what the random steps have changed in the user's objects."""
        if self._changes and self.reader and self.reader.is_random and not is_beside_training():
            self._changes.accept()

    def has_changed(self) -> bool:
        """Whether the source has changed in the midst of an epoch, which must then read from it."""
        change = self._change(None)
        if not change or (change.is_removal and not self._can_read()):
            return False
        if not (self._has_warned or get_worker_info()):
            self._warn(change)
        self._seen = change
        return True

    def refresh(self, row: int | None = None, *, thorough: bool = False) -> None:
        """Reads the source again if it no longer gives what was kept."""
        if not self.reader or get_worker_info():
            return
        change = self._change(row, thorough=thorough)
        if not self._changes:
            change = Change("The data") if thorough and self._can_read() else None
        elif thorough and not change and not self.is_shared:
            index = self.reader.stale_item(self.storage.holds)
            self._changes.accept()
            change = None if index is None else Change(f"Item {index}")
        if change and change.is_removal and not self._can_read():
            self._changes = self._seen = None  # they would hold the memory that the user has freed
        elif change:
            if not self._has_warned:
                self._warn(change)
            self._read_again(plan_for(self.reader.source, self.device, self.options))
        elif thorough and self._changes:
            self.reader.check_workers()

    def release(self) -> None:
        self.reader = self._changes = self._seen = None
        self._drop()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy no longer follows the source. Random steps' code cannot be pickled."""
        if self.reader and self.is_unfinished:
            return PreloadedData.of, (self.reader.source, self.device, self.options)
        return PreloadedData, (self.storage, self.device)

    def _change(self, row: int | None, *, thorough: bool = False) -> Change | None:
        if self._seen or not self._changes:
            return self._seen
        change = self._changes.thorough() if thorough else self._changes.poll(row)
        if not change and isinstance(table := self.storage, Table) and not table.follow_steps():
            return Change("A random step")
        return change

    def _can_read(self) -> bool:
        return self.reader is not None and self.reader.can_read()

    def _warn(self, change: Change) -> None:
        message = f"{change.name} has changed since preloading, so the data is read again."
        warnings.warn(message, NbgpuWarning, stacklevel=2)
        self._has_warned = True

    def _read_again(self, plan: Plan) -> None:
        self._drop()  # first, since there may not be room for both
        ensure_all_fit([plan])
        storage = plan.fill()
        self.reader, self._changes, self._has_warned = plan.reader, plan.watch(), False
        self._storage, self.length, self._seen = storage, len(storage), None

    def _drop(self) -> None:
        self._storage = None
        self.version += 1
        release_memory(self.device)


class Preloaded(ItemStore):
    """Preloaded data as a dataset sees it. With `rows`, it stands for `subset`, a part of it."""

    fix = "preload"

    def __init__(
        self,
        data: PreloadedData,
        batch_transform: BatchTransform | None = None,
        rows: Rows | None = None,
        subset: object = None,
    ) -> None:
        self.data, self.batch_transform = data, batch_transform
        self.rows, self.subset = rows, subset

    @property
    def source(self) -> Source | None:
        return self.data.reader.source if self.data.reader else None

    @property
    def is_random(self) -> bool:
        return self.data.reader is not None and self.data.reader.is_random

    @property
    def is_on_host(self) -> bool:
        """Whether workers can read the items: they can neither read nor pin a GPU's."""
        return self.data.by_item.device == CPU

    def __len__(self) -> int:
        return self.data.length if self.rows is None else len(self.rows)

    def __repr__(self) -> str:
        try:
            storage = self.data.storage
        except NbgpuError:
            return "<preloaded dataset, released>"
        nbytes = storage.nbytes if isinstance(storage, Table) else bytes_in(storage.tensors)
        size = f", {format_bytes(nbytes)}" if nbytes else ""
        return f"<preloaded dataset of {len(self):,} items on {storage.device}{size}>"

    def check(self) -> None:
        self.data.refresh(thorough=True)
        parent, rows = unwrap(self.subset)
        whole = getattr(parent, "_store", None)
        if rows is not None and isinstance(whole, Preloaded) and whole.data is self.data:
            self.rows = whole.rows_of(torch.from_numpy(rows))

    def start_batch(self, index: int | None = None) -> Read:
        return self._from_source if self.data.has_changed() else self._kept

    def end_batch(self) -> None:
        self.data.accept()

    def rehearsal(self) -> Read:
        if not (self.data.reader and self.data.is_unfinished):
            return self._kept
        read = self.data.reader.rehearsal(self.data.storage.item)
        return lambda index: read(self.row(index))

    def release(self) -> None:
        if self.rows is not None:  # the next fold needs the parent's copy
            self.data, self.subset = shallow_copy(self.data), None
        self.data.release()

    def _kept(self, index: int) -> Item:
        item = self.data.item(self.row(index))
        return item if self.is_on_host else to_device(item, CPU)

    def _from_source(self, index: int) -> Item:
        assert self.data.reader is not None
        return self.data.reader.whole(index if self.rows is None else int(self.rows[index]))

    def row(self, index: int) -> int:
        """Where an item is stored."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self):,} items")
        return int(index % len(self) if self.rows is None else self.rows[index])

    def rows_of(self, indices: torch.Tensor) -> Rows:
        """Where items are stored. A bad index on a GPU would end the process's use of it."""
        low, high = map(int, indices.aminmax()) if len(indices) else (0, 0)
        for index in (high, low) if len(indices) else ():
            self.row(index)
        indices = indices % len(self) if low < 0 else indices
        return indices if self.rows is None else self.rows[indices]

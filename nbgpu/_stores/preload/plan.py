"""What every way of preloading offers: its size before anything is read, then its storage."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import torch

from nbgpu._items.changes import Changes
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.probe import Probe
from nbgpu._items.reader import ItemReader
from nbgpu._items.source import Item
from nbgpu._items.split.pausing import PausingSplit
from nbgpu._stores.base import MayBeFixed
from nbgpu._stores.budget import ensure_fits
from nbgpu._stores.cache.options import Options


class PreloadOptions(NamedTuple):
    """The arguments of `preload` that decide what is kept."""

    freeze: bool = False
    shrink: int | None = None
    batch_augment: bool | None = None


DEFAULTS = PreloadOptions()


class Storage(Protocol):
    """Items by row number. What it hands out is a copy, safe to edit in place."""

    @property
    def device(self) -> torch.device: ...

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]: ...

    def __len__(self) -> int: ...

    def item(self, row: int) -> Item: ...

    def holds(self, row: int, fixed: Item) -> bool:
        """Whether this is the fixed part that was stored in the row."""


class Plan(ABC):
    """How a source will be stored, and what that takes. Making one allocates nothing of size."""

    reader: ItemReader
    options = DEFAULTS
    way_out: str  # if it does not fit
    cached_bytes: int  # what `cache` would take, which keeps items in their own dtype
    remark: str | None = None  # for the user, once it is carried out
    by_item = False  # whether an epoch still has work to do for each item
    spares_work = True  # whether making an item takes clearly longer than fetching a kept one

    def __init__(self, probe: Probe, device: torch.device) -> None:
        self.probe, self.source, self.device = probe, probe.source, device
        self.item_seconds = probe.item_seconds  # to read and store one; filling measures it best

    @property
    def stored_bytes(self) -> int:
        """What it keeps: as `needs` has it, or once it is filled, as it has turned out."""
        return self.needs[1]

    @property
    @abstractmethod
    def needs(self) -> tuple[torch.device, int]:
        """Where the data will be kept, and its bytes."""

    @abstractmethod
    def fill(self) -> Storage:
        """Reads everything."""

    def watch(self) -> Changes:
        """Starts to watch all that the stored items depend on."""
        reader, source = self.reader, self.source
        arrays = source.arrays() or ()
        # Storage that is the source's own tensors has their edits already.
        shared = {id(array) for array in arrays} if self.needs[1] == 0 else ()
        lines = reader.split.last_fixed_lines if isinstance(reader.split, PausingSplit) else None
        fingerprint = Fingerprint(
            reader.cuts, last_lines=lines, ignored={*reader.scratch, *shared}, hashing=False
        )
        return fingerprint.add_source(source).watched()


class KeepsRecordings(MayBeFixed, ABC):
    """A dataset for which the fixes keep what its items are cut from, and not the items."""

    @property
    @abstractmethod
    def _stored_bytes(self) -> int: ...

    @abstractmethod
    def _preload_plan(self, probe: Probe, device: torch.device, rows: Any) -> Plan | None:
        """For these rows, or all of them. None if its items have to be kept after all."""

    @abstractmethod
    def _cached(self, options: Options) -> "KeepsRecordings":
        """The same dataset, with a cache."""


def ensure_all_fit(plans: list[Plan]) -> None:
    needs = [plan.needs for plan in plans]
    for device in {device for device, _ in needs}:
        nbytes = sum(nbytes for place, nbytes in needs if place == device)
        count = sum(len(plan.source) for plan in plans)
        ensure_fits(nbytes, device, f"this data ({count:,} items)", plans[0].way_out)

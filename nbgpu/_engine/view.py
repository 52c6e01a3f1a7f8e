"""The protocol between the engine and a framework's loader, and the fixes that are on one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from nbgpu._engine.order import Order
from nbgpu._items.changes import Changes
from nbgpu._items.parts import Internal
from nbgpu._items.source import Collate, Item, Read, Source, unwrap
from nbgpu._items.workers import WorkerInit, WorkerSettings
from nbgpu._stores.base import Batch, BatchTransform, ItemStore, MayBeFixed
from nbgpu._stores.preload.sequences.padding import Padding, sets_anything
from nbgpu._stores.preload.sequences.storage import Sequences
from nbgpu._stores.preload.store import Preloaded
from nbgpu._stores.preload.table import Table

if TYPE_CHECKING:
    from nbgpu._engine.augment_plan import AugmentPlan
    from nbgpu._engine.echo_plan import EchoPlan


@dataclass(frozen=True)
class Feed:
    """All the fixes on one loader. They work in this order, whichever was applied first."""

    store: ItemStore | None = None  # `preload` or `cache`
    restarts_workers: bool = False  # `tune` has made them persistent, so they must see changes
    passes: int | None = None  # `echo`
    buffer: torch.device | None = None  # where `echo` keeps its batches
    prefetch: bool = False
    device: torch.device | None = None  # where batches are served
    batch_transform: BatchTransform | None = None  # `prefetch`'s; `preload`'s is on its store
    batch_augment: bool | None = False  # likewise


class Loading(NamedTuple):
    """What takes the place of a loader's own ways, for one pass. None leaves that one as it is."""

    read: Read | None = None
    collate: Collate | None = None
    workers: int | None = None  # forks, whose private generators are seeded
    version: object = None  # persistent workers are replaced when this changes


@dataclass
class LoaderState(Internal):
    """What the engine remembers of one fixed loader between epochs."""

    echo: "EchoPlan | None" = None
    augment: "AugmentPlan | None" = None
    version: object = None  # that its persistent workers were started with
    settings: tuple[object, ...] = ()  # likewise
    changes: Changes | None = None  # since they were started
    has_started: bool = False
    takes_turns: bool = False  # with the training loop, and has warned of it
    original: tuple[Any, dict[str, object]] | None = field(default=None, repr=False)


class LoaderView(ABC):
    """One loader, fixed or not, as the engine and the fixes see it. Views are cheap to make."""

    loader: Any
    feed: Feed
    kind: str  # as a recording names it
    batch_size: int | None = None
    workers = 0
    worker_init: WorkerInit | None = None
    batches_items = False  # it makes each batch from a list of items
    has_own_iter = False  # the user's class does the iterating
    is_in_memory = False  # its batches are slices of a table, so a cache has nothing to add
    in_lockstep = False  # the loop relies on each batch being fetched only when it is asked for
    may_regroup = True  # no sampler has put the samples of a batch together for a reason
    stack: Collate | None = None  # its collation, if that only stacks each field
    keeps_workers = True  # whether it can have persistent workers and a prefetch depth

    @property
    def dataset(self) -> Any:
        return getattr(self.loader, "dataset", None)

    @property
    def device(self) -> torch.device | None:
        """Where its batches are served, if it moves them."""
        return self.feed.device

    @property
    def state(self) -> LoaderState:
        state: LoaderState = vars(self.loader).setdefault("_nbgpu_state", LoaderState())
        return state

    @property
    def own_fixes(self) -> set[str]:
        """The names of the fixes in its feed."""
        feed = self.feed
        names = {"echo"} if (feed.passes or 1) > 1 else set()
        names |= {"prefetch"} if feed.prefetch else set()
        return names if feed.store is None else names | {feed.store.fix}

    @property
    def fixes(self) -> list[str]:
        """Those, and the one that is on its dataset."""
        return sorted({*self.own_fixes, *fixes_on(self.dataset)})

    @property
    def gathers(self) -> bool:
        """Whether its batches are gathered from a preloaded table, with no work for each item."""
        store = self.feed.store
        is_table = isinstance(store, Preloaded) and isinstance(store.data.storage, Table)
        return (is_table and self.stack is not None) or self.padding is not None

    @cached_property
    def padding(self) -> Padding | None:
        """What its `collate_fn` does to preloaded sequences, if that is only to pad them."""
        store = self.feed.store
        if not (isinstance(store, Preloaded) and self.kind == "torch" and self.batches_items):
            return None
        if not isinstance(storage := store.data.storage, Sequences):
            return None
        if self.workers and self.worker_init and sets_anything(self.worker_init):
            return None
        return Padding.of(storage, self.own_collate, self.batch_size, store.data.device)

    @property
    def is_finished(self) -> bool:
        """Whether its batches need neither moving nor transforming."""
        return False

    @abstractmethod
    def length(self) -> int:
        """Its own batches in an epoch, before any echoing."""

    @abstractmethod
    def source(self) -> Source:
        """Its numbered items. Raises `NbgpuError` if it has none, or would not serve kept ones."""

    @abstractmethod
    def rebuild(
        self, feed: Feed, *, dataset: object = None, workers: WorkerSettings | None = None
    ) -> Any:
        """A new loader of the same kind with this feed, and this dataset or workers if given."""

    @abstractmethod
    def open(self, loading: Loading) -> Iterator[Batch]:
        """Starts a pass, with the draws that the loader makes. Batches come as from a worker."""

    @abstractmethod
    def parts_run_here(self, workers: int) -> Iterable[object]:
        """The objects and code that a pass with so many workers runs in this process."""

    @abstractmethod
    def to_device(self, batch: Batch) -> Batch: ...

    @abstractmethod
    def transform(self, batch: Batch) -> Batch:
        """The last step, which runs on the training thread, on the device, and for each repeat."""

    def copy(self) -> Any:
        """The loader, for a new group: a copy, if adding steps to that would reach the old one."""
        return self.loader

    # Only a loader that has a `source` is asked for the rest.

    def recipe(self) -> list[object]:
        """The objects that decide what its batches hold."""
        return []

    @property
    def own_collate(self) -> Collate:
        raise NotImplementedError

    def collate(self, items: list[Item]) -> Batch:
        """A batch, from items that have not come through the loader's own pass."""
        return self.own_collate(items)

    def order(self) -> Order:
        """Like `open`, but gives only the indices."""
        raise NotImplementedError

    @property
    def joins_items(self) -> bool:
        """Whether a batch stands for several of the dataset's indices."""
        return self.batches_items

    def on_sample(self, rows: list[int], order: list[int], batch_size: int) -> Any:
        """A plain loader like it, over these rows. A pass serves their places in `order`."""
        raise NotImplementedError

    def why_not_tunable(self) -> str | None:
        return None

    def as_torch(self, loading: Loading) -> DataLoader[Any]:
        """A plain `DataLoader` that does the same work, for trials."""
        raise NotImplementedError

    def serve_table(self) -> Iterator[Batch] | None:
        """A whole epoch of gathered and transformed batches, if it has a quicker way."""
        return None


def is_same_setting(old: object, new: object) -> bool:
    return old is new or (isinstance(old, int | torch.device) and old == new)


def fixes_on(dataset: object) -> list[str]:
    """The fix that a dataset has, or the one that it is a `Subset` of."""
    base = unwrap(dataset)[0]
    return [base._fix] if isinstance(base, MayBeFixed) and base._fix else []

"""What the engine needs of a place that keeps a dataset's items."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from nbgpu._items.parts import Internal
from nbgpu._items.source import Collate, Item, Read, Source
from nbgpu._items.workers import WorkerInit

Batch = Any  # whatever the user's loader gives
BatchTransform = Callable[[Batch], Batch]


def is_beside_training() -> bool:
    """Whether this is a thread that fetches while the user's loop may be running."""
    return threading.current_thread() is not threading.main_thread()


class ItemStore(Internal, ABC):
    """Serves a source's items from what it has kept of them, and follows the source's changes."""

    fix: str
    batch_transform: BatchTransform | None = None

    @property
    @abstractmethod
    def source(self) -> Source | None:
        """Where its items come from. None if there is nothing to follow, as after `load`."""

    @property
    @abstractmethod
    def is_random(self) -> bool:
        """Whether random steps are left to run at each reading."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def check(self) -> None:
        """Catches up with the source, as an epoch starts."""

    @abstractmethod
    def start_batch(self, index: int | None = None) -> Read:
        """Looks for changes, and gives the way to read items as a `collate_fn` expects them.

        `index` is the item that is wanted, where nothing else says when an epoch starts.
        """

    @abstractmethod
    def end_batch(self) -> None:
        """Accepts what reading has changed in the user's objects."""

    def read(self, index: int) -> Item:
        """One item by itself, in any process."""
        read = self.start_batch(index)
        try:
            return read(index)
        finally:
            self.end_batch()

    @abstractmethod
    def rehearsal(self) -> Read:
        """A `read` for trials, which leaves the user's objects and this store as they are."""

    @abstractmethod
    def release(self) -> None: ...

    def start_epoch(self, workers: int, worker_init: WorkerInit | None) -> None:
        """`check`, for a loader whose items would be made by these workers."""
        if (source := self.source) is not None:
            source.workers, source.worker_init = workers, worker_init
        self.check()


class BatchReader(Internal):
    """A loader's way to read and collate, which looks for changes once for each batch."""

    def __init__(self, store: ItemStore, collate: Collate) -> None:
        self.store, self._collate = store, collate
        self._read: Read | None = None

    def read(self, index: int) -> Item:
        self._read = self._read or self.store.start_batch()
        return self._read(index)

    def collate(self, items: list[Item]) -> Batch:
        self._read = None
        self.store.end_batch()
        return self._collate(items)


class MayBeFixed:
    """A dataset that can have a fix on it, whichever loader it is given to."""

    @property
    def _fix(self) -> str | None:
        return None

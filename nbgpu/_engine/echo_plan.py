"""Echoing items and not batches, so that random steps and collation are done for each repeat."""

import copy
import statistics
import time
import warnings
from contextlib import suppress
from functools import partial

from nbgpu._batches import is_on_host
from nbgpu._engine.augment_plan import AugmentPlan
from nbgpu._engine.view import LoaderView, Loading, is_same_setting
from nbgpu._errors import NbgpuError, NbgpuWarning
from nbgpu._items.changes import Changes
from nbgpu._items.packing import Packer, decoded
from nbgpu._items.parts import Internal
from nbgpu._items.probe import Probe, StatefulError
from nbgpu._items.reader import ItemReader
from nbgpu._items.source import Item, Source
from nbgpu._items.split.base import Split
from nbgpu._items.workers import can_fork, why_no_workers
from nbgpu._stores.cache.store import Cached

_NOTICEABLE = 1e-3  # seconds per item
_PARTLY_FRESH = (
    "With batch_augment, some of its random steps still run while it loads, so a sample's repeats "
    "share their random numbers."
)


class EchoPlan(Internal):
    """Parts the making of a batch into `loading`, done once, and `finish`, done for each repeat.

    Without `by_item` there is nothing to gain from that, or no way to do it.
    """

    by_item = False
    workers: int | None = None  # in place of the loader's own
    _reader: ItemReader | None = None  # unless whole items are loaded
    _changes: Changes | None = None

    def __init__(self, view: LoaderView) -> None:
        store = view.feed.store
        self._cached = store if isinstance(store, Cached) else None
        self._settings = self._settings_of(view)
        augment = view.state.augment
        if cut := augment and augment.cut:  # batches are echoed unfinished
            if view.feed.passes != 1 and cut.draws_before:
                _warn(_PARTLY_FRESH)
        elif view.feed.passes != 1 and view.batches_items:
            with suppress(NbgpuError):  # a stream, say, whose batches are echoed as they are
                self._source = view.source() if self._cached is None else self._cached.source
            if hasattr(self, "_source") and len(self._source):
                self._examine(view, self._source)

    @classmethod
    def of(cls, view: LoaderView) -> "EchoPlan":
        """The loader's plan, which is made again if the loader or its items have changed."""
        plan = view.state.echo
        is_same = plan and all(map(is_same_setting, plan._settings, plan._settings_of(view)))
        if not (plan and is_same) or (plan._changes and plan._changes.quick()):
            plan = view.state.echo = cls(view)
        return plan

    @property
    def loading(self) -> Loading:
        return Loading(self._load, list, self.workers, self)

    def finish(self, packed: list[bytes]) -> list[Item]:
        """New items, from a batch of what `loading` gives."""
        pairs = map(self._packer.loads, packed)
        items = [self._reader.finish(kept, i) if self._reader else kept for i, kept in pairs]
        if self._changes:
            self._changes.accept()
        return items

    def _load(self, index: int) -> bytes:
        """An index and its loaded item, as bytes.

        Bytes need no shared memory to leave a worker, and give a new copy for each repeat.
        """
        if self._cached is not None:
            read = self._cached.start_batch()
            item = self._cached.fixed_part(index)[0] if self._reader else read(index)
            self._cached.end_batch()
        else:
            item = (self._reader.fixed if self._reader else self._source.read)(index)
        return self._packer.dumps((index, decoded(item)))

    def _settings_of(self, view: LoaderView) -> list[object]:
        cached = self._cached
        if cached is not None:
            cached.refresh()
        reader = None if cached is None else cached.reader
        settings = [reader, AugmentPlan.of(view), view.workers, view.stack is None]
        return [view.feed.store, *settings, *view.recipe()]

    def _examine(self, view: LoaderView, source: Source) -> None:
        reader, is_itemwise, probe = self._probed(source)
        is_random = reader is None or reader.is_random
        item = None
        with probe.quietly(), suppress(StatefulError):
            item = probe.read(0)
        may_start = is_random and is_on_host(item) and not why_no_workers(probe.parts)
        forks = can_fork() and bool(view.workers or (may_start and not probe.why_workers_matter))
        # A worker has generators of its own, so the loop and the loading need not take turns.
        self._reader = reader if is_random and forks and is_itemwise else None
        self._packer = Packer(probe.parts.by_id)
        is_collated = view.stack is None and is_itemwise and (forks or not view.workers)
        self.by_item = self._reader is not None or (is_collated and self._can_pack(item))
        if forks and (self.by_item or not view.workers):
            self.workers = view.workers or 1
        if self._reader:
            with probe.quietly():
                loading, finishing = _seconds(probe, self._reader.split_of(probe))
            if finishing > max(loading, _NOTICEABLE):
                _warn("Its random steps take longer than its loading, and run for every repeat.")
        elif is_random:
            _warn(
                "Its random steps cannot be separated from its loading, so within an epoch all of "
                "a sample's repeats are the same."
            )
        self._changes = probe.changes()

    def _probed(self, source: Source) -> tuple[ItemReader | None, bool, Probe]:
        """The reader if there is one, whether batches are made from items, and the probe."""
        if self._cached is not None:
            return self._cached.reader, True, Probe(source)
        examined, is_itemwise = copy.copy(source), False
        probe = Probe(source)
        try:
            examined.examine()
            is_itemwise, probe = not examined.reads_batches, Probe(examined)
            self._source = examined
            return ItemReader(probe, saves_time=partial(_saves_time, probe)), is_itemwise, probe
        except NbgpuError as error:
            if error.__cause__:  # an unreadable item
                raise
            return None, is_itemwise, probe

    def _can_pack(self, item: Item) -> bool:
        try:
            self._packer.dumps(item)
        except Exception:
            return False
        return is_on_host(item)  # packing would take it off its device


def _saves_time(probe: Probe, split: Split) -> bool:
    loading, finishing = _seconds(probe, split)
    return loading > max(finishing, _NOTICEABLE)


def _seconds(probe: Probe, split: Split) -> tuple[float, float]:
    """A typical item's time in its fixed part, and the processor's time in the rest."""
    packer, kept, loading, finishing = Packer(probe.replica.to_copies), [], [], []
    for index in probe.sample:
        started = time.perf_counter()
        kept.append(packer.dumps(decoded(split.fixed(index))))
        loading.append(time.perf_counter() - started)
    for each in kept:
        started = time.thread_time()
        split.rest(packer.loads(each))
        finishing.append(time.thread_time() - started)
    return statistics.median(loading), statistics.median(finishing)


def _warn(problem: str) -> None:
    warnings.warn(
        f"nbgpu.echo helps less than it could here. {problem} Augment whole batches "
        "instead: nbgpu.prefetch(loader, batch_transform=...), or the loader's batch transforms.",
        NbgpuWarning,
        stacklevel=2,
    )

"""Loading items only in part, so that the rest of each pipeline runs on whole batches."""

import os
import warnings

from torch.utils.data import default_collate, get_worker_info

from nbgpu._augment.declining import NotBatched, remark
from nbgpu._engine.cuts import Cut, earliest_cut, postponing
from nbgpu._engine.view import LoaderView, Loading, is_same_setting
from nbgpu._errors import NbgpuError, NbgpuWarning
from nbgpu._items.changes import Changes
from nbgpu._items.packing import decoded
from nbgpu._items.parts import Internal
from nbgpu._items.probe import Probe
from nbgpu._items.source import Item, Read, Source
from nbgpu._items.split.advancing import advanced
from nbgpu._items.split.base import Split
from nbgpu._marks import IGNORED, marked
from nbgpu._stores.base import Batch
from nbgpu._stores.batched.handover import Unfinished
from nbgpu._stores.budget import CPU
from nbgpu._stores.cache.gpu_tier import RowReader
from nbgpu._stores.cache.store import Cached


class AugmentPlan(Internal):
    """`batch_augment`, for `prefetch` and `cache`. Without a `cut`, `why` says why not.

    An item that is unlike the sample is finished by the user's own steps. So is every item once
    the dataset has changed, until the next epoch makes a new plan.
    """

    cut: Cut | None = None
    why = ""
    _changes: Changes | None = None
    _rows: RowReader | None = None
    _split: tuple[int, Split] | None = None  # and the id of the process that it is for
    _read: Read | None = None  # for the batch that is being read

    @marked(IGNORED)
    def __init__(self, view: LoaderView) -> None:
        store = view.feed.store
        self._cached = store if isinstance(store, Cached) else None
        self._settings, self._device = self._settings_of(view), view.device or CPU
        try:
            self._examine(view, view.source() if self._cached is None else self._cached.source)
        except (NotBatched, NbgpuError) as error:
            self.why = str(error).removesuffix(".")
        except Exception as error:  # such as an item that cannot be copied
            self.why = f"trying it failed with {type(error).__name__}: {error}"

    @classmethod
    def of(cls, view: LoaderView) -> "AugmentPlan | None":
        """The loader's plan, made again if anything has changed. None if it wants none."""
        plan = last = view.state.augment
        if _wish(view) is False:
            plan = None
        elif last is None or last._is_outdated(view):
            plan = cls(view)
            if last and last.cut and not plan.cut:
                message = remark(plan.why, steps="The random steps now")
                warnings.warn(message, NbgpuWarning, stacklevel=2)
        view.state.augment = plan
        return plan

    def __getstate__(self) -> dict[str, object]:
        """For spawned workers."""
        return {**vars(self), "_changes": None, "_split": None, "_settings": []}

    def loading(self, workers: int | None, rows: RowReader | None) -> Loading:
        self._read, self._rows = None, rows
        return Loading(self._entry, self._collate, workers, (self, rows))

    def finish(self, batch: Batch) -> Batch:
        assert self.cut
        return self.cut.handover.finish(batch, self._device)

    def _entry(self, index: int) -> Item:
        if self._read is None:
            whole = self._source.read if self._cached is None else self._cached.start_batch()
            has_changed = not get_worker_info() and self._changes and self._changes.quick()
            self._read = whole if has_changed else self._unfinished
        return self._read(index)

    def _collate(self, entries: list[Item]) -> Batch:
        assert self.cut
        self._read = None
        if self._cached is not None:
            (self._rows or self._cached).end_batch()
        stack = self._rows.collate if self._rows else default_collate
        return self.cut.handover.collate(entries, stack)

    def _unfinished(self, index: int) -> Item:
        assert self.cut
        entry = self._rows and self._rows.read(index)
        if entry and entry.is_held:
            return Unfinished(entry)
        if self._cached is not None:
            split = self._cached.reader.split
            fixed = entry.item if entry else self._cached.fixed_part(index)[0]
        else:
            if not self._split or self._split[0] != os.getpid():  # so after `worker_init_fn`
                self._split = os.getpid(), self._postponing.split(self._source)
            try:
                fixed = decoded((split := self._split[1]).fixed(index))
            except Exception:  # it uses its pipeline's result, or it will fail again
                return self._source.read(index)
        fixed = advanced(fixed, self.cut.step) if self.cut.step else fixed
        if (fields := self.cut.handover.fields(fixed)) is not None:
            return Unfinished(entry._replace(item=fields) if entry else fields)
        if self._rows and entry:
            self._rows.reject(entry.number)
        return split.rest(fixed)

    def _settings_of(self, view: LoaderView) -> list[object]:
        reader = None if self._cached is None else self._cached.reader
        workers = view.workers, view.worker_init
        return [view.feed.store, reader, *workers, view.device, *view.recipe()]

    def _is_outdated(self, view: LoaderView) -> bool:
        is_same = all(map(is_same_setting, self._settings, self._settings_of(view)))
        return not is_same or bool(self._changes and self._changes.quick())

    def _examine(self, view: LoaderView, source: Source) -> None:
        if self._cached is None:
            source.examine()
        if not (view.stack and view.batches_items) or source.reads_batches:
            raise NotBatched("the loader has a collate_fn of its own, or reads whole batches")
        self._source, probe = source, Probe(source)
        try:
            with probe.quietly():
                if self._cached is None:
                    self._postponing, split = postponing(probe)
                else:
                    split = self._cached.reader.split_of(probe)
                advances = view.feed.batch_augment is not False
                cut = earliest_cut(probe, split, view.stack, advances=advances)
            if _wish(view) is None:
                cut.handover.rest.ensure_quicker(self._device, view.workers)
            self.cut = cut
        finally:
            self._changes = probe.changes()


def _wish(view: LoaderView) -> bool | None:
    """The stronger of `prefetch`'s and `cache`'s `batch_augment`, if any step is left to run."""
    store, wishes = view.feed.store, {view.feed.batch_augment}
    if store is not None and not (isinstance(store, Cached) and store.is_random):
        return False
    if store is not None and store.gpu:
        wishes.add(store.gpu.batch_augment)
    return True if True in wishes else None if None in wishes else False

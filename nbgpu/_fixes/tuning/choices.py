"""The settings that leave a loader's data as it is."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nbgpu._batches import same
from nbgpu._engine.view import LoaderView
from nbgpu._errors import NbgpuError
from nbgpu._items.parts import Parts
from nbgpu._items.probe import Probe
from nbgpu._items.rng import quietly
from nbgpu._items.workers import WorkerSettings, stop, why_no_workers, with_settings
from nbgpu._machine.host import shared_memory, usable_cores

_MOST_WORKERS = 32  # or one per core, if that is more
_LADDER = (1, 2, 3, 4, 6, 8, 12, 16, 24, _MOST_WORKERS)
_DEPTHS = (2, 4)


class Choices:
    """The settings to choose from. `note` says what limits them, if anything does."""

    def __init__(
        self, view: LoaderView, loader: DataLoader[Any], probe: Probe | None, *, pins: bool
    ) -> None:
        self.own = own = WorkerSettings.of(loader)
        self.pins, self.is_empty, self.note = pins, False, ""
        self._workers = range(max(_MOST_WORKERS, usable_cores()) + 1)
        self._depths = _DEPTHS if view.keeps_workers else ()
        is_stream = isinstance(loader.dataset, IterableDataset)
        # Not the sampler, which stays in this process, and whose weights may be on the GPU.
        in_workers = Parts([loader.dataset, loader.collate_fn])
        # Only a loader whose iteration is ours can restart its workers when the dataset changes.
        may_persist = view.keeps_workers and not (is_stream or view.has_own_iter)
        self._persistence = {own.persistent_workers, may_persist} | (
            {False} if view.keeps_workers else set()
        )
        order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if is_stream:
            self._keep_workers(
                "more or fewer workers could repeat or drop an IterableDataset's items"
            )
            # With no worker to do it in, a trial could use up the stream.
            self.is_empty = not own.num_workers
        elif any(isinstance(each, Iterator) for each in (order, loader.sampler)):
            self.is_empty, self.note = True, "its sampler is an iterator, which a trial would empty"
        elif not own.num_workers and (reason := why_no_workers(in_workers)):
            self._keep_workers(reason)
        elif reason := _why_workers_matter(view, probe):
            self._keep_workers(reason)
            self._persistence, self.is_empty = {own.persistent_workers}, not own.num_workers

    def _keep_workers(self, reason: str) -> None:
        self._workers, self.note = range(self.own.num_workers, self.own.num_workers + 1), reason

    def with_workers(self, count: int) -> WorkerSettings:
        count = min(max(count, self._workers.start), self._workers.stop - 1)
        if not count:
            return WorkerSettings(0, None, False, self.own.pin_memory)
        return WorkerSettings(
            count, self.own.prefetch_factor or 2, max(self._persistence), self.own.pin_memory
        )

    def ladder(self, cores: int, batch_bytes: float) -> list[WorkerSettings]:
        """Settings with workers, from few to many."""
        counts = {*_LADDER, *(cores * factor for factor in (1, 2, 4, 8)), cores // 2, cores - 1}
        settings = {self.with_workers(count) for count in counts}
        return sorted(s for s in settings if s.num_workers and self.fits(s, batch_bytes))

    def neighbours(self, setting: WorkerSettings) -> Iterator[WorkerSettings]:
        """Settings that differ from this one in something other than the number of workers."""
        if self.pins:
            yield setting._replace(pin_memory=not setting.pin_memory)
        if setting.num_workers:
            if len(self._persistence) > 1:
                yield setting._replace(persistent_workers=not setting.persistent_workers)
            yield from (setting._replace(prefetch_factor=depth) for depth in self._depths)

    def fits(self, setting: WorkerSettings, batch_bytes: float) -> bool:
        """Whether shared memory has room for the waiting batches.

        Workers hand batches over there, and die of a bus error when it is full.
        """
        space = shared_memory()
        waiting = setting.num_workers * ((setting.prefetch_factor or 0) + 1) * batch_bytes
        return space is None or waiting <= space.free / 2


def _why_workers_matter(view: LoaderView, probe: Probe | None) -> str | None:
    try:
        return (probe or Probe(view.source())).why_workers_matter
    except NbgpuError:  # its items cannot be read apart from its batches
        return None


def duplicates_its_stream(loader: DataLoader[Any]) -> bool:
    """Whether the first two workers give the same batch, as they do if neither asks who it is."""
    if loader.num_workers < 2 or not isinstance(loader.dataset, IterableDataset):
        return False
    with quietly(loader), warnings.catch_warnings(action="ignore"):  # of more workers than cores
        batches = iter(with_settings(loader, persistent_workers=False, in_order=True))
        try:
            first = list(itertools.islice(batches, 2))
        finally:
            stop(batches)
    return len(first) == 2 and same(*first)

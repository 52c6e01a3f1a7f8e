"""Timing a loader under one setting, for a fraction of an epoch."""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nbgpu._batches import bytes_in
from nbgpu._items.workers import WorkerSettings, stop, with_settings
from nbgpu._machine.accelerator import synchronize

Step = Callable[[Any], Any]

_LONGEST_BATCH = 0.1  # seconds; slower batches are tried in part, and their time is scaled up
_STREAM_BATCHES = 1000  # the epoch that is assumed for a stream with no length
_HUNG_SECONDS = 30.0


class StepFailed(Exception):
    """The user's step raised the error in `args`, which is no setting's fault."""


class Trials:
    """Times a loader. Each trial goes on where the last stopped, so none finds its files cached."""

    def __init__(
        self,
        loader: DataLoader[Any],
        replica: Callable[[], DataLoader[Any]],
        step: Step | None,
        *,
        needs_whole: bool,
    ) -> None:
        """Trials without workers read a new `replica()` of the loader. Workers have copies."""
        self._loader, self._replica = loader, replica
        self._step, self._needs_whole, loader = step, needs_whole, replica()
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._indices = _Indices(self._order)
        self.batch_bytes = 0.0
        try:
            self.batches = len(loader.dataset if self._is_stream else self._order)  # type: ignore[arg-type]
            self.batches = len(loader)
        except (NotImplementedError, TypeError):
            self.batches = _STREAM_BATCHES

    def item_seconds(self) -> float:
        """The time that the quickest of a few items takes, or 0 if that cannot be told."""
        loader, times = self._replica(), []
        with suppress(Exception):  # it needs its `worker_init_fn`, or is read by the batch
            for index in [] if self._is_stream else next(iter(loader.batch_sampler or []))[:3]:
                started = time.perf_counter()
                loader.dataset[index]
                times.append(time.perf_counter() - started)
        return min(times, default=0.0)

    def shorten(self, item_seconds: float) -> None:
        """Tries only a part of each batch, if one could take longer than the whole search may."""
        size = self._loader.batch_size
        if size and not self._needs_whole and item_seconds * size > _LONGEST_BATCH:
            self._indices.keep = math.ceil(_LONGEST_BATCH / item_seconds)
            self._indices.scale = size / min(size, self._indices.keep)

    def epoch_seconds(self, setting: WorkerSettings, seconds: float) -> float:
        """The time that an epoch would take, from about `seconds` of it."""
        workers, indices = max(1, setting.num_workers), self._indices
        loader = self._trial_loader(setting)
        try:
            if setting.persistent_workers:  # they start once, which later epochs do not pay for
                indices.count = workers
                self._timed(loader, workers, math.inf)
            indices.count = self.batches
            marks, total = self._timed(loader, workers, seconds)
        finally:
            stop(loader._iterator, persistent=True)
        # Workers deliver in rounds, so it is whole rounds after the first that show the pace.
        if len(marks) <= workers:
            return total * indices.scale
        pace = (marks[-1] - marks[workers - 1]) / (len(marks) - workers)
        if len(marks) == self.batches:
            return total + (indices.scale - 1) * pace * self.batches
        start = max(0.0, marks[workers - 1] - workers * pace)
        return start + pace * indices.scale * math.ceil(self.batches / workers) * workers

    def _trial_loader(self, setting: WorkerSettings) -> DataLoader[Any]:
        loader = self._loader if setting.num_workers else self._replica()
        changes = setting._asdict()
        if not self._is_stream:
            changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._indices
        if setting != WorkerSettings.of(loader):  # a dataset may hang when it is first forked
            changes["timeout"] = loader.timeout or _HUNG_SECONDS
        made = with_settings(loader, **changes)
        made.__class__ = DataLoader  # a subclass may keep its own iterator
        return made

    def _timed(self, loader: Any, workers: int, seconds: float) -> tuple[list[float], float]:
        """When each batch was done with, and when the pass ended."""
        started, marks = time.perf_counter(), list[float]()
        with warnings.catch_warnings(action="ignore"):  # of more workers than cores
            batches = iter(loader)
        try:
            for batch in itertools.islice(batches, self._indices.count):  # a stream may not end
                if not self.batch_bytes:
                    self.batch_bytes = bytes_in(batch) * self._indices.scale
                self._use(batch)
                marks.append(time.perf_counter() - started)
                rounds, part = divmod(len(marks), workers)
                is_nearly_done = len(marks) >= self.batches - workers
                may_end = rounds >= 2 and not part and not is_nearly_done
                if may_end and marks[-1] - marks[workers - 1] > seconds:
                    break
            if marks:
                synchronize()
                marks[-1] = time.perf_counter() - started
        finally:
            stop(batches)
        return marks, time.perf_counter() - started

    def _use(self, batch: Any) -> None:
        try:
            if self._step:
                self._step(batch)
        except Exception as error:
            raise StepFailed(error) from error


class _Indices:
    """A sampler that gives the next `count` batches of the user's sampler, round and round."""

    def __init__(self, order: Any) -> None:
        self._endless = self._cycle(order)
        self.count, self.scale = 0, 1.0
        self.keep: int | None = None

    def __iter__(self) -> Iterator[Any]:
        for indices in itertools.islice(self._endless, self.count):
            yield indices if self.keep is None else indices[: self.keep]

    @staticmethod
    def _cycle(order: Any) -> Iterator[Any]:
        is_empty = False
        while not is_empty:
            is_empty = True
            for indices in order:
                is_empty = False
                yield indices

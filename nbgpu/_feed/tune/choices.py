"""The settings that leave a loader's data as it is."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nbgpu._batches import same
from nbgpu._feed.tune.trials import Setting
from nbgpu._feed.workers import changed, stop, why_no_workers
from nbgpu._machine.host import shared_memory, usable_cores
from nbgpu._sources.parts import Parts, package
from nbgpu._sources.streams import quietly

_MOST_WORKERS = 32  # or one per core, if that is more
_LADDER = (1, 2, 3, 4, 6, 8, 12, 16, 24, _MOST_WORKERS)
_DEPTHS = (2, 4)


class Choices:
    """`note` says what limits them, if anything does."""

    def __init__(
        self, loader: DataLoader[Any], parts: Parts, *, pins: bool, is_fastai: bool
    ) -> None:
        self.own = own = Setting.of(loader)
        self.pins, self.is_empty, self.note = pins, False, ""
        self._workers = range(max(_MOST_WORKERS, usable_cores()) + 1)
        self._depths = () if is_fastai else _DEPTHS
        is_stream = isinstance(loader.dataset, IterableDataset)
        # Workers that stay would not see what `set_epoch` does to the dataset.
        stays_same = not any(hasattr(type(part), "set_epoch") for part in parts.datasets)
        self._persists = own.persistent_workers or (stays_same and not is_stream and not is_fastai)
        order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if package(loader) == "accelerate":
            self.is_empty, self.note = True, "tune it before Accelerate prepares it"
        elif is_stream:
            self._workers = range(own.num_workers, own.num_workers + 1)
            self.note = "more or fewer workers could repeat or drop an IterableDataset's items"
            # With no worker to do it in, a trial could use up the stream.
            self.is_empty = not own.num_workers
        elif any(isinstance(each, Iterator) for each in (order, loader.sampler)):
            self.is_empty, self.note = True, "a trial would use up its sampler"
        elif not own.num_workers and (reason := why_no_workers(_in_workers(loader))):
            self._workers, self.note = range(1), reason

    def with_workers(self, count: int) -> Setting:
        count = min(max(count, self._workers.start), self._workers.stop - 1)
        if not count:
            return Setting(0, None, False, self.own.pin_memory)
        return Setting(count, self.own.prefetch_factor or 2, self._persists, self.own.pin_memory)

    def ladder(self, cores: int, batch_bytes: float) -> list[Setting]:
        """Settings with workers, from few to many."""
        counts = {*_LADDER, *(cores * factor for factor in (1, 2, 4, 8)), cores // 2, cores - 1}
        settings = {self.with_workers(count) for count in counts}
        return sorted(s for s in settings if s.num_workers and self.fits(s, batch_bytes))

    def neighbours(self, setting: Setting) -> Iterator[Setting]:
        """Settings that differ from this one in something other than the number of workers."""
        if self.pins:
            yield setting._replace(pin_memory=not setting.pin_memory)
        if setting.num_workers:
            if self._persists:
                yield setting._replace(persistent_workers=not setting.persistent_workers)
            yield from (setting._replace(prefetch_factor=depth) for depth in self._depths)

    def fits(self, setting: Setting, batch_bytes: float) -> bool:
        """Workers hand batches over in shared memory, and die of a bus error when it is full."""
        space = shared_memory()
        waiting = setting.num_workers * ((setting.prefetch_factor or 0) + 1) * batch_bytes
        return space is None or waiting <= space.free / 2


def _in_workers(loader: DataLoader[Any]) -> Parts:
    """Not the sampler, which stays in this process, and whose weights may be on the GPU."""
    return Parts([loader.dataset, loader.collate_fn])


def duplicates_its_stream(loader: DataLoader[Any]) -> bool:
    """Whether the first two workers give the same batch, as they do if neither asks who it is."""
    if loader.num_workers < 2 or not isinstance(loader.dataset, IterableDataset):
        return False
    with quietly(Parts(loader)), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of more workers than cores
        batches = iter(changed(loader, persistent_workers=False, in_order=True))
        try:
            first = list(itertools.islice(batches, 2))
        finally:
            stop(batches)
    return len(first) == 2 and same(*first)

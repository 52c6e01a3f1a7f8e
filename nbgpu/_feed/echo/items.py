"""Echoing items and not batches, so that random steps and collation are done for each repeat."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

from nbgpu._batches import is_on_host
from nbgpu._errors import NbgpuError, NbgpuWarning
from nbgpu._feed.cache.items import Items
from nbgpu._feed.storage.fields import decoded
from nbgpu._feed.storage.packed import Packer
from nbgpu._feed.workers import can_fork, why_no_workers
from nbgpu._sources import guard
from nbgpu._sources.probe import Probe
from nbgpu._sources.settings import Settings
from nbgpu._sources.source import Source
from nbgpu._sources.torch_source import restack

_NOTICEABLE = 1e-3  # seconds per item


class ItemWork:
    """Parts the making of a batch into `load`, done once, and `finish`, done for each repeat.

    Without `by_item` there is nothing to gain from that, or no way to do it.
    """

    def __init__(self, source: Source, workers: int, passes: int, cached: Items | None) -> None:
        """`cached` stands between `source` and its files, and has found the split already."""
        self._source, self._cached = source, cached
        self._probe = probe = Probe(cached.source if cached else source)
        self._packer = Packer(probe.parts.by_id)
        self._split: guard.Split | None = None
        self.workers, self.by_item = workers, False
        if cached:
            cached.refresh(closely=True)
        if passes > 1 and probe.sample:
            with probe.quietly():
                self._examine()
        self.stacks = source.stack is not None
        self._settings = Settings(probe.parts)

    def is_outdated(self) -> bool:
        if self._cached and self._split:
            self._cached.refresh(closely=True)
            return self._cached.split is not self._split
        return self._settings.change() is not None

    def load(self, index: int) -> bytes:
        """Bytes need no shared memory to leave a worker, and give a new copy for each repeat."""
        if self._cached:
            fetch = self._cached.fixed_part if self._split else self._cached.read
            item = fetch(int(index) % len(self._source))[0]
        else:
            item = (self._split.fixed if self._split else self._source.read)(index)
        return self._packer.dumps((index, decoded(item)))

    def finish(self, packed: list[bytes], collate: Callable[[list[Any]], Any]) -> Any:
        return collate([self._item(*self._packer.loads(each)) for each in packed])

    def dataset(self) -> Any:
        return _Loading(self.load, self._source.dataset)

    def _item(self, index: int, saved: Any) -> Any:
        if not self._split:
            return saved
        return guard.finished(self._split, saved, self._probe.source, index, opens_lazily=True)

    def _examine(self) -> None:
        item = self._probe.read(0)
        may_start = is_on_host(item) and not why_no_workers(self._probe.parts)
        forks = can_fork() and bool(self.workers or may_start)
        split, is_random, is_itemwise = self._find_split()
        # A worker has its own generators, and its own pipelines for `fixed` to rearrange.
        self.workers = max(self.workers, int(is_random and forks))
        self._split = split if forks and is_itemwise else None
        is_collated = self._source.stack is None and is_itemwise and (forks or not self.workers)
        self.by_item = self._split is not None or (is_collated and self._can_pack(item))
        if self._split:
            loading, finishing = self._seconds(self._split)
            if finishing > max(loading, _NOTICEABLE):
                _warn("Its random steps take longer than its loading, and run for every repeat.")
        elif is_random:
            _warn(
                "Its random steps cannot be parted from its loading, so a sample's repeats share "
                "one draw, which is new each epoch."
            )

    def _find_split(self) -> tuple[guard.Split | None, bool, bool]:
        """The split, whether the items are random, and whether batches are made from items."""
        probe, packer, is_itemwise = self._probe, self._packer, False
        if self._cached:
            return self._cached.split, self._cached.split is not None, True
        try:
            probe.source.examine(probe)
            is_itemwise = probe.source.stack is not restack
            split = guard.find_split(
                probe, lambda saved: packer.loads(packer.dumps(saved)), saves_time=self._saves_time
            )
        except NbgpuError as error:
            if error.__cause__:  # an item cannot be read
                raise
            return None, True, is_itemwise
        return split, split is not None, is_itemwise

    def _saves_time(self, split: guard.Split) -> bool:
        loading, finishing = self._seconds(split)
        return loading > max(finishing, _NOTICEABLE)

    def _can_pack(self, item: Any) -> bool:
        try:
            self._packer.dumps(item)
        except Exception:
            return False
        return is_on_host(item)  # packing would take it off its device

    def _seconds(self, split: guard.Split) -> tuple[float, float]:
        """A typical item's time in its fixed part, and the processor's time in the rest."""
        saved, loading, finishing = [], [], []
        for index in self._probe.sample:
            started = time.perf_counter()
            saved.append(self._packer.dumps(decoded(split.fixed(index))))
            loading.append(time.perf_counter() - started)
        for each in saved:
            started = time.thread_time()
            split.rest(self._packer.loads(each))
            finishing.append(time.thread_time() - started)
        return statistics.median(loading), statistics.median(finishing)


class _Loading:
    """A dataset of what `load` gives. A `worker_init_fn` still finds the user's attributes."""

    def __init__(self, load: Callable[[int], Any], dataset: Any) -> None:
        vars(self).update(_load=load, _dataset=dataset)

    def __getitem__(self, index: int) -> Any:
        return self._load(index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _warn(problem: str) -> None:
    warnings.warn(
        f"nbgpu.echo does less for this dataset than it could. {problem} Augment whole batches "
        "instead: nbgpu.prefetch(loader, batch_transform=...), or batch_tfms in fastai.",
        NbgpuWarning,
        stacklevel=2,
    )

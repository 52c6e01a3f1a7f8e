"""The loader over a preloaded dataset."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from nbgpu._batches import to_device
from nbgpu._feed.ahead import warn_if_not_shared_out
from nbgpu._feed.holding import Holding
from nbgpu._feed.loader import BatchTransform, Loader
from nbgpu._feed.order import as_indices, in_batches, whole_epoch
from nbgpu._feed.storage.table import Table
from nbgpu._feed.storage.unfinished import Unfinished
from nbgpu._feed.workers import can_fork, changed
from nbgpu._sources.streams import Streams, draw_seed
from nbgpu._sources.torch_source import TorchSource

if TYPE_CHECKING:
    from nbgpu._feed.resident import Resident


class ResidentLoader(Loader):
    """Gathers batches from a table where it can, and else runs a DataLoader over stored items.

    Attributes that it lacks, such as `drop_last`, are those of the DataLoader it stands for.
    """

    _fixes = ("preload",)

    def __init__(self, dataset: "Resident", source: TorchSource) -> None:
        assert source.loader is not None
        self.dataset, self._source = dataset, source
        self.batch_size, self.sampler = source.loader.batch_size, source.loader.sampler
        self._by_item: tuple[int, DataLoader[Any]] | None = None
        self._has_started = False

    @property
    def num_workers(self) -> int:
        """How many workers an epoch really uses."""
        store = self.dataset._holding.store
        has_work = not self._gathers(store) and store.device.type == "cpu" and can_fork()
        return int(self._plain.num_workers) if has_work else 0

    def release(self) -> None:
        """Frees the dataset's memory, and stops any workers."""
        self._by_item = None
        self.dataset.release()

    def __len__(self) -> int:
        return len(self._plain)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"A preloaded loader has no attribute {name!r}")
        return getattr(self._plain, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Items with random steps left hold code that cannot be pickled, so they are read again."""
        dataset, holding = self.dataset, self.dataset._holding
        if isinstance(holding.store, Unfinished):
            return _again, (type(dataset), self._plain, holding.device, dataset._batch_transform)
        return object.__new__, (type(self),), {**vars(self), "_by_item": None}

    def __copy__(self) -> "ResidentLoader":
        return ResidentLoader(self.dataset, self._source)

    def __repr__(self) -> str:
        return f"<loader of {len(self):,} batches from {self.dataset!r}>"

    @property
    def _plain(self) -> Any:
        return self._source.loader

    @property
    def _is_by_item(self) -> bool:
        return not self._gathers(self.dataset._holding.store)

    def _batches(self) -> Iterator[Any]:
        warn_if_not_shared_out(self)
        holding = self.dataset._holding
        holding.refresh()
        if self._gathers(holding.store):
            # A DataLoader draws a seed for its workers here, unless they are running already.
            if not (self._has_started and self._plain.persistent_workers):
                draw_seed(self._plain.generator)
            self._has_started, batches = True, self._gathered()
        else:
            batches = map(partial(to_device, device=holding.device), self._item_loader())
        transform = self.dataset._batch_transform
        yield from batches if transform is None else map(transform, batches)

    def _gathers(self, store: Any) -> bool:
        source = self._source
        return isinstance(store, Table) and bool(source.stack) and source.batch_sampler is not None

    def _gathered(self) -> Iterator[Any]:
        dataset, batches = self.dataset, self._source.batch_sampler
        holding = dataset._holding

        def placed(indices: torch.Tensor) -> Any:
            return holding.store.place(dataset._stored_rows(indices))

        if (order := whole_epoch(batches)) is not None:
            all_rows = in_batches(placed(order), batches.batch_size)
        else:
            all_rows = (placed(as_indices(indices)) for indices in batches)
        for rows in all_rows:
            yield holding.store.batch(rows)  # no variable holds the store past a release

    def _item_loader(self) -> DataLoader[Any]:
        """Kept between epochs for its persistent workers, until the store changes under them."""
        holding = self.dataset._holding
        if self._by_item is None or self._by_item[0] != holding.version:
            streams = holding.probe.streams if holding.probe else None
            loader = changed(
                self._plain,
                **self._source.serving(self.dataset._on_host()),
                num_workers=self.num_workers,
                multiprocessing_context="fork",
                worker_init_fn=partial(_start, streams, self._plain.worker_init_fn),
            )
            self._by_item = holding.version, loader
        return self._by_item[1]


def _again(
    kind: type["Resident"],
    loader: DataLoader[Any],
    device: torch.device,
    transform: BatchTransform | None,
) -> ResidentLoader:
    source = TorchSource(loader)
    return ResidentLoader(kind(Holding.of(source, device, freeze=False), transform), source)


def _start(streams: Streams | None, users: Callable[[int], None] | None, worker: int) -> None:
    if streams:
        streams.seed_worker()
    if users:
        users(worker)

"""One pass of a loader's batches, from its store if it has one."""

from collections.abc import Iterator

import torch

from nbgpu._engine.order import Order, in_batches
from nbgpu._engine.padded import padded
from nbgpu._engine.view import LoaderView, Loading
from nbgpu._items.workers import can_fork
from nbgpu._machine.uploads import to_device
from nbgpu._stores.base import Batch, BatchReader
from nbgpu._stores.cache.store import Cached
from nbgpu._stores.preload.store import Preloaded
from nbgpu._stores.preload.table import Table


def loading_for(view: LoaderView, workers: int | None = None) -> Loading:
    """How the loader reads its items one by one. `workers` replaces its own number."""
    if (store := view.feed.store) is None:
        return Loading(workers=workers)
    reader, version = BatchReader(store, view.own_collate), None
    if isinstance(store, Preloaded):
        may_fork = store.is_on_host and can_fork() and not view.gathers
        workers, version = view.workers if may_fork else 0, store.data.version
    return Loading(reader.read, reader.collate, workers, version)


def load(view: LoaderView, workers: int | None = None) -> Iterator[Batch]:
    """Starts a pass. Its batches are not yet moved or transformed."""
    store = view.feed.store
    if isinstance(store, Preloaded) and view.padding:
        return padded(store, view.padding, view.order(), follows=not view.workers)
    if isinstance(store, Preloaded) and view.gathers:
        return gather(view, store, view.order())
    tier = store.gpu if isinstance(store, Cached) else None
    if isinstance(store, Cached) and tier and (rows := tier.start_epoch(store, view.stack)):
        return map(tier.join, view.open(Loading(rows.read, rows.collate, workers, rows)))
    return view.open(loading_for(view, workers))


def gather(view: LoaderView, store: Preloaded, order: Order) -> Iterator[Batch]:
    """Batches from a table, with one gather for each field."""
    # A loader with workers would not see a change in the midst of an epoch either.
    follows, data = not (view.workers or store.data.is_shared), store.data
    for indices, size in order:
        for start, rows in enumerate(
            in_batches(table_of(store).place(store.rows_of(indices)), size)
        ):
            if follows and data.has_changed():
                yield _from_source(view, store, indices[start * size :][:size])
            else:
                yield table_of(store).batch(rows)  # no variable holds the table past a release


def table_of(store: Preloaded) -> Table:
    table = store.data.storage
    assert isinstance(table, Table)
    return table


def _from_source(view: LoaderView, store: Preloaded, indices: torch.Tensor) -> Batch:
    assert view.stack
    return to_device(view.stack([*map(store.start_batch(), indices.tolist())]), store.data.device)

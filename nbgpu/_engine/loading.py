"""One pass of a loader's batches, from its store if it has one."""

from collections.abc import Iterator

import torch

from nbgpu._engine.order import Order, in_batches
from nbgpu._engine.padded import padded
from nbgpu._engine.view import LoaderView, Loading
from nbgpu._items.workers import can_fork, draw_order
from nbgpu._machine.uploads import to_device
from nbgpu._stores.base import Batch, BatchReader
from nbgpu._stores.cache.gpu_tier import RowReader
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
    plan, rows = view.state.augment, rows_on_gpu(view)
    if plan and plan.cut:
        loading = plan.loading(workers, rows)
    elif rows:
        loading = Loading(rows.read, rows.collate, workers, rows)
    else:
        loading = loading_for(view, workers)
    batches = view.open(loading)
    if not (rows and (tier := rows.store.gpu)):
        return batches
    if plan and view.feed.prefetch:
        draw_order(batches)  # now, or `ahead` would take it for a draw that the batched steps share
    return map(tier.join, batches)


def rows_on_gpu(view: LoaderView) -> RowReader | None:
    """Readies a cache's GPU tier, if it has one that can hold the items."""
    store, plan = view.feed.store, view.state.augment
    if not (isinstance(store, Cached) and store.gpu):
        return None
    if plan and plan.cut and not plan.cut.step:
        return store.gpu.start_epoch(store, view.stack, plan.cut.handover)
    why = plan and (plan.why or "only their last steps can be batched")
    return store.gpu.start_epoch(store, view.stack, why=why or "batch_augment=False")


def gather(view: LoaderView, store: Preloaded, order: Order) -> Iterator[Batch]:
    """Batches from a table, with one gather for each field."""
    # A loader with workers would not see a change in the midst of an epoch either.
    follows, data = not (view.workers or store.data.is_shared), store.data
    for indices, size in order:
        placed = table_of(store).place(store.rows_of(indices))
        for start, rows in enumerate(in_batches(placed, size)):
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

"""One pass of padded batches, gathered from ragged storage."""

from collections.abc import Iterator

from nbgpu._engine.order import Order, in_batches
from nbgpu._machine.uploads import to_device
from nbgpu._stores.base import Batch
from nbgpu._stores.preload.sequences.padding import Padding
from nbgpu._stores.preload.sequences.storage import Sequences
from nbgpu._stores.preload.store import Preloaded


def padded(store: Preloaded, padding: Padding, order: Order, *, follows: bool) -> Iterator[Batch]:
    """A pass of padded batches.

    If it `follows`, a change in the midst of the epoch leaves the rest to the user's code.
    """
    data, is_first, is_stale = store.data, True, False
    for indices, size in order:
        rows = store.rows_of(indices)
        placed = rows.to(padding.device, non_blocking=True)
        runs = (in_batches(each, size) for each in (indices, rows, placed))
        for own, stored, there in zip(*runs, strict=True):
            is_stale = is_stale or (follows and bool(data.has_changed() or padding.changes.quick()))
            if is_stale or not isinstance(data.storage, Sequences):
                batch = padding.collate([*map(store.start_batch(), own.tolist())])
            else:  # no variable holds the storage past a release
                batch = padding.batch(data.storage, stored.numpy(), there, is_first=is_first)
            is_there = padding.is_known and padding.device == data.device and not is_stale
            is_first = False
            yield batch if is_there else to_device(batch, data.device)

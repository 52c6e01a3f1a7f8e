"""Batches of any size, made from a few of the user's own."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from nbgpu._adapters.registry import Loaders, view_of
from nbgpu._batches import arrays_in, bytes_in, copied, flatten, unflatten
from nbgpu._errors import NbgpuError
from nbgpu._items.replica import Replica
from nbgpu._items.rng import quietly
from nbgpu._items.workers import as_it_is, stop, with_settings

_BATCHES = 4  # that are read in search of a batch of long samples
_SECONDS = 2.0


def training_loader(source: object, caller: str) -> Any:
    """The loader itself, or the training loader of a group."""
    return Loaders.checked(source, caller).views[0].loader


def _stated_size(loader: object) -> int | None:
    size = view_of(loader).batch_size
    return size if isinstance(size, int) else None


def resizer(loader: Any) -> tuple[Callable[[int], Any], int]:
    """A function from a size to a batch, and the loader's own size. It repeats samples."""
    if _collates_itself(loader):  # only its collate_fn knows how samples are laid out
        uncollated = with_settings(loader, num_workers=0, pin_memory=False, collate_fn=as_it_is)
        if isinstance(items := _largest(uncollated), list):
            return partial(_collated, items, loader.collate_fn), loader.batch_size
    batch = _largest(loader)
    rows = _rows(batch, _stated_size(loader))
    return partial(_repeated, batch, rows), _stated_size(loader) or rows


def counted(loader: Any) -> Iterator[tuple[Any, int]]:
    """Each batch, with its number of samples."""
    size = _stated_size(loader)
    if size and _collates_itself(loader) and not isinstance(loader.dataset, IterableDataset):
        total = len(loader.sampler)
        return ((batch, min(size, total - i * size)) for i, batch in enumerate(loader))
    return ((batch, _rows(batch, size)) for batch in loader)


def _collates_itself(loader: Any) -> bool:
    is_batched = type(loader) is DataLoader and loader.batch_size is not None
    return is_batched and loader.collate_fn is not default_collate


def _largest(loader: Any) -> Any:
    return max(first_batches(loader, _BATCHES), key=bytes_in)


def first_batches(loader: Any, count: int) -> list[Any]:
    """Copies of so many batches, or of those that come in two seconds. The loader is untouched."""
    if isinstance(loader, Iterator):
        raise NbgpuError("Measuring would use up this iterator's batches. Pass the loader itself.")
    if isinstance(loader, DataLoader):
        loader = with_settings(loader, persistent_workers=False)
    deadline = time.perf_counter() + _SECONDS
    with quietly(loader), ExitStack() as undo:
        batches = iter(Replica(loader).root)
        undo.callback(stop, batches)
        read = []
        for batch in itertools.islice(batches, count):
            with torch.no_grad():  # each is trained on many times
                read.append(copied(batch))
            if time.perf_counter() > deadline:
                break
    if not read:
        raise NbgpuError("The loader gave no batches. Check its dataset, and drop_last.")
    return read


def _rows(batch: object, stated: int | None) -> int:
    lengths = [len(array) for array in arrays_in(batch) if array.ndim and len(array)]
    if not lengths:
        raise NbgpuError(
            f"The samples in a batch cannot be counted: this {type(batch).__name__} holds no "
            "tensors. Pass a DataLoader with a batch_size."
        )
    if stated and stated in lengths:
        return stated
    return statistics.mode([n for n in lengths if not stated or n < stated] or lengths)


def _collated(items: list[Any], collate: Callable[[Any], Any], size: int) -> Any:
    return collate([copied(items[i % len(items)]) for i in range(size)])


def _repeated(batch: object, rows: int, size: int) -> Any:
    index = np.arange(size) % rows

    def resize(part: Any, *, is_field: bool = True) -> Any:
        if isinstance(part, torch.Tensor | np.ndarray):
            return part[index] if part.ndim and len(part) == rows else part
        if is_field and isinstance(part, list | tuple) and _is_column(part, rows):
            return type(part)(part[i] for i in index)
        structure = flatten(part)[1]
        if structure is None:
            return part
        structure = structure._replace(children=(None,) * len(structure.children))
        return unflatten(structure, map(resize, flatten(part, structure)[0]))

    return resize(batch, is_field=False)


def _is_column(part: Any, rows: int) -> bool:
    """Whether a list has an entry for each sample, such as its name, and not one for each field."""
    is_fields = all(getattr(entry, "shape", ())[:1] == (rows,) for entry in part)
    return len(part) == rows and not is_fields

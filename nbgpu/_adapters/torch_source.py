"""The adapter for torch's datasets and loaders, and for bare tensors and arrays."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch
from torch.utils import data

from nbgpu._batches import as_tensor, flatten, map_leaves, same, unflatten
from nbgpu._errors import NbgpuError
from nbgpu._items.parts import package
from nbgpu._items.probe import Probe
from nbgpu._items.source import Array, Collate, Item, Source, file_in, unwrap

_ARRAYS = (torch.Tensor, np.ndarray)
_COMPARED = 8  # of the items that are read together, so many are read alone too


class TorchSource(Source):
    """A dataset, or bare arrays, as `loader` would read it."""

    _is_indexed_by_lists = False  # `loader` passes it a whole batch's indices
    _collate: Collate | None = None  # of what it gives for a whole batch
    _items_stand_alone = True  # an item does not depend on those that it is read with

    def __init__(self, dataset: object, loader: data.DataLoader[Any] | None = None) -> None:
        self.dataset = _as_dataset(dataset) if loader is None else dataset
        _check(self.dataset)
        collate = data.default_collate if loader is None else loader.collate_fn
        self.stack = collate if collate in (data.default_collate, restack) else None
        if loader is not None:
            self.workers, self.worker_init = loader.num_workers, loader.worker_init_fn
            has_batches = loader.batch_sampler is not None
            self._is_indexed_by_lists = not has_batches and isinstance(
                loader.sampler, data.BatchSampler
            )
            reads_many = has_batches and hasattr(unwrap(dataset)[0], "__getitems__")
            self._collate = collate if reads_many or self._is_indexed_by_lists else None

    def read(self, index: int) -> Item:
        if self.reads_batches:
            return map_leaves(lambda leaf: leaf[0], self._fetch([index]))
        return self.dataset[index]

    def read_together(self, indices: range) -> list[Item] | None:
        """Reads a Hugging Face dataset's items at once, which takes hardly longer than one."""
        is_hugging_face = package(unwrap(self.dataset)[0]) == "datasets" and not self.reads_batches
        if not (is_hugging_face and self._items_stand_alone and len(indices) > 4 * _COMPARED):
            return None
        self._items_stand_alone = False
        with suppress(Exception):  # reading one by one names the item at fault
            items: list[Item] = self.dataset.__getitems__(list(indices))
            places = range(0, len(indices), len(indices) // _COMPARED)
            self._items_stand_alone = all(same(items[n], self.read(indices[n])) for n in places)
        return items if self._items_stand_alone else None

    def examine(self) -> None:
        """Finds out whether a dataset that is asked for whole batches gives the same one by one."""
        if self._collate is None or not len(self):
            return
        for reads_batches, collate in ((False, self._collate), (True, restack)):
            self.reads_batches = reads_batches
            probe = Probe(self)
            replica, indices = cast(TorchSource, probe.copy), probe.sample[:3]
            with probe.quietly(), suppress(Exception):
                probe.generators.seed(0)
                expected = probe.read(indices, replica._fetch)  # type: ignore[arg-type]
                probe.generators.seed(0)
                if same(collate([*map(probe.read, indices)]), expected):
                    self.stack = restack if reads_batches else self.stack
                    return
        raise NbgpuError(
            f"This {self.name} makes whole batches at once, and they are not what its items give "
            "one by one. Move the work that depends on the batch, such as padding or a random "
            "step, into collate_fn or batch_transform=."
        )

    def arrays(self) -> Sequence[Array] | None:
        if type(self.dataset) is data.TensorDataset:
            return self.dataset.tensors
        arrays = flatten(self.dataset.arrays)[0] if isinstance(self.dataset, _Rows) else None
        return arrays if arrays and all(map(_is_numeric, arrays)) else None

    def file(self, index: int) -> str | None:
        dataset, rows = unwrap(self.dataset)
        return file_in(dataset, index if rows is None else int(rows[index]))

    def _fetch(self, indices: list[int]) -> Any:
        assert self._collate
        by_list = self._is_indexed_by_lists
        return self._collate(
            self.dataset[indices] if by_list else self.dataset.__getitems__(indices)
        )


def restack(items: list[Item]) -> Any:
    """Joins rows that were cut from a batch into a batch of the same structure and types."""
    fields = zip(*(flatten(item)[0] for item in items), strict=True)
    stacked = (torch.stack(f) if isinstance(f[0], torch.Tensor) else np.stack(f) for f in fields)
    return unflatten(flatten(items[0])[1], stacked)


class _Rows(data.Dataset[Any]):
    """An array, or a tuple or dict of arrays, as the dataset of its rows."""

    def __init__(self, arrays: Any) -> None:
        self.arrays = arrays
        lengths = [len(array) if array.ndim else 0 for array in flatten(arrays)[0]]
        if len(set(lengths)) > 1:
            raise NbgpuError(
                f"The arrays have different lengths ({', '.join(map(str, lengths))}). "
                "Each must have one row per item."
            )
        self._length = lengths[0]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return map_leaves(
            lambda array: as_tensor(array[index]) if _is_numeric(array) else array[index],
            self.arrays,
        )


def _is_numeric(array: Any) -> bool:
    return isinstance(array, torch.Tensor) or array.dtype.kind in "biufc"


def _as_dataset(source: Any) -> Any:
    if isinstance(source, _ARRAYS):
        return _Rows(source)
    if not isinstance(source, tuple | list | Mapping) or not 0 < len(source) <= 64:
        return source
    parts = list(source.values() if isinstance(source, Mapping) else source)
    if not all(isinstance(part, _ARRAYS) and part.ndim for part in parts):
        return source
    # A list is a dataset of its entries, as for DataLoader, unless it can only be [x, y].
    is_pair = len({len(part) for part in parts}) == 1 and len({part.ndim for part in parts}) > 1
    return _Rows(source) if is_pair or not isinstance(source, list) else source


def _check(dataset: Any) -> None:
    name = type(dataset).__name__
    if package(dataset) == "pandas":
        raise NbgpuError(
            f"A {name} is not a dataset. Pass its numbers: (x.to_numpy(), y.to_numpy())."
        )
    if isinstance(dataset, str | os.PathLike):
        raise NbgpuError(f"{str(dataset)!r} is a name or a path, not a dataset. Use nbgpu.load.")
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, data.IterableDataset) or (not indexed and hasattr(dataset, "__iter__")):
        raise NbgpuError(
            f"This {name} is a stream, which cannot be read by index. If one pass is all of the "
            "data and nothing in it is random, pass list(dataset) instead."
        )
    if not indexed or isinstance(dataset, type | Mapping):
        raise NbgpuError(
            f"A {name} is not a source of data. Pass a Dataset with __len__ and __getitem__, a "
            "DataLoader, tensors or arrays, or fastai DataLoaders."
        )

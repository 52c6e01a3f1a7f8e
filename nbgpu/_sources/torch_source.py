"""The adapter for torch's datasets and loaders, and for bare tensors and arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from nbgpu._batches import as_tensor, flatten, map_leaves, same, unflatten
from nbgpu._errors import NbgpuError
from nbgpu._sources.parts import package
from nbgpu._sources.probe import Probe
from nbgpu._sources.source import Array, Source, file_in

_ARRAYS = (torch.Tensor, np.ndarray)


class TorchSource(Source):
    def __init__(self, source: Any) -> None:
        self.loader = source if isinstance(source, data.DataLoader) else None
        self.dataset = _as_dataset(source) if self.loader is None else source.dataset
        _check(self.dataset, self.loader)
        self.batch_sampler: Any = self.loader.batch_sampler if self.loader is not None else None
        self._collate = data.default_collate if self.loader is None else self.loader.collate_fn
        self._reads_batches = False
        if self._collate is data.default_collate:
            self.stack = self._collate

    def read(self, index: int) -> Any:
        if self._reads_batches:
            return map_leaves(lambda leaf: leaf[0], self._fetch([index]))
        return self.dataset[index]

    def examine(self, probe: Probe) -> None:
        """Some datasets are asked for a whole batch at once. Is that the same as item by item?"""
        indices, loader = probe.sample[:3], self.loader
        if loader is None or not indices:
            return
        if self.batch_sampler is None and isinstance(loader.sampler, data.BatchSampler):
            self.batch_sampler = loader.sampler
        elif self.batch_sampler is None or not hasattr(unwrap(self.dataset)[0], "__getitems__"):
            return
        for self._reads_batches in (False, True):
            collate = restack if self._reads_batches else self._collate
            try:
                probe.streams.seed(0)
                expected = self._fetch(indices)
                probe.streams.seed(0)
                if same(collate([self.read(index) for index in indices]), expected):
                    self._collate = collate
                    self.stack = restack if self._reads_batches else self.stack
                    return
            except Exception:
                continue
        raise NbgpuError(
            f"This {type(self.dataset).__name__} makes whole batches at once, and they are not "
            "what its items give one by one. Move the work that depends on the batch, such as "
            "padding or a random step, into collate_fn or batch_transform=."
        )

    def arrays(self) -> Sequence[Array] | None:
        if type(self.dataset) is data.TensorDataset:
            return self.dataset.tensors
        arrays = flatten(self.dataset.arrays)[0] if isinstance(self.dataset, _Rows) else None
        return arrays if arrays and all(map(_is_numeric, arrays)) else None

    def own_adapter(self) -> Any:
        return adapter_offered_by(self.dataset)

    def file(self, index: int) -> str | None:
        dataset, rows = unwrap(self.dataset)
        return file_in(dataset, index if rows is None else int(rows[index]))

    def serving(self, items: Any) -> dict[str, Any]:
        """The attributes to change in a copy of the loader, so that it reads `items` one by one."""
        return {"dataset": items, "batch_sampler": self.batch_sampler, "collate_fn": self._collate}

    def _fetch(self, indices: list[int]) -> Any:
        assert self.loader is not None
        whole = self.loader.batch_sampler is None
        items = self.dataset[indices] if whole else self.dataset.__getitems__(indices)
        return self.loader.collate_fn(items)


def restack(items: list[Any]) -> Any:
    """Joins rows that were cut from a batch into a batch of the same structure and types."""
    fields = zip(*(flatten(item)[0] for item in items), strict=True)
    stacked = (torch.stack(f) if isinstance(f[0], torch.Tensor) else np.stack(f) for f in fields)
    return unflatten(flatten(items[0])[1], stacked)


def unwrap(dataset: Any) -> tuple[Any, np.ndarray[Any, Any] | None]:
    """The dataset under any `Subset`s, and the rows of it that they select."""
    rows = None
    while type(dataset) is data.Subset:
        indices: Any = dataset.indices
        own = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices, np.int64)
        dataset, rows = dataset.dataset, own if rows is None else own[rows]
    return dataset, rows


def adapter_offered_by(dataset: Any) -> Any:
    """`nbgpu.audio` lies above this layer, so its dataset names its adapter in a private hook."""
    adapter = getattr(type(unwrap(dataset)[0]), "_nbgpu_adapter", None)
    return adapter and adapter(dataset)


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


def _check(dataset: Any, loader: Any) -> None:
    name = type(dataset).__name__
    if package(dataset) == "pandas":
        raise NbgpuError(
            f"A {name} is not a dataset. Pass its numbers: (x.to_numpy(), y.to_numpy())."
        )
    if isinstance(dataset, str) or hasattr(dataset, "__fspath__"):
        raise NbgpuError(f"{str(dataset)!r} is a name or a path, not a dataset. Use nbgpu.load.")
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, data.IterableDataset) or (not indexed and hasattr(dataset, "__iter__")):
        raise NbgpuError(
            f"This {name} is a stream: it may never end, or differ on each pass. If one pass is "
            "all of the data and nothing in it is random, pass list(dataset) instead."
        )
    if not indexed or isinstance(dataset, type | Mapping):
        raise NbgpuError(
            f"A {name} is not a source of data. Pass a Dataset with __len__ and __getitem__, a "
            "DataLoader, tensors or arrays, or fastai DataLoaders."
        )
    subclasses = type(loader).__mro__[: -len(data.DataLoader.__mro__)]
    if any("__iter__" in vars(kind) for kind in subclasses):
        raise NbgpuError(
            f"{type(loader).__name__} has an __iter__ of its own, which would be lost. Pass its "
            "dataset instead, and build the loader on the result."
        )

"""The datasets that `preload` and `cache` return."""

import copy
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from nbgpu._adapters.torch_source import restack
from nbgpu._batches import is_on_host
from nbgpu._compact import Scaled
from nbgpu._engine.order import as_indices
from nbgpu._engine.view import Feed
from nbgpu._errors import NbgpuError
from nbgpu._items.parts import Parts, StandIn, package, shallow_copy
from nbgpu._items.rng import Generators
from nbgpu._items.source import Collate, Item
from nbgpu._items.workers import can_fork, why_no_workers
from nbgpu._machine.host import usable_cores
from nbgpu._stores.base import ItemStore, MayBeFixed
from nbgpu._stores.cache.store import Cached
from nbgpu._stores.preload.store import Preloaded, PreloadedData
from nbgpu._stores.preload.table import Column, Layout, Table

Store = TypeVar("Store", bound=ItemStore)
_MAX_DEFAULT_WORKERS = 4


class FixedDataset(Dataset[Item], StandIn, MayBeFixed, Generic[Store]):
    """Serves a store's items. Its other attributes are the original's, to read and to set."""

    _store: Store

    def __init__(self, store: Store, original: object = None) -> None:
        vars(self)["_store"] = store
        if store.source is not None:
            vars(self)["__wrapped__"] = store.source.dataset
        if original is not None:
            vars(self)["__wrapped__"] = original

    @property
    def _is_random(self) -> bool:  # type: ignore[override]
        return self._store.is_random

    @property
    def _fix(self) -> str:
        return self._store.fix

    def __len__(self) -> int:
        if not get_worker_info():
            self._store.check()  # every sampler asks, as an epoch starts
        return len(self._store)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "__wrapped__" not in vars(self):
            raise AttributeError(f"This dataset has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        original = vars(self).get("__wrapped__")
        if hasattr(original, "__dict__"):
            setattr(original, name, value)
        else:
            vars(self)[name] = value

    def __copy__(self) -> "FixedDataset[Store]":
        """A copy over a copy of the original, since people copy one to change its transform."""
        return self._again(copy.copy)

    def __deepcopy__(self, memo: dict[int, object]) -> "FixedDataset[Store]":
        return self._again(lambda original: copy.deepcopy(original, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return dataset_over, (self._store,)

    def __repr__(self) -> str:
        return repr(self._store)

    def _again(self, duplicate: Callable[[object], object]) -> "FixedDataset[Store]":
        raise NotImplementedError


class CachedDataset(FixedDataset[Cached]):
    """A dataset whose items are kept as they are read."""

    def release(self) -> None:
        """Frees the memory now. Later readings fill it again."""
        self._store.release()

    def __getitem__(self, index: Any) -> Item:
        is_number = hasattr(index, "__index__") and not getattr(index, "ndim", 0)
        if not (is_number and -len(self._store) <= index < len(self._store)):
            return self.__wrapped__[index]
        return self._store.read(operator.index(index))

    def _again(self, duplicate: Callable[[object], object]) -> "CachedDataset":
        return CachedDataset(self._store.over(duplicate(self.__wrapped__)))


class PreloadedDataset(FixedDataset[Preloaded]):
    """A dataset in memory."""

    def __init__(self, store: Preloaded) -> None:
        super().__init__(store, store.data.original if store.subset is None else store.subset)

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """One tensor per numeric field, as stored: images as uint8, before any random step.

        Empty if items differ in shape or are finished one by one. For a subset, a copy.
        """
        tensors, rows = self._store.data.storage.tensors, self._store.rows
        return tensors if rows is None else tuple(tensor[rows] for tensor in tensors)

    def loader(self, batch_size: int | None = 1, **options: Any) -> DataLoader[Item]:
        """A loader over this dataset. It takes `DataLoader`'s keywords."""
        from nbgpu._adapters.torch_loader import TorchView  # which makes these datasets

        if "num_workers" not in options and self._suits_workers(options.get("collate_fn")):
            options["num_workers"] = min(usable_cores() - 1, _MAX_DEFAULT_WORKERS)
        try:
            plain = DataLoader(self, batch_size, **options)
        except (TypeError, ValueError) as error:
            raise NbgpuError(f"loader() takes the options of a DataLoader: {error}") from error
        feed = Feed(self._store, device=self._store.data.device)
        return TorchView(plain).rebuild(feed, dataset=self)

    def release(self) -> None:
        """Frees the memory now, even if a notebook's history still refers to this dataset."""
        self._store.release()
        vars(self).pop("__wrapped__", None)

    def __getitem__(self, index: Any) -> Item:
        store, data = self._store, self._store.data
        if get_worker_info() and not store.is_on_host:
            raise NbgpuError(
                f"This dataset lives on {data.device}, which a DataLoader's workers cannot use. "
                "Use dataset.loader(batch_size, ...) instead: it needs no workers, and is faster."
            )
        original: Any = vars(self).get("__wrapped__")
        if isinstance(index, str | slice | list | range) and _is_hugging_faces(original):
            return original[index]  # a column or a batch, which Hugging Face has its own forms for
        if not (isinstance(index, slice | list | range) or getattr(index, "ndim", 0) > 0):
            data.refresh(index := operator.index(index))
            item = store.read(index) if get_worker_info() else data.item(store.row(index))
            data.accept()
            return item
        data.refresh()
        rows = store.rows_of(
            as_indices(range(len(store))[index] if isinstance(index, slice) else index)
        )
        if isinstance(table := data.storage, Table):
            return table.rows(table.place(rows))
        return restack([*map(data.item, rows.tolist())])

    def __getattr__(self, name: str) -> Any:
        # Only where the original has it: a wrapper that passes attributes on would be bypassed.
        if name == "__getitems__" and _is_hugging_faces(vars(self).get("__wrapped__")):
            return self._items
        return super().__getattr__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the original if random steps are left: recompiled code cannot be pickled."""
        if self._store.data.is_unfinished:
            return operator.getitem, ([self.__wrapped__], 0)
        return super().__reduce__()

    def _items(self, indices: list[int]) -> list[Item]:
        """A batch's items, with one look for changes."""
        store, first = self._store, [self[index] for index in indices[:1]]
        read = store.start_batch() if get_worker_info() else lambda n: store.data.item(store.row(n))
        try:
            return [*first, *map(read, indices[1:])]
        finally:
            store.end_batch()

    def _suits_workers(self, collate: Collate | None) -> bool:
        """Whether random steps are left to run, and a fork can run them: it cannot use a GPU."""
        store = self._store
        if not (store.data.is_unfinished and can_fork()):
            return False
        with Generators().preserved():
            made = store.rehearsal()(0)
            with suppress(Exception):  # it may need a whole batch; a real error comes later
                made = collate([made]) if collate else made
        return is_on_host(made) and not why_no_workers(Parts(store.source))

    def _again(self, duplicate: Callable[[object], object]) -> "PreloadedDataset":
        store = copy.copy(self._store)
        if reader := store.data.reader:
            source = copy.copy(reader.source)
            source.dataset = duplicate(source.dataset)
            store.data = PreloadedData.of(source, store.data.device, store.data.options)
        else:
            store.data = shallow_copy(store.data)
        return PreloadedDataset(store)


def _is_hugging_faces(dataset: object) -> bool:
    return package(dataset) == "datasets" and hasattr(dataset, "__len__")


def dataset_over(store: ItemStore) -> FixedDataset[Any]:
    """The dataset that serves a store's items."""
    if isinstance(store, Preloaded):
        return PreloadedDataset(store)
    assert isinstance(store, Cached)
    return CachedDataset(store)


def from_tensors(
    x: torch.Tensor, labels: torch.Tensor | None = None, *, scaled: bool
) -> PreloadedDataset:
    """Wraps tensors where they are, without copying. `scaled` serves uint8 `x` as floats / 255."""
    columns = [Column(x, Scaled(torch.float32, 255) if scaled else None)]
    if labels is not None:
        columns.append(Column(labels))
    leaves = [torch.empty(0, device="cpu")] * len(columns)
    table = Table(columns, Layout(tuple(leaves)), Layout(leaves), x.device)
    return PreloadedDataset(Preloaded(PreloadedData(table, x.device)))

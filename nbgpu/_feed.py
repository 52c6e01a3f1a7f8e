"""Keeps importable the paths under which release 0.1.0 pickled models, datasets and loaders."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from nbgpu._adapters import datasets
from nbgpu._adapters.iterables import FixedIterable
from nbgpu._adapters.torch_loader import TorchView
from nbgpu._adapters.torch_source import TorchSource
from nbgpu._engine.view import Feed
from nbgpu._items.stored_names import FIRST_HOMES
from nbgpu._stores.batched.rest import BatchedRest
from nbgpu._stores.cache.options import Options
from nbgpu._stores.cache.store import Cached
from nbgpu._stores.cache.tiers import Tiers
from nbgpu._stores.preload.augmented import AugmentedTable
from nbgpu._stores.preload.store import Preloaded, PreloadedData
from nbgpu._stores.preload.table import Column


class Holding:
    """Stands in for a class or function of which at most the attributes are needed."""

    def __new__(cls, *_: object) -> "Holding":
        return super().__new__(cls)


class Resident(datasets.PreloadedDataset):
    """Opens a pickled preloaded dataset."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        data = PreloadedData(
            _with_batched_steps(state["_holding"]._store), state["_holding"].device
        )
        super().__init__(
            Preloaded(data, state["_batch_transform"], state["_rows"], state["_subset"])
        )


class ResidentLoader(FixedIterable):
    """Opens a pickled preloaded loader."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        store = state["dataset"]._store
        feed = Feed(store, device=store.data.device)
        super().__init__(TorchView(state["_source"].loader).rebuild(feed), Feed())


class Prefetched(FixedIterable):
    """Opens a pickled prefetching loader."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        feed = Feed(prefetch=True, device=state["_device"], batch_transform=state["_transform"])
        super().__init__(state["_loader"], feed)


def _with_batched_steps(storage: Any) -> Any:
    """An old table in today's form. Its image columns' steps are found from their examples."""
    columns = getattr(storage, "columns", [])
    examples = [each._field._example if hasattr(each, "_field") else None for each in columns]
    if not any(examples):
        return storage
    storage.columns = [Column(c.data, c.codec) if hasattr(c, "_field") else c for c in columns]
    return AugmentedTable(storage, BatchedRest([examples]))


def _restored(dataset: object, options: Options, name: str) -> datasets.CachedDataset:
    return datasets.CachedDataset(Cached(TorchSource(dataset), Tiers(name, options)))


CachedLoader = DataLoader  # its dataset has the cache
_HOMES = {first: [now] for now, first in FIRST_HOMES.items() if now.startswith("nbgpu")} | {
    f"nbgpu._feed.{first}": [f"nbgpu.{name}" for name in now.split()]
    for first, now in {
        "augment": "",
        "augment.field": "",
        "augment.ops": "",
        "augment.steps": "",
        "cache": "",
        "cache.dataset": "_feed",
        "cache.function": "_fixes.cached_function",
        "cache.options": "_stores.cache.options",
        "holding": "_feed",
        "prefetch": "_feed",
        "resident": "_feed",
        "resident_loader": "_feed",
        "storage": "",
        "storage.fields": "",
        "storage.packed": "_stores.preload.packed _items.packing",
        "storage.raw": "_compact",
        "storage.table": "_stores.preload.table",
    }.items()
}
_HOMES["nbgpu._sources.torch_source"] = ["nbgpu._adapters.torch_source"]
for _first, _homes in sorted(_HOMES.items()):
    _module = sys.modules[_first] = ModuleType(_first)
    for _home in _homes:
        vars(_module).update({k: v for k, v in vars(import_module(_home)).items() if k[:2] != "__"})
_GONE = {
    "augment.field": "AugmentedField _AugmentedColumn",
    "augment.ops": "crop erase flip normalize to_unit_range",
    "augment.steps": "Batched _unchanged",
    "storage.fields": "Field",
}
for _first, _names in _GONE.items():
    vars(sys.modules[f"nbgpu._feed.{_first}"]).update(dict.fromkeys(_names.split(), Holding))

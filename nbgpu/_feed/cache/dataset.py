"""The cached dataset, and the loader over it."""

import copy
import functools
import operator
from typing import Any

from torch.utils.data import DataLoader, Dataset, get_worker_info

from nbgpu._feed.cache.items import Items
from nbgpu._feed.cache.options import Options
from nbgpu._feed.cache.tiers import Tiers
from nbgpu._sources.torch_source import TorchSource, unwrap


class CachedDataset(Dataset[Any]):
    """Attributes that it lacks, such as `classes` or `transform`, are the original's."""

    _fixes = ("cache",)
    _items: Items
    __wrapped__: Any

    def __init__(self, items: Items) -> None:
        vars(self).update(_items=items, __wrapped__=items.source.dataset)

    def release(self) -> None:
        """Frees the RAM now. Later readings fill it again."""
        self._items.tiers.clear()

    def __len__(self) -> int:
        if not get_worker_info():
            self._items.refresh(closely=True)  # every sampler asks, as an epoch starts
        return len(self.__wrapped__)

    def __getitem__(self, index: Any) -> Any:
        length = len(self.__wrapped__)
        is_number = hasattr(index, "__index__") and not getattr(index, "ndim", 0)
        if not (is_number and -length <= index < length):
            return self.__wrapped__[index]
        return self._items.read(operator.index(index) % length)[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"A cached dataset has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __copy__(self) -> "CachedDataset":
        """People copy a dataset to give it another transform, so the original is copied too."""
        return self._again(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CachedDataset":
        return self._again(copy.deepcopy(self.__wrapped__, memo))

    def __reduce__(self) -> Any:
        """Pickled, it goes without its items. A spawned worker finds them by the name."""
        tiers = self._items.tiers
        return _restored, (self.__wrapped__, tiers.options, tiers.name)

    def __repr__(self) -> str:
        return self._items.tiers.table(self._items.title)

    def _again(self, dataset: Any) -> "CachedDataset":
        # Keys tell their items apart, where they differ.
        return CachedDataset(Items(TorchSource(dataset), self._items.tiers))


class CachedLoader(DataLoader[Any]):
    """A real DataLoader, so that trainers can put in their own samplers and `tune` can tune it."""

    _fixes = ("cache",)

    def release(self) -> None:
        """Frees the RAM now. Later epochs fill it again."""
        unwrap(self.dataset)[0].release()

    def __repr__(self) -> str:
        return repr(unwrap(self.dataset)[0])


def loader_over(dataset: Any, source: TorchSource) -> Any:
    """The user's loader with another dataset, and with their own sampler for `set_epoch`."""
    kind: Any = type(source.loader)
    made: Any = object.__new__(_cached_class(kind))
    vars(made).update(vars(source.loader), **source.serving(dataset), _iterator=None)
    return made


@functools.cache
def _cached_class(kind: type) -> type:
    if kind is DataLoader:
        return CachedLoader
    return kind if issubclass(kind, CachedLoader) else type(kind.__name__, (CachedLoader, kind), {})


def _restored(dataset: Any, options: Options, name: str) -> CachedDataset:
    return CachedDataset(Items(TorchSource(dataset), Tiers(name, options)))

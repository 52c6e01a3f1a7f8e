"""`cache` for fastai's loaders."""

import itertools
from collections.abc import Iterator
from typing import Any

from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader

from nbgpu._errors import NbgpuError
from nbgpu._fastai.gathering import is_tabular
from nbgpu._fastai.loaders import (
    Mixin,
    follows,
    loaders_of,
    mixed,
    on_its_device,
    ordinary_copy,
    recipe_of,
    with_loaders,
)
from nbgpu._fastai.resident import ResidentDL
from nbgpu._fastai.sources import ItemSource
from nbgpu._feed.cache.items import Items
from nbgpu._feed.cache.on_device import DeviceTier
from nbgpu._feed.cache.options import Options
from nbgpu._feed.cache.tiers import Tiers
from nbgpu._machine.devices import resolve_device
from nbgpu._sources.torch_source import adapter_offered_by, unwrap


class CachedDL(Mixin):
    """Mixed into the class of the user's loader. One for other items (`test_dl`) is ordinary."""

    _fixes = ("cache",)
    _items: Items
    _tier: DeviceTier | None
    _recipe: list[Any]
    _is_current: bool

    def release(self) -> None:
        """Frees the memory now. Later epochs fill it again."""
        self._tier.release() if self._tier else self._items.tiers.clear()

    def new(self, dataset: Any = None, cls: type | None = None, **kwargs: Any) -> Any:
        made = super().new(dataset, cls or self._ordinary, **kwargs)
        if cls is None and follows(made, self._recipe):
            return _serve(made, self._items, self._tier if made.bs else None)
        return made

    def __iter__(self) -> Iterator[Any]:
        if self._tier and follows(self, self._recipe) and self._tier.is_usable():
            yield from self._joined(self._tier)
        else:
            yield from super().__iter__()

    def before_iter(self) -> None:
        super().before_iter()
        self._is_current = follows(self, self._recipe) and self._items.refresh(closely=True)

    def do_item(self, s: int | None) -> Any:
        if not self._is_current:
            return super().do_item(s)
        return self._items.read(int(s or 0) % len(self._items.source))[0]

    def __repr__(self) -> str:
        return repr(self._tier) if self._tier else self._items.tiers.table(self._items.title)

    def _joined(self, tier: DeviceTier) -> Iterator[Any]:
        self.randomize()
        self.before_iter()
        order = itertools.islice(self.get_idxs(), self.n)  # show_batch's zeros are endless
        options = {"num_workers": self.fake_l.num_workers, "pin_memory": self.pin_memory}
        options |= {"worker_init_fn": lambda _: self.wif(), "generator": self.fake_l.generator}
        for batch in tier.joined(tier.loader(self.chunkify(order), **options)):
            yield self.after_batch(on_its_device(self, batch))
        self.after_iter()


class CachedDLs(DataLoaders):  # type: ignore[misc]
    """Mixed into the class of the user's DataLoaders."""

    _ordinary: type

    def release(self) -> None:
        """Frees the memory now. Later epochs fill it again."""
        for dl in self.loaders:
            if hasattr(type(dl), "release"):
                dl.release()
            elif adapter_offered_by(dl.dataset):
                unwrap(dl.dataset)[0].release()

    def __copy__(self) -> Any:
        made: Any = object.__new__(type(self))
        vars(made).update(vars(self))
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (self._ordinary,), vars(self)

    def __repr__(self) -> str:
        cached = (repr(dl) for dl in self.loaders if isinstance(dl, CachedDL))
        return next(cached, object.__repr__(self))


def cache(source: Any, options: Options) -> Any:
    loaders = loaders_of(source)
    if all(_needs_nothing(dl, options) for dl in loaders):
        return source
    tiers, made = Tiers(None, options), []
    gpu = options.gpu  # like the other budgets, it is for all the loaders together
    for dl in loaders:
        if not isinstance(dl, DataLoader):
            raise NbgpuError(
                f"These DataLoaders hold a {type(dl).__name__}, which is not fastai's. Cache each "
                "loader first: DataLoaders(nbgpu.cache(train_dl), nbgpu.cache(valid_dl))."
            )
        if isinstance(dl, ResidentDL) or is_tabular(dl):
            made.append(dl)
            continue
        plain = ordinary_copy(dl)
        adapter = ItemSource(plain)
        if own := adapter.own_adapter():  # clips keep their recordings
            plain.dataset = own.cached(options)
            made.append(plain)
            continue
        items = Items(adapter, tiers, adapter.after_item)
        items.refresh()
        tier = None if options.gpu == 0 else DeviceTier(items, resolve_device(dl.device), gpu)
        gpu = gpu - tier.nbytes if gpu and tier else gpu
        made.append(_serve(plain, items, tier))
    result = with_loaders(source, made)
    if isinstance(result, DataLoaders) and not isinstance(result, CachedDLs):
        result.__class__ = mixed(CachedDLs, result.__class__, "Cached")
    return result


def _needs_nothing(dl: Any, options: Options) -> bool:
    if isinstance(dl, CachedDL):
        return dl._items.tiers.options == options
    return isinstance(dl, ResidentDL) or is_tabular(dl)  # these are in memory already


def _serve(dl: Any, items: Items, tier: DeviceTier | None) -> Any:
    dl._items, dl._tier = items, tier
    dl._recipe, dl._is_current = recipe_of(dl), True
    dl.__class__ = mixed(CachedDL, dl.__class__, "Cached")
    return dl

"""The fastai loaders that the fixes return: the user's own classes, with one of these mixed in."""

import copy
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader

from nbgpu._adapters.registry import view_of
from nbgpu._engine.epoch import run_epoch
from nbgpu._engine.view import Feed
from nbgpu._fastai.copying import ordinary_class, ordinary_copy, ordinary_state
from nbgpu._items.parts import shallow_copy
from nbgpu._items.source import Item, unwrap
from nbgpu._stores.base import Batch, ItemStore
from nbgpu._stores.cache.store import Cached


class FixedDL(DataLoader):  # type: ignore[misc]
    """A mixin that gives the user's loader its fixes. Saved or copied, it is ordinary again."""

    _ordinary: type
    _nbgpu_feed: Feed
    _nbgpu_store: ItemStore | None = None
    _nbgpu_recipe: list[object]  # what the store's items were made from

    def release(self) -> None:
        """Frees the memory now. A cache fills again in later epochs."""
        store = self._nbgpu_feed.store
        (unwrap(self.dataset)[0] if store is None else store).release()

    def __iter__(self) -> Iterator[Batch]:
        view = view_of(self)
        if not view.has_own_iter:
            yield from run_epoch(view)
            self.after_iter()
            return
        if view.feed.store is not None:
            view.feed.store.start_epoch(view.workers, view.worker_init)
        self._nbgpu_store = view.feed.store
        yield from super().__iter__()

    def do_item(self, s: int | None) -> Item:
        """Reads an item from the store, for a class with an `__iter__` of its own."""
        store = self._nbgpu_store
        return super().do_item(s) if store is None else store.read(s or 0)

    def __len__(self) -> int:
        return int(super().__len__()) * (feed_of(self).passes or 1)

    def one_batch(self) -> Batch:
        feed = self._nbgpu_feed
        self._nbgpu_feed = Feed(feed.store)
        try:
            return super().one_batch()
        finally:
            self._nbgpu_feed = feed

    def new(self, dataset: object = None, cls: type | None = None, **kwargs: Any) -> Any:
        chosen = {} if cls is None else {"cls": ordinary_class(cls)}
        made, feed = ordinary_copy(self).new(dataset, **chosen, **kwargs), self._nbgpu_feed
        if dataset is not None or "get_idxs" in kwargs or kwargs.get("shuffle") is False:
            feed = replace(feed, passes=None)  # it is for predictions
        if cls is not None or made.bs is None or not _follows(made, self._nbgpu_recipe):
            feed = replace(feed, store=None)
        return with_feed(made, feed)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (self._ordinary,), ordinary_state(self)

    def __repr__(self) -> str:
        store = self._nbgpu_feed.store
        return repr(store) if isinstance(store, Cached) else object.__repr__(self)


class CachedDLs(DataLoaders):  # type: ignore[misc]
    """A mixin for the user's DataLoaders, so that printing them shows the cache."""

    _ordinary: type

    def release(self) -> None:
        """Frees the memory now. Later epochs fill it again."""
        _release(self.loaders)

    def __copy__(self) -> "CachedDLs":
        return shallow_copy(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (self._ordinary,), vars(self)

    def __repr__(self) -> str:
        return repr(self.loaders[0])


def regrouped(dls: DataLoaders, loaders: list[Any]) -> DataLoaders:
    """A copy of `dls` with these loaders."""
    made = copy.copy(dls)
    made.loaders, made._device = loaders, view_of(loaders[0]).device or made._device
    fixes = {fix for dl in loaders for fix in view_of(dl).fixes}
    made.__class__ = ordinary_class(type(dls))
    if "cache" in fixes:
        made.__class__ = _mixed(CachedDLs, made.__class__)
        vars(made).pop("release", None)
    elif "preload" in fixes:
        made.release = functools.partial(_release, loaders)
    return made


def feed_of(dl: Any) -> Feed:
    """The fixes that apply just now."""
    feed: Feed = vars(dl).get("_nbgpu_feed", Feed())
    # Under test-time augmentation or with added transforms, the items are others.
    if feed.store is not None and not _follows(dl, dl._nbgpu_recipe):
        feed = replace(feed, store=None)
    # fastai evaluates without gradients, on whichever loader, and that is never echoed.
    is_echoed = torch.is_grad_enabled() and feed.passes != 1
    return feed if is_echoed or not feed.passes else replace(feed, passes=None)


def with_feed(dl: Any, feed: Feed, *, always: bool = False) -> Any:
    """Gives a feed to `dl`, an ordinary loader that nobody else has yet."""
    if always or feed != Feed():
        vars(dl).update(_nbgpu_feed=feed, _nbgpu_recipe=recipe_of(dl))
        dl.__class__ = _mixed(FixedDL, dl.__class__)
    return dl


@functools.cache
def _mixed(ours: type, theirs: Any) -> type:
    return type(theirs.__name__, (ours, theirs), {"_ordinary": theirs})


def recipe_of(dl: Any) -> list[object]:
    """The objects that decide what a loader's items are."""
    steps = (getattr(getattr(dl, name), "fs", ()) for name in ("after_item", "before_batch"))
    return [dl.dataset, getattr(dl.dataset, "split_idx", None), *itertools.chain(*steps)]


def _follows(dl: Any, recipe: list[object]) -> bool:
    return [*map(id, recipe_of(dl))] == [*map(id, recipe)]


def _release(loaders: list[Any]) -> None:
    for dl in loaders:
        if {"cache", "preload"}.intersection(view_of(dl).fixes):
            dl.release()

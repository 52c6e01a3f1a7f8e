"""A fastai loader that serves resident data, and is an ordinary loader in every other way."""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from fastai.data.load import DataLoader
from fasttransform import Pipeline

from nbgpu._fastai.gathering import gathered_epoch
from nbgpu._feed.holding import Holding
from nbgpu._feed.storage.table import Column, Layout, Table
from nbgpu._feed.workers import can_fork

_PIPELINES = ("after_item", "before_batch", "after_batch")


class ResidentDL(DataLoader):  # type: ignore[misc]
    """Mixed into the class of the user's loader by `serve`.

    Only the making of items and batches is replaced. The order, the batch transforms, decoding and
    showing are fastai's own, and a loader for other items (`test_dl`, `export`) is an ordinary one.
    """

    _fixes = ("preload",)
    _holding: Holding
    _recipe: list[Any]
    _ordinary: type
    _ordinary_workers: int

    def release(self) -> None:
        """Frees the memory now, even if a notebook's history still refers to this loader."""
        self._holding.release()

    def new(self, dataset: Any = None, cls: type | None = None, **kwargs: Any) -> Any:
        kwargs.setdefault("num_workers", self._ordinary_workers)
        made = super().new(dataset, cls or self._ordinary, **kwargs)
        same_items = cls is None and made.bs is not None and _same(_recipe(made), self._recipe)
        return serve(made, self._holding) if same_items else made

    def __iter__(self) -> Iterator[Any]:
        self._holding.refresh()
        # Test-time augmentation and added transforms change the items: those are read afresh.
        self._is_current = _same(_recipe(self), self._recipe)
        yield from gathered_epoch(self, self._holding) if self._gathers() else super().__iter__()

    def do_item(self, s: int | None) -> Any:
        if not self._is_current or self._gathers():
            return super().do_item(s)
        return self._holding.store.item(s or 0)

    def wif(self) -> None:
        if self._holding.probe:
            self._holding.probe.streams.seed_worker()
        super().wif()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved or copied, it is the ordinary loader again, which needs no nbgpu."""
        return object.__new__, (self._ordinary,), _ordinary_state(self)

    def _gathers(self) -> bool:
        return self._is_current and isinstance(self._holding.store, Table)


def serve(dl: Any, holding: Holding) -> Any:
    """Makes `dl`, an ordinary loader that nobody else has yet, serve from `holding`."""
    dl._ordinary, dl._ordinary_workers = type(dl), dl.fake_l.num_workers
    dl._holding, dl._recipe, dl._is_current = holding, _recipe(dl), True
    dl.__class__ = _resident_class(dl._ordinary)
    if isinstance(holding.store, Table):
        dl.pin_memory = dl.fake_l.pin_memory = dl.fake_l.persistent_workers = False
    if isinstance(holding.store, Table) or not can_fork():
        dl.fake_l.num_workers = 0
    return dl


def serve_tensors(dl: Any, *tensors: torch.Tensor) -> Any:
    """A copy of the ordinary loader `dl` that gathers its batches from `tensors`, not copied.

    They stand for `dl`'s items after `after_item` (uint8 CHW images, int64 labels), row for row.
    Batches get the types that `dl` gives, and go through its `after_batch`.
    """
    item, device = dl.do_item(0), tensors[0].device
    layout = Layout(item)
    batch = Layout(dl.do_batch([item]), layout)
    table = Table([Column(tensor) for tensor in tensors], layout, batch, device)
    return serve(ordinary_copy(dl), Holding(table, device))


def ordinary_copy(dl: Any) -> Any:
    """An ordinary loader in the same state. `new` would reseed it and drop a subclass's options."""
    twin = object.__new__(getattr(dl, "_ordinary", type(dl)))
    vars(twin).update(_ordinary_state(dl), rng=copy.copy(dl.rng), fake_l=copy.copy(dl.fake_l))
    twin.fake_l.d = twin.fake_l.default = twin
    twin.fake_l.dataset = twin.fake_l
    twin.fake_l.num_workers = getattr(dl, "_ordinary_workers", dl.fake_l.num_workers)
    for name in _PIPELINES:  # a Learner adds to them, which should not reach the original
        if isinstance(pipeline := getattr(dl, name), Pipeline):
            setattr(twin, name, copy.copy(pipeline))
            getattr(twin, name).fs = copy.copy(pipeline.fs)
    return twin


@functools.cache
def _resident_class(ordinary: type) -> type:
    return type(f"Preloaded{ordinary.__name__}", (ResidentDL, ordinary), {})


def _ordinary_state(dl: Any) -> dict[str, Any]:
    ours = {*ResidentDL.__annotations__, "_is_current"}
    return {name: value for name, value in vars(dl).items() if name not in ours}


def _recipe(dl: Any) -> list[Any]:
    """Everything that decides what a loader's items are."""
    steps = (getattr(getattr(dl, name), "fs", ()) for name in ("after_item", "before_batch"))
    return [dl.dataset, getattr(dl.dataset, "split_idx", None), *itertools.chain(*steps)]


def _same(ours: list[Any], theirs: list[Any]) -> bool:
    return [*map(id, ours)] == [*map(id, theirs)]

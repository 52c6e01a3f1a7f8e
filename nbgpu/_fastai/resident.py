"""A fastai loader that serves resident data, and is an ordinary loader in every other way."""

from collections.abc import Iterator
from typing import Any

import torch

from nbgpu._fastai.gathering import gathered_epoch
from nbgpu._fastai.loaders import Mixin, follows, mixed, ordinary_copy, recipe_of
from nbgpu._feed.holding import Holding
from nbgpu._feed.storage.table import Column, Layout, Table
from nbgpu._feed.workers import can_fork


class ResidentDL(Mixin):
    """Mixed into the class of the user's loader by `serve`.

    Only the making of items and batches is replaced. The order, the batch transforms, decoding and
    showing are fastai's own, and a loader for other items (`test_dl`, `export`) is an ordinary one.
    """

    _fixes = ("preload",)
    _holding: Holding
    _recipe: list[Any]
    _is_current: bool
    _ordinary_workers: int

    def release(self) -> None:
        """Frees the memory now, even if a notebook's history still refers to this loader."""
        self._holding.release()

    def new(self, dataset: Any = None, cls: type | None = None, **kwargs: Any) -> Any:
        kwargs.setdefault("num_workers", self._ordinary_workers)
        made = super().new(dataset, cls or self._ordinary, **kwargs)
        same_items = cls is None and made.bs is not None and follows(made, self._recipe)
        return serve(made, self._holding) if same_items else made

    def __iter__(self) -> Iterator[Any]:
        self._holding.refresh()
        self._is_current = follows(self, self._recipe)
        yield from gathered_epoch(self, self._holding) if self._gathers() else super().__iter__()

    def do_item(self, s: int | None) -> Any:
        if not self._is_current or self._gathers():
            return super().do_item(s)
        return self._holding.store.item(s or 0)

    def wif(self) -> None:
        if self._holding.probe:
            self._holding.probe.streams.seed_worker()
        super().wif()

    def _gathers(self) -> bool:
        return self._is_current and isinstance(self._holding.store, Table)


def serve(dl: Any, holding: Holding) -> Any:
    """Makes `dl`, an ordinary loader that nobody else has yet, serve from `holding`."""
    dl._holding, dl._recipe, dl._is_current = holding, recipe_of(dl), True
    dl._ordinary_workers = dl.fake_l.num_workers
    dl.__class__ = mixed(ResidentDL, dl.__class__, "Preloaded")
    if not has_host_work(holding):
        dl.pin_memory = dl.fake_l.pin_memory = dl.fake_l.persistent_workers = False
    if not (has_host_work(holding) and can_fork()):
        dl.fake_l.num_workers = 0
    return dl


def has_host_work(holding: Holding) -> bool:
    """Whether items are finished one by one from RAM. Workers can neither read nor pin a GPU's."""
    return not isinstance(holding.store, Table) and holding.store.device.type == "cpu"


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

"""A fastai loader that prefetches or echoes, and is an ordinary loader in every other way."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from fastai.data.load import DataLoader
from fastcore.imports import noop

from nbgpu._errors import NbgpuError
from nbgpu._fastai.loaders import Mixin, collation, follows, mixed, recipe_of, twin
from nbgpu._fastai.resident import ResidentDL
from nbgpu._fastai.sources import ItemSource
from nbgpu._feed.ahead.upload import receive
from nbgpu._feed.echo.items import ItemWork
from nbgpu._feed.echo.repeating import Supply, repeated
from nbgpu._feed.prefetch import Prefetched
from nbgpu._sources.streams import default_generator, draw_seed


class Feed(NamedTuple):
    prefetches: bool = False
    passes: int = 1
    buffer: torch.device | None = None


class FedDL(Mixin):
    """Mixed into the class of the user's loader by `fed`.

    Batches are taken from that class before `after_batch`, which then runs on the training thread:
    so batch transforms draw in the usual order, and draw anew for each repeat.
    """

    _feed: Feed
    _unfed: Any
    _work: tuple[list[Any], ItemWork]  # and the recipe that it was probed for

    @property
    def _fixes(self) -> tuple[str, ...]:
        own = ("prefetch",) * self._feed.prefetches + ("echo",) * (self._feed.passes > 1)
        return (*own, *getattr(super(), "_fixes", ()))

    @property
    def _passes(self) -> int:
        """fastai evaluates without gradients, on whichever loader, and that is never echoed."""
        return self._feed.passes if torch.is_grad_enabled() else 1

    def __len__(self) -> int:
        return int(super().__len__()) * self._passes

    def __iter__(self) -> Iterator[Any]:
        prefetches = self._feed.prefetches and not isinstance(self, ResidentDL)
        if self._passes == 1 and not prefetches:
            yield from super().__iter__()
            return
        batches = _Untransformed(self) if self._passes == 1 else _Echoing(self)
        if prefetches:
            yield from map(self.after_batch, Prefetched(batches, self.device))
        else:
            yield from (self.after_batch(receive(batch, self.device)) for batch in batches)
        self.after_iter()

    def one_batch(self) -> Any:
        plain = fed(self, Feed())
        batch, self.rng = plain.one_batch(), plain.rng
        return batch

    def new(self, dataset: Any = None, cls: type | None = None, **kwargs: Any) -> Any:
        plain = fed(self, Feed())
        made = plain.new(dataset, getattr(cls, "_unfed", cls), **kwargs)
        predicts = dataset is not None or "get_idxs" in kwargs or kwargs.get("shuffle") is False
        return fed(made, Feed(self._feed.prefetches) if predicts else self._feed)


def fed(dl: Any, feed: Feed) -> Any:
    """A copy of `dl` with this feed, in place of any that it has."""
    kind: Any = getattr(type(dl), "_unfed", type(dl))
    if not issubclass(kind, DataLoader):
        if feed == Feed():
            return dl
        raise NbgpuError(
            f"These DataLoaders hold a {kind.__name__}, which is not fastai's. Apply the fix to "
            "each loader first, and make DataLoaders of the results."
        )
    if feed != Feed():
        _ensure_plain_iteration(kind)
        kind = mixed(FedDL, kind, _feed=feed, _unfed=kind)
    made = twin(dl, kind)
    vars(made).pop("_work", None)
    return made


def _ensure_plain_iteration(kind: type) -> None:
    for base in kind.__mro__[: kind.__mro__.index(DataLoader)]:
        if "__iter__" in vars(base) and not issubclass(base, Mixin):
            raise NbgpuError(
                f"{base.__name__} has an __iter__ of its own, which cannot be run ahead of its "
                "batch transforms. Move that work into after_batch, or use the loader as it is."
            )


class _Untransformed:
    """A loader's batches on the host, before `after_batch`. With `work`, lists of packed items."""

    def __init__(self, dl: Any, work: ItemWork | None = None) -> None:
        self._dl, self._work = dl, work
        self.num_workers = work.workers if work else dl.fake_l.num_workers

    def __len__(self) -> int:
        return int(self._dl._unfed.__len__(self._dl))

    def __iter__(self) -> Iterator[Any]:
        # An epoch's opening draws are made here, or they would be taken for the first batch's.
        dl = self._dl
        dl.randomize()
        dl.before_iter()
        order, plain = dl.get_idxs(), fed(dl, Feed())
        plain.fake_l.generator = default_generator().clone_state()
        draw_seed()
        vars(plain).update(dict.fromkeys(("randomize", "before_iter", "after_iter"), noop))
        vars(plain).update(get_idxs=lambda: order, after_batch=noop, _device=None)
        plain.fake_l.num_workers = self.num_workers
        if self._work and self._work.by_item:
            vars(plain).update(do_item=self._work.load, do_batch=list, _tier=None)
        batches: Iterator[Any] = iter(plain)
        return batches


class _Echoing:
    def __init__(self, dl: Any) -> None:
        work, self._feed = _work_for(dl), dl._feed
        # A loader that sorts by length, or runs on from batch to batch, keeps its batches.
        plain = dl._unfed
        regroups = dl.bs is not None and plain.shuffle_fn is DataLoader.shuffle_fn
        stacks = not work or work.by_item or work.stacks
        self._supply = Supply(
            _Untransformed(dl, work), regroups and stacks, is_resident=isinstance(dl, ResidentDL)
        )
        if work and work.by_item:
            self._supply.finish = functools.partial(work.finish, collate=collation(dl))
        self.num_workers = self._supply.loader.num_workers

    def __iter__(self) -> Iterator[Any]:
        return repeated(self._supply, self._feed.passes, self._feed.buffer)


def _work_for(dl: Any) -> ItemWork | None:
    """Probed once, and again only if the loader's items change."""
    cached = vars(dl).get("_items") if vars(dl).get("_is_current") else None
    has_gpu_tier = cached and dl._tier and not cached.split
    if has_gpu_tier or isinstance(dl, ResidentDL) or dl.bs is None:
        return None
    recipe, work = vars(dl).get("_work", ([], None))
    if not follows(dl, recipe) or (cached and work.is_outdated()):
        try:
            source = ItemSource(dl)
        except NbgpuError:
            return None
        work = ItemWork(source, dl.fake_l.num_workers, dl._feed.passes, cached)
        dl._work = recipe_of(dl), work
    return work  # type: ignore[no-any-return]

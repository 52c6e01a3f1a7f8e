"""A fastai loader that prefetches or echoes, and is an ordinary loader in every other way."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from fastai.data.load import DataLoader
from fastcore.imports import noop

from nbgpu._errors import NbgpuError
from nbgpu._fastai.resident import ResidentDL, _recipe, _same, ordinary_copy
from nbgpu._fastai.sources import ItemSource
from nbgpu._feed.ahead.upload import receive
from nbgpu._feed.echo.items import ItemWork
from nbgpu._feed.echo.repeating import Supply, repeated
from nbgpu._feed.prefetch import Prefetched
from nbgpu._sources.streams import draw_seed


class Feed(NamedTuple):
    prefetches: bool = False
    passes: int = 1
    buffer: torch.device | None = None


class FedDL(DataLoader):  # type: ignore[misc]
    """Mixed into the class of the user's loader by `fed`.

    Batches are taken from that class before `after_batch`, which then runs on the training thread:
    so batch transforms draw in the usual order, and draw anew for each repeat.
    """

    _feed: Feed
    _unfed: Any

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
        plain = twin(self, self._unfed)
        batch, self.rng = plain.one_batch(), plain.rng
        return batch

    def new(self, dataset: Any = None, cls: type | None = None, **kwargs: Any) -> Any:
        plain = twin(self, self._unfed)
        made = plain.new(dataset, getattr(cls, "_unfed", cls), **kwargs)
        predicts = dataset is not None or "get_idxs" in kwargs or kwargs.get("shuffle") is False
        return fed(made, Feed(self._feed.prefetches) if predicts else self._feed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved or copied, it is the ordinary loader again, which needs no nbgpu."""
        if "_ordinary" in vars(self):  # it is preloaded or cached too
            make, arguments, state = super().__reduce_ex__(protocol)
        else:
            make, arguments, state = object.__new__, (self._unfed,), vars(self)
        return make, arguments, {name: state[name] for name in state if name != "_work"}


def fed(dl: Any, feed: Feed) -> Any:
    """A copy of `dl` with this feed, in place of any that it has."""
    kind: Any = getattr(type(dl), "_unfed", type(dl))
    if feed == Feed():
        return twin(dl, kind)
    if not issubclass(kind, DataLoader):
        raise NbgpuError(
            f"These DataLoaders hold a {kind.__name__}, which is not fastai's. Apply the fix to "
            "each loader first, and make DataLoaders of the results."
        )
    for base in kind.__mro__[: kind.__mro__.index(DataLoader)]:
        if "__iter__" in vars(base) and not base.__module__.startswith("nbgpu."):
            raise NbgpuError(
                f"{base.__name__} has an __iter__ of its own, which cannot be run ahead of its "
                "batch transforms. Move that work into after_batch, or use the loader as it is."
            )
    return twin(dl, _fed_class(kind, feed))


def twin(dl: Any, kind: type) -> Any:
    """A copy that, unlike `ordinary_copy`, keeps what other fixes have added."""
    made = ordinary_copy(dl)
    made.__class__, made.fake_l.num_workers = kind, dl.fake_l.num_workers
    vars(made).update({name: value for name, value in vars(dl).items() if name not in vars(made)})
    vars(made).pop("_work", None)
    return made


@functools.cache
def _fed_class(kind: type, feed: Feed) -> type:
    return type(kind.__name__, (FedDL, kind), {"_feed": feed, "_unfed": kind})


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
        order, plain = dl.get_idxs(), twin(dl, dl._unfed)
        plain.fake_l.generator = torch.default_generator.clone_state()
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
            _Untransformed(dl, work),
            mixes=regroups and stacks,
            finish=functools.partial(work.finish, collate=_collation(dl))
            if work and work.by_item
            else None,
            is_resident=isinstance(dl, ResidentDL),
        )
        self.num_workers = self._supply.loader.num_workers

    def __iter__(self) -> Iterator[Any]:
        return repeated(self._supply, self._feed.passes, self._feed.buffer)


def _collation(dl: Any) -> Any:
    return lambda items: dl.do_batch([item for item in items if item is not None])


def _work_for(dl: Any) -> ItemWork | None:
    """Probed once, and again only if the loader's items change."""
    cached = vars(dl).get("_items") if vars(dl).get("_is_current") else None
    has_gpu_tier = cached and dl._tier and not cached.split
    if has_gpu_tier or isinstance(dl, ResidentDL) or dl.bs is None:
        return None
    recipe, work = vars(dl).get("_work", ([], None))
    if not _same(recipe, _recipe(dl)) or (cached and work.is_outdated()):
        try:
            source = ItemSource(ordinary_copy(twin(dl, dl._unfed)))
        except NbgpuError:
            return None
        work = ItemWork(source, dl.fake_l.num_workers, dl._feed.passes, cached)
        dl._work = _recipe(dl), work
    return work  # type: ignore[no-any-return]

"""The adapter for fastai's loaders.

Only the making of batches is replaced. The order, the batch transforms, decoding and showing are
fastai's own, and a loader for other items (`test_dl`, `export`) reads them as usual.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from fastai.data.load import DataLoader
from fastai.torch_core import to_device
from fastcore.imports import noop

from nbgpu._engine.order import Order
from nbgpu._engine.view import Feed, LoaderView, Loading
from nbgpu._errors import NbgpuError
from nbgpu._fastai import gathering
from nbgpu._fastai.copying import move, ordinary_class, ordinary_copy, set_batch_transform
from nbgpu._fastai.fixed import feed_of, recipe_of, with_feed
from nbgpu._fastai.sources import ItemSource, TabularSource, is_tabular, stack_of
from nbgpu._items.parts import Internal, Parts
from nbgpu._items.rng import Generators, draw_seed
from nbgpu._items.source import Collate, Item, Source
from nbgpu._items.workers import Indexed, WorkerSettings, has_own_generators, with_settings
from nbgpu._machine.accelerator import default_generator
from nbgpu._stores.base import Batch
from nbgpu._stores.preload.store import Preloaded


class FastaiView(LoaderView):
    """A fastai loader, as the fixes see it."""

    kind = "fastai"
    keeps_workers = False

    def __init__(self, dl: Any) -> None:
        self.loader, self.feed, kind = dl, feed_of(dl), ordinary_class(type(dl))
        self.batch_size, self.workers = dl.bs, dl.fake_l.num_workers
        self.batches_items, self.stack = dl.bs is not None, stack_of(dl)
        # A loader that sorts by length, or runs on from batch to batch, keeps its batches.
        self.may_regroup = self.batches_items and kind.shuffle_fn is DataLoader.shuffle_fn
        subclasses = kind.__mro__[: kind.__mro__.index(DataLoader)]
        self.has_own_iter = any("__iter__" in vars(base) for base in subclasses)
        self.is_in_memory = is_tabular(dl)
        if "wif" in vars(dl) or kind.wif is not DataLoader.wif:
            self.worker_init = _Wif(dl.wif)

    @property
    def device(self) -> torch.device | None:
        device = self.loader.device
        return None if device is None else torch.empty(0, device=device).device

    def length(self) -> int:
        return int(ordinary_class(type(self.loader)).__len__(self.loader))

    def source(self) -> Source:
        source = (TabularSource if self.is_in_memory else ItemSource)(self.loader)
        source.workers, source.worker_init = self.workers, self.worker_init
        source.stack = self.stack
        return source

    def recipe(self) -> list[object]:
        return recipe_of(self.loader)

    @property
    def own_collate(self) -> Collate:
        return cast(Collate, self.loader.do_batch)

    def collate(self, items: list[Item]) -> Batch:
        return _collated(self.loader, items)

    def rebuild(
        self, feed: Feed, *, dataset: object = None, workers: WorkerSettings | None = None
    ) -> Any:
        if self.has_own_iter and (feed.prefetch or feed.passes):
            raise NbgpuError(
                f"{ordinary_class(type(self.loader)).__name__} has an __iter__ of its own, so "
                "prefetch and echo cannot take over its loading. Move that work into after_batch, "
                "or use the loader as it is."
            )
        made, own = ordinary_copy(self.loader), vars(self.loader).get("_nbgpu_feed", Feed())
        if dataset is not None:
            made.dataset = dataset
        if workers:
            made.fake_l.num_workers = workers.num_workers
            made.pin_memory = made.fake_l.pin_memory = workers.pin_memory
        if feed.device:
            move(made, feed.device)
        for fix, owner in (("preload", feed.store), ("prefetch", feed)):
            if owner is not None and owner.batch_transform is not None:
                set_batch_transform(made, owner.batch_transform, fix)
        if feed.passes == self.feed.passes:  # the view has none while gradients are off
            feed = replace(feed, passes=own.passes)
        # From here on they are the loader's own, which `to` and `add_tfms` can change.
        feed = replace(feed, device=None, batch_transform=None)
        return with_feed(made, feed, always=dataset is not None)

    def copy(self) -> Any:
        return self.rebuild(self.feed)

    def open(self, loading: Loading) -> Iterator[Batch]:
        dl = self.loader
        dl.randomize()
        dl.before_iter()
        order, plain = dl.get_idxs(), ordinary_copy(dl)
        # The epoch's opening draws are made now, or they would be taken for the first batch's.
        plain.fake_l.generator = default_generator().clone_state()
        draw_seed()
        own = vars(plain)
        own.update(dict.fromkeys(("randomize", "before_iter", "after_iter", "after_batch"), noop))
        own.update(get_idxs=lambda: order, _device=None)
        if loading.read:
            own["do_item"] = lambda index: loading.read(index or 0)
        if loading.collate:
            own["do_batch"] = loading.collate
        if loading.workers is not None:
            plain.fake_l.num_workers = loading.workers
            own["wif"] = functools.partial(_seed_worker, [dl.dataset, dl.after_item], plain.wif)
        batches: Iterator[Batch] = iter(plain)
        return batches

    def order(self) -> Order:
        dl = self.loader
        dl.randomize()
        dl.before_iter()
        indices = gathering.order(dl)
        draw_seed()  # as torch's iterator does
        if self.feed.passes:
            draw_seed()  # once more, so that seeded runs of release 0.1.0 repeat
        return iter([(indices, dl.bs)])

    def serve_table(self) -> Iterator[Batch] | None:
        store = self.feed.store
        assert isinstance(store, Preloaded)
        return gathering.scaled_epoch(self, store) if store.data.device == self.device else None

    def on_sample(self, rows: list[int], order: list[int], batch_size: int) -> Any:
        made, dataset = ordinary_copy(self.loader), self.dataset
        if self.is_in_memory:
            made.dataset = dataset.iloc[rows]
        else:
            made.dataset = torch.utils.data.Subset(dataset, rows)
            made.dataset.split_idx = getattr(dataset, "split_idx", None)
        vars(made).update(n=len(rows), get_idxs=order.copy, drop_last=False)
        made.bs = made.bs and batch_size
        return made

    def why_not_tunable(self) -> str | None:
        dl = self.loader
        if not (dl.indexed and dl.n and dl.bs):
            return "its items have no indices for workers to share out"
        if has_own_generators([dl.dataset, dl.after_item]):
            return "workers would repeat the draws of the dataset's own random generator"
        return None

    def as_torch(self, loading: Loading) -> torch.utils.data.DataLoader[Any]:
        dl = ordinary_copy(self.loader)
        with Generators().preserved():
            dl.before_iter()
            order = list(dl.get_idxs())
        dl.after_batch = noop  # its tensors on the GPU would rule workers out
        loader = torch.utils.data.DataLoader(
            Indexed(loading.read or dl.do_item, dl.dataset),
            dl.bs,
            sampler=order,
            drop_last=dl.drop_last,
            collate_fn=functools.partial(_collated, dl),
            pin_memory=dl.pin_memory,
            worker_init_fn=_Wif(dl.wif),
        )
        return with_settings(loader, num_workers=self.workers)

    def parts_run_here(self, workers: int) -> Iterable[object]:
        dl = self.loader
        return () if workers else Parts([dl.dataset, dl.after_item, dl.before_batch, dl.do_batch])

    def to_device(self, batch: Batch) -> Batch:
        dl = self.loader
        return batch if dl.device is None else to_device(batch, dl.device)

    def transform(self, batch: Batch) -> Batch:
        dl = self.loader
        if self.is_in_memory and self.feed.store is not None:
            batch = gathering.as_frame(batch, dl.dataset)
        # Pinning makes lists of tuples.
        return dl.after_batch(tuple(batch) if dl.pin_memory and type(batch) is list else batch)


@dataclass(frozen=True)
class _Wif(Internal):
    """A loader's `wif`, as a `worker_init_fn`."""

    wif: Callable[[], object]

    def __call__(self, worker: int) -> None:
        self.wif()


def _collated(dl: Any, items: list[Item]) -> Batch:
    """A batch of what `do_item` gives, where None is a skipped item."""
    return dl.do_batch([item for item in items if item is not None])


def _seed_worker(root: object, then: Callable[[], object]) -> None:
    Generators(Parts(root)).seed_worker()
    then()

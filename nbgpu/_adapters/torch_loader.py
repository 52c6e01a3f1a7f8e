"""The adapter for torch's `DataLoader`.

A fixed loader is a real one, of a subclass of the user's class. So assignments to it take effect,
and trainers treat it as they would the original.
"""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, Subset, TensorDataset

from nbgpu._adapters.accelerate import settings_for_accelerate
from nbgpu._adapters.datasets import FixedDataset, dataset_over
from nbgpu._adapters.torch_like import ServesAsTorch, fixed_repr, own_iter_refusal, sampling_parts
from nbgpu._adapters.torch_source import TorchSource, restack
from nbgpu._engine.epoch import run_epoch, workers_of
from nbgpu._engine.order import Order, epoch_order
from nbgpu._engine.view import Feed, LoaderState, Loading, is_same_setting
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.parts import Parts
from nbgpu._items.rng import Generators, draw_seed
from nbgpu._items.source import Collate, unwrap
from nbgpu._items.workers import (
    Indexed,
    WorkerSettings,
    seed_own_generators,
    start_worker,
    stop,
    with_settings,
)
from nbgpu._stores.base import Batch


class FixedLoader(DataLoader[Any]):
    """A `DataLoader` with fixes on it.

    Each has a class of its own, with its feed: Lightning rebuilds a loader from its class.
    """

    _ordinary: ClassVar[type[DataLoader[Any]]]
    _feed: ClassVar[Feed]  # less the store, which is the dataset's, so that `del` frees it at once
    _has_store: ClassVar[bool]

    @property
    def num_workers(self) -> int:
        """How many workers an epoch really uses."""
        is_built = vars(self).get("_DataLoader__initialized")
        return workers_of(TorchView(self)) if is_built else int(vars(self)["num_workers"])

    @num_workers.setter
    def num_workers(self, count: int) -> None:
        vars(self)["num_workers"] = count

    def release(self) -> None:
        """Frees the memory now, and stops any workers. A cache fills again in later epochs."""
        self._iterator = TorchView(self).state.original = None
        unwrap(self.dataset)[0].release()

    def __iter__(self) -> Any:
        _follow_the_original(self)
        return run_epoch(TorchView(self))

    def __len__(self) -> int:
        return TorchView(self).length() * (self._feed.passes or 1)

    def __getattr__(self, name: str) -> bool:
        if name != "_is_accelerate_prepared":  # which Accelerate's `prepare` asks first
            raise AttributeError(f"This loader has no attribute {name!r}")
        if changes := settings_for_accelerate(view := TorchView(self)):
            vars(self).update(_settings(with_settings(view._plain(), **changes)))
        return changes is None

    def __copy__(self) -> "FixedLoader":
        return _fixed(self._ordinary, _settings(self), TorchView(self).feed)

    def __reduce__(self) -> tuple[Any, ...]:
        feed = TorchView(self).feed
        settings = _settings(self) | ({} if feed.store is None else {"dataset": None})
        return _fixed, (self._ordinary, settings, feed)

    def __repr__(self) -> str:
        view = TorchView(self)
        if "cache" in view.fixes:
            return fixed_repr(view.feed, repr(unwrap(self.dataset)[0]))
        return fixed_repr(view.feed, f"<loader of {view.length():,} batches from {self.dataset!r}>")


class TorchView(ServesAsTorch):
    """The view of a `DataLoader`, fixed or not."""

    kind = "torch"

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.feed, self._class = loader, Feed(), type(loader)
        if isinstance(loader, FixedLoader):
            has_store = loader._has_store and isinstance(loader.dataset, FixedDataset)
            self.feed = replace(loader._feed, store=self.dataset._store if has_store else None)
            self._class = loader._ordinary
        self.batch_size, self.worker_init = loader.batch_size, loader.worker_init_fn
        self.workers = vars(loader).get("num_workers", 0)
        self.batches_items = loader.batch_sampler is not None
        subclasses = self._class.__mro__[: -len(DataLoader.__mro__)]
        self.has_own_iter = any("__iter__" in vars(kind) for kind in subclasses)
        self._study(loader)

    @property
    def is_finished(self) -> bool:
        return self.device is None and not self.feed.passes

    def length(self) -> int:
        return len(self._plain())

    def source(self) -> TorchSource:
        if self.has_own_iter:
            raise own_iter_refusal(self._class)
        return TorchSource(self.dataset, self._plain())

    def recipe(self) -> list[object]:
        return [self.dataset, self.loader.collate_fn]

    @property
    def own_collate(self) -> Collate:
        return cast(Collate, self.loader.collate_fn)

    def rebuild(
        self, feed: Feed, *, dataset: object = None, workers: WorkerSettings | None = None
    ) -> DataLoader[Any]:
        loader, store = self._plain(), feed.store
        if workers:
            loader = with_settings(loader, **workers._asdict())
        if feed == Feed() and dataset is None and not isinstance(self.loader, FixedLoader):
            return loader
        settings = _settings(loader) | ({} if dataset is None else {"dataset": dataset})
        if store is not None and store is not self.feed.store and dataset is None:
            settings["dataset"] = None
            if store.source is not None and store.source.reads_batches:  # now it is item by item
                settings["collate_fn"] = restack
            if loader.batch_sampler is None and isinstance(loader.sampler, BatchSampler):
                settings["batch_sampler"] = loader.sampler
        made = _fixed(self._class, settings, feed)
        if isinstance(self.loader, FixedLoader):
            TorchView(made).state.original = self.state.original
        else:  # weakly, or its workers would outlive `loader = nbgpu.preload(loader)`
            TorchView(made).state.original = weakref.ref(self.loader), _settings(self.loader)
        return made

    def open(self, loading: Loading) -> Iterator[Batch]:
        loader, state = self.as_torch(loading), self.state
        if not (loader.num_workers and loader.persistent_workers):
            return iter(loader)
        running, is_ours = vars(self.loader).get("_iterator"), self.feed.restarts_workers
        if running and (state.version != loading.version or (is_ours and self._has_changed())):
            stop(running, persistent=True)
            running = None
        if running and is_ours:
            draw_seed(loader.generator)  # as it did when its workers were started every epoch
        elif state.has_started and not (running or is_ours):  # it would draw none now
            loader = with_settings(loader, generator=_spare_generator())
        if is_ours and not running:
            self._watch()
        loader._iterator, state.version, state.has_started = running, loading.version, True
        batches = iter(loader)
        vars(self.loader)["_iterator"] = loader._iterator
        return batches

    def order(self) -> Order:
        loader, state = self.loader, self.state
        batches = iter(loader.batch_sampler)
        # A DataLoader draws a seed for its workers here, unless they are running already.
        if not (state.has_started and loader.persistent_workers) or self.feed.restarts_workers:
            draw_seed(loader.generator)
        state.has_started = True
        if self.workers:  # then it starts the sampler twice
            batches = iter(loader.batch_sampler)
        ahead = self.workers * (loader.prefetch_factor or 2)
        return epoch_order(loader.batch_sampler, batches, ahead)

    def as_torch(self, loading: Loading) -> DataLoader[Any]:
        loader, changes = self._plain(), dict[str, Any]()
        init = loader.worker_init_fn
        if loading.workers is not None:
            changes |= {"num_workers": loading.workers, "multiprocessing_context": "fork"}
        if loading.read:
            init = partial(seed_own_generators, None, init) if loading.workers else init
            changes["dataset"] = Indexed(loading.read, self.dataset)
            changes["worker_init_fn"] = partial(start_worker, self.dataset, init)
        if loading.collate:
            changes["collate_fn"] = loading.collate
        return with_settings(loader, **changes) if changes else loader

    @property
    def joins_items(self) -> bool:
        return self.batches_items or isinstance(self.loader.sampler, BatchSampler)

    def on_sample(self, rows: list[int], order: list[int], batch_size: int) -> DataLoader[Any]:
        loader, dataset = self._plain(), self.dataset
        if type(dataset) is TensorDataset:  # which `preload` takes whole, and not row by row
            dataset = TensorDataset(*(tensor[: len(rows)] for tensor in dataset.tensors))
        else:
            dataset = Subset(dataset, rows)
        sampler: Any = BatchSampler(order, batch_size, False) if self.joins_items else order
        options = {name: getattr(loader, name) for name in ("collate_fn", "worker_init_fn")}
        options["batch_sampler" if self.batches_items else "sampler"] = sampler
        made = DataLoader(dataset, 1 if self.batches_items else None, **options)
        return with_settings(
            made, **WorkerSettings.of(loader)._asdict(), multiprocessing_context="fork"
        )

    def parts_run_here(self, workers: int) -> Iterable[object]:
        return sampling_parts(self.loader) if workers else Parts(self._plain())

    def _plain(self) -> DataLoader[Any]:
        """The loader without its fixes. It has the same attributes, and not copies of them."""
        if not isinstance(self.loader, FixedLoader):
            return self.loader  # type: ignore[no-any-return]
        plain: DataLoader[Any] = object.__new__(self._class)
        object.__setattr__(plain, "__dict__", vars(self.loader))
        return plain

    def _watch(self) -> None:
        """Starts to watch all that new workers take with them."""
        # Nothing here may refer to the loader. In a cycle it would keep its workers until the
        # next garbage collection, which then waits 5 s for each.
        state, fingerprint = self.state, Fingerprint(hashing=False)
        state.settings = self._worker_settings()
        fingerprint.add(state.settings)
        state.changes = fingerprint.add_source(TorchSource(self.dataset)).watched()

    def _has_changed(self) -> bool:
        state = self.state
        is_same = all(map(is_same_setting, state.settings, self._worker_settings()))
        return not is_same or bool(state.changes and state.changes.thorough())

    def _worker_settings(self) -> tuple[object, ...]:
        return self.loader.collate_fn, self.worker_init, self.workers


def _fixed(ordinary: type, settings: dict[str, Any], feed: Feed) -> FixedLoader:
    """A loader of a new class. If `settings` has no dataset, it gets one over the feed's store."""
    members = {"_ordinary": ordinary, "_feed": replace(feed, store=None)}
    members |= {"_has_store": feed.store is not None, "__module__": ordinary.__module__}
    bases = (FixedLoader,) if ordinary is DataLoader else (FixedLoader, ordinary)
    made: FixedLoader = object.__new__(type(ordinary.__name__, bases, members))
    vars(made).update(settings, _iterator=None)
    if feed.store is not None and settings["dataset"] is None:
        vars(made)["dataset"] = dataset_over(feed.store)
    return made


def _settings(loader: DataLoader[Any]) -> dict[str, Any]:
    """Its attributes, less the arguments that Lightning has noted: it would rebuild from those."""
    left_out = ("__pl_", "__dataset", "_iterator", "_nbgpu_state")
    return {name: value for name, value in vars(loader).items() if not name.startswith(left_out)}


def _follow_the_original(loader: FixedLoader) -> None:
    """Takes up what has been assigned to the user's own loader since it was fixed."""
    state: LoaderState = TorchView(loader).state
    if state.original and (original := state.original[0]()) is not None:
        before, now = state.original[1], _settings(original)
        vars(loader).update({k: v for k, v in now.items() if k not in before or v is not before[k]})
        state.original = state.original[0], now


def _spare_generator() -> torch.Generator:
    with Generators().preserved():
        return torch.Generator(torch.get_default_device()).manual_seed(draw_seed())

"""A DataLoader's workers: giving it some safely, and stopping them."""

import copy
import itertools
import multiprocessing
import signal
import sys
import types
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from nbgpu._items.parts import Parts
from nbgpu._items.rng import Generators
from nbgpu._items.source import Item, Read

WorkerInit = Callable[[int], None]
_FETCH = _MapDatasetFetcher.fetch.__code__
_METHODS = multiprocessing.get_all_start_methods()  # the default comes first


class WorkerSettings(NamedTuple):
    """What `tune` chooses."""

    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "WorkerSettings":
        return cls(*(getattr(loader, name) for name in cls._fields))


def can_fork() -> bool:
    """Whether workers can be forks, which share stored bytes and run code that has no name."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def why_no_workers(parts: Parts) -> str | None:
    """Why a dataset that is read in this process has to stay there."""
    if multiprocessing.current_process().daemon:
        return "this is a daemon process, which may not start workers"
    if parts.holds_open_files():
        return "the dataset holds an open file, whose position workers would share"
    if parts.holds_threads():
        return "the dataset uses threads or a pool of its own, which workers would lack"
    if any(isinstance(part, torch.Tensor) and not part.is_cpu for part in parts):
        return "the dataset is on the GPU, which workers cannot use"
    if torch.get_default_device().type != "cpu":
        return "torch's default device is the GPU, which workers cannot use"
    return None


def with_settings(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy of a loader with other settings. Its constructor would lose a subclass."""
    made = copy.copy(loader)
    context = changes.pop("multiprocessing_context", loader.multiprocessing_context)
    vars(made).update(changes, _iterator=None)
    if not made.num_workers:
        vars(made).update(prefetch_factor=None, persistent_workers=False, timeout=0)
        made.multiprocessing_context = None
        return made
    made.prefetch_factor = made.prefetch_factor or 2
    is_other = made.num_workers != loader.num_workers
    if is_other and has_own_generators([loader.dataset, loader.collate_fn]):
        made.worker_init_fn = partial(seed_own_generators, loader.collate_fn, loader.worker_init_fn)
    forks = (multiprocessing.get_start_method(True) or _METHODS[0]) == "fork"
    if made.persistent_workers and context is None and forks:
        context = _Uninterrupted()
    made.multiprocessing_context = context
    return made


class Indexed(Dataset[Item]):
    """The dataset whose items are what a function gives. `original` is what it stands for."""

    def __init__(self, read: Read, original: object = None) -> None:
        self.read, self.original = read, original

    def __getitem__(self, index: int) -> Item:
        return self.read(index)


class Passes:
    """Tells a dataset when a DataLoader starts a pass, for which torch makes a new fetcher."""

    def __init__(self) -> None:
        self._fetchers = weakref.WeakSet[object]()

    def has_new(self) -> bool:
        """Whether the caller is reading for a pass that has not been seen yet."""
        frame: types.FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not _FETCH:
            frame = frame.f_back
        if not frame or (fetcher := frame.f_locals["self"]) in self._fetchers:
            return False
        self._fetchers.add(fetcher)
        return True


def start_worker(dataset: object, then: WorkerInit | None, worker: int) -> None:
    """Starts a worker of an `Indexed`, so that the user's code finds its own dataset there."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if then:
        then(worker)


def has_own_generators(root: object) -> bool:
    return Generators(Parts(root)).has_private


def seed_own_generators(others: object, then: WorkerInit | None, worker: int) -> None:
    """Starts a worker by seeding the private generators of its dataset and of `others`."""
    if info := get_worker_info():
        Generators(Parts([info.dataset, others])).seed_worker()
    if then:
        then(worker)


class _Uninterrupted(multiprocessing.context.BaseContext):
    """Forks workers that ignore interrupts, which Jupyter sends to every process."""

    _name = "fork"

    class Process(multiprocessing.Process):
        def run(self) -> None:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            super().run()


def as_it_is(value: Any) -> Any:
    """A `collate_fn` for what is a batch already."""
    return value


def rank_count() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_distributed else 1


def draw_order(batches: Any) -> None:
    """Makes a sampler shuffle now, as it does with workers, and not inside the first fetch."""
    if getattr(batches, "_num_workers", None) == 0 and hasattr(batches, "_sampler_iter"):
        # Not with `iter`, which restarts a sampler that is its own iterator, as Lightning's is.
        rest = map(next, itertools.repeat(batches._sampler_iter))
        batches._sampler_iter = itertools.chain([*itertools.islice(rest, 1)], rest)


def stop(batches: Any, *, persistent: bool = False) -> None:
    """Ends a pass now: a notebook's last traceback could keep its workers alive for hours."""
    if isinstance(batches, types.GeneratorType):
        batches.close()
    elif hasattr(batches, "_shutdown_workers") and (persistent or not batches._persistent_workers):
        batches._shutdown_workers()

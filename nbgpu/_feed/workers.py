"""A DataLoader's workers: giving it some safely, and stopping them."""

import copy
import itertools
import multiprocessing
import signal
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from nbgpu._sources.parts import Parts
from nbgpu._sources.streams import Streams

_METHODS = multiprocessing.get_all_start_methods()  # the default comes first


def can_fork() -> bool:
    """Workers must be forks: they share the stored bytes, and run code that has no name."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def why_no_workers(parts: Parts) -> str | None:
    """Why a dataset that is read in this process has to stay there."""
    if multiprocessing.current_process().daemon:
        return "this process cannot have children"
    if parts.holds_open_files():
        return "the dataset holds an open file, whose position workers would share"
    if any(isinstance(part, torch.Tensor) and not part.is_cpu for part in parts):
        return "the dataset is on the GPU, which workers cannot use"
    if torch.get_default_device().type != "cpu":
        return "torch's default device is the GPU, which workers cannot use"
    return None


def changed(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy with other settings. The constructor would lose a subclass and `batch_size`."""
    made = copy.copy(loader)
    context = changes.pop("multiprocessing_context", loader.multiprocessing_context)
    vars(made).update(changes, _iterator=None)
    if not made.num_workers:
        vars(made).update(prefetch_factor=None, persistent_workers=False, timeout=0)
        made.multiprocessing_context = None
        return made
    made.prefetch_factor = made.prefetch_factor or 2
    if not loader.num_workers and has_own_generators([loader.dataset, loader.collate_fn]):
        made.worker_init_fn = partial(seed_own_generators, loader.worker_init_fn, loader.collate_fn)
    forks = (multiprocessing.get_start_method(True) or _METHODS[0]) == "fork"
    if made.persistent_workers and context is None and forks:
        context = _Uninterrupted()
    made.multiprocessing_context = context
    return made


def has_own_generators(root: Any) -> bool:
    return Streams(Parts(root)).has_private


def seed_own_generators(then: Callable[..., None] | None, others: Any, *worker: int) -> None:
    """In a new worker. They would give the same draws in every worker and in every epoch."""
    if info := get_worker_info():
        Streams(Parts([info.dataset, others])).seed_worker()
    if then:
        then(*worker)


class _Uninterrupted(multiprocessing.context.BaseContext):
    """Jupyter interrupts every process. Persistent workers would die, and fail the next epoch."""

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
        first = list(itertools.islice(batches._sampler_iter, 1))
        batches._sampler_iter = itertools.chain(first, batches._sampler_iter)


def stop(batches: Any, *, persistent: bool = False) -> None:
    """Ends a pass now: a notebook's last traceback could keep its workers alive for hours."""
    if isinstance(batches, types.GeneratorType):
        batches.close()
    elif hasattr(batches, "_shutdown_workers") and (persistent or not batches._persistent_workers):
        batches._shutdown_workers()

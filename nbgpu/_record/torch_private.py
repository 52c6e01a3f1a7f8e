"""Every private name of torch that watching uses. A missing one loses only its own feature."""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.data import dataloader

from nbgpu._record.patches import Method, Patches

Function = TypeVar("Function", bound=Callable[..., Any])


class _Missing:
    """Stands in for a class that torch no longer has: nothing is one, and it has no methods."""


LoaderIterator: Any = getattr(dataloader, "_BaseDataLoaderIter", _Missing)
WorkerIterator: Any = getattr(dataloader, "_MultiProcessingDataLoaderIter", _Missing)
_SLICE_SECONDS = 0.2


def uncompiled(function: Function) -> Function:
    """Keep `torch.compile` out of a function and all that it calls.

    `torch.compiler.disable` does that too, but it imports Dynamo, which takes seconds.
    """
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if frames is not None and hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def count_backward_calls(patches: Patches) -> Callable[[], int]:
    """A function that gives the number of backward passes so far."""
    # A Python wrapper would be a frame for Dynamo to compile. A cache of size zero stores nothing,
    # counts each call as a miss, and is written in C.
    patches.wrap(torch.autograd, "_engine_run_backward", functools.lru_cache(maxsize=0))
    counter = getattr(torch.autograd, "_engine_run_backward", None)
    return lambda: counter.cache_info().misses if counter else 0


def slice_worker_waits(patches: Patches, between: Callable[[], None]) -> None:
    """Call `between` every fifth of a second while a loader waits for its workers."""

    def sliced(original: Method) -> Method:
        @functools.wraps(original)
        def try_get_data(iterator: Any, timeout: float = 5.0) -> Any:
            deadline = time.monotonic() + timeout
            while True:
                result = original(iterator, min(timeout, _SLICE_SECONDS))
                timeout = deadline - time.monotonic()
                if result[0] or timeout <= 0:
                    return result
                between()

        return try_get_data

    patches.wrap(WorkerIterator, "_try_get_data", sliced)


def wrap_worker_tasks(patches: Patches, wrap: Callable[[Any], Any]) -> None:
    """Pass each index that is sent to a worker through `wrap`."""

    def wrapped(original: Method) -> Method:
        return functools.wraps(original)(lambda iterator: wrap(original(iterator)))

    patches.wrap(WorkerIterator, "_next_index", wrapped)


def iterator_facts(iterator: Any) -> tuple[Any, int]:
    """The dataset and worker count behind an iterator whose loader is unknown."""
    return getattr(iterator, "_dataset", None), getattr(iterator, "_num_workers", 0)

"""The private parts of torch that a watch hooks. A missing one loses only its own feature."""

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
    vars(function)["_torchdynamo_disable"] = True
    return _unseen(function, with_callees=True)


def _unseen(function: Function, with_callees: bool = False) -> Function:
    """Keep `torch.compile` from taking a call of this function for one to compile."""
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if frames is not None and hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        callees = actions.SKIP if with_callees else actions.DEFAULT
        strategy = frames._FrameExecStrategy(actions.SKIP, callees)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def hook_steps(
    patches: Patches,
    before_backward: Callable[[bool], None],
    after_optimizer: Callable[[object], None],
) -> None:
    """Call these for each backward pass, with whether it accumulates, and each optimizer step.

    Both must be `uncompiled`.
    """

    def hook_backward(original: Method) -> Method:
        @_unseen
        @functools.wraps(original)
        def run_backward(*args: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            before_backward(options.get("accumulate_grad", False))
            return original(*args, **options)

        return run_backward

    def hook_optimizer(original: Method) -> Method:
        @_unseen
        def end_step(optimizer: object) -> None:
            # Looked up each time: held in the closure, it would be guarded on and compiled again.
            if not torch.compiler.is_dynamo_compiling():
                original(optimizer)
                after_optimizer(optimizer)

        return end_step

    patches.wrap(torch.autograd, "_engine_run_backward", hook_backward)
    # torch's public step hooks would have a compiled optimizer compiled again, before the watch
    # and after it. This empty method, which is there for profilers, has no guard on it.
    patches.wrap(torch.optim.Optimizer, "_optimizer_step_code", hook_optimizer)


def hook_autocast(patches: Patches, after_entering: Callable[[], None]) -> None:
    """Call this, which must be `uncompiled`, at the start of each autocast block."""

    def hook(original: Method) -> Method:
        @_unseen
        @functools.wraps(original)
        def enter(self: object) -> Any:
            entered = original(self)
            if not torch.compiler.is_dynamo_compiling():
                after_entering()
            return entered

        return enter

    patches.wrap(torch.autocast, "__enter__", hook)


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

"""Fetching batches ahead of the training loop, for `prefetch` and `echo`."""

import itertools
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from nbgpu._errors import NbgpuWarning
from nbgpu._feed.ahead.background import Background, settle
from nbgpu._feed.ahead.draws import Draws
from nbgpu._feed.workers import draw_order, rank_count, stop

DEPTH = 2  # batches made ahead; one is ready while the next is on its way
_WATCHED_STEPS = 2  # Lightning takes the first two batches of a stream with no step in between
_END = object()


def begin(loader: Any) -> Iterator[Any]:
    """Starts a pass, on the caller's thread: workers must not be forked from another."""
    warn_if_not_shared_out(loader)
    settle(loader)
    return iter(loader)  # type: ignore[no-any-return]


def ahead(
    loader: Any, batches: Iterator[Any], prepare: Callable[[Any], Any], *, at_once: int = 1
) -> Generator[Any, None, None]:
    """`prepare(batch)` for each of a pass's `batches`, on a thread where that changes nothing.

    The caller can do nothing until it has `at_once` batches, so those are made on its own thread,
    which shows whether the loader draws random numbers. If it does, the first steps show whether
    the loop draws from the same generator, in which case the two go on taking turns.
    """
    # An iterator that the user passed in is theirs to go on with.
    background = Background(loader, partial(stop, None if batches is loader else batches))
    exactly = False
    try:
        draw_order(batches)
        draws, made = Draws(loader), list[Any]()
        for steps in itertools.count(1 - at_once):
            with draws.of(draws.loading):
                made.append(next(batches, _END))
            if made[0] is _END:
                return
            made[0] = prepare(made[0])
            if steps >= 0 and not draws.loading and draws.can_move():
                break
            with draws.of(draws.training):
                yield made.pop()
            if steps + 1 >= _WATCHED_STEPS and not draws.are_shared() and draws.can_move():
                break
            if steps + 1 == _WATCHED_STEPS and draws.are_shared():
                warnings.warn(_TAKING_TURNS, NbgpuWarning, stacklevel=1)
        exactly = bool(draws.loading)
        background.start(_as_here(lambda: prepare(next(batches))), DEPTH)
        yield from _emptied(made)
        yield from background
    finally:
        # After a `break`, the generators' state must not depend on how far the thread had got.
        background.stop(finish=exactly)


def one_ahead(values: Iterator[Any]) -> Generator[Any, None, None]:
    """For work of our own, which draws from no global generator."""
    background = Background(values, lambda: None)
    try:
        background.start(_as_here(partial(next, values)), 1)
        yield from background
    finally:
        background.stop(finish=False)


def warn_if_not_shared_out(loader: Any) -> None:
    if _is_missed_by_lightning(loader):
        warnings.warn(_NOT_SHARED_OUT, NbgpuWarning, stacklevel=1)


def _is_missed_by_lightning(loader: Any) -> bool:
    """It puts a DistributedSampler into a DataLoader, but not into a loader that wraps one."""
    if "lightning" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return False
    is_whole = type(getattr(loader, "sampler", None)) in (RandomSampler, SequentialSampler)
    is_plain = type(getattr(loader, "batch_sampler", None)) is BatchSampler
    return is_whole and is_plain and rank_count() > 1


def _emptied(batches: list[Any]) -> Iterator[Any]:
    """A variable would keep the first batch's memory for the whole pass."""
    while batches:
        yield batches.pop()


def _as_here(job: Callable[[], Any]) -> Callable[[], Any]:
    """Carries over what torch keeps per thread: the grad mode, default device, card and stream."""
    grad, default = torch.is_grad_enabled(), torch.get_default_device()
    # Asking for the stream of a card that holds nothing would make a context there.
    stream = torch.cuda.current_stream() if _is_using_current_card() else None

    def run() -> Any:
        torch.set_grad_enabled(grad)
        if stream is not None:
            torch.cuda.set_stream(stream)
        with nullcontext() if default.type == "cpu" else default:  # it slows every call
            return job()

    return run


def _is_using_current_card() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 0


_NOT_SHARED_OUT = (
    "Every rank reads this loader's whole dataset: Lightning cannot add its DistributedSampler "
    "through preload, prefetch or echo. Pass sampler=DistributedSampler(dataset) yourself."
)
_TAKING_TURNS = (
    "This loader and the training loop use the same random generator, so batches are not fetched "
    "during steps: a seeded run would not repeat. Give the loader a worker (num_workers=1, or "
    "nbgpu.tune), which has generators of its own."
)

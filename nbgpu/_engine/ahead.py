"""Fetching batches ahead of the training loop, for `prefetch` and `echo`."""

import functools
import itertools
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial

from nbgpu._engine.background import Background
from nbgpu._engine.view import LoaderView
from nbgpu._errors import NbgpuWarning
from nbgpu._items.ownership import is_users_function
from nbgpu._items.parts import package
from nbgpu._items.rng import GLOBAL, Generators
from nbgpu._items.workers import draw_order, stop
from nbgpu._machine.uploads import as_on_this_thread
from nbgpu._stores.base import Batch

DEPTH = 2  # batches made ahead; one is ready while the next is on its way
_WATCHED_STEPS = 2  # Lightning takes the first two batches of a stream with no step in between
_END = object()
_PRIVATE = {"Generator", "Random", "RandomState", "default_rng"}


def ahead(
    view: LoaderView,
    workers: int,
    batches: Iterator[Batch],
    prepare: Callable[[Batch], Batch],
    *,
    at_once: int = 1,
) -> Generator[Batch, None, None]:
    """`prepare(batch)` for each of a pass's `batches`, on a thread where that changes nothing.

    The caller can do nothing until it has `at_once` batches, so those are made on its own thread,
    which shows whether the loader draws random numbers. If it does, the first steps show whether
    the loop draws from the same generator, in which case the two go on taking turns.
    """
    background = Background(view.loader, partial(stop, batches))
    exactly = False
    try:
        draw_order(batches)
        draws, made = _Draws(view, workers), list[Batch]()
        for steps in itertools.count(1 - at_once):
            with draws.of(draws.loading):
                made.append(next(batches, _END))
            if made[0] is _END:
                return
            made[0] = prepare(made[0])
            if steps >= 0 and not draws.loading and draws.can_move:
                break
            with draws.of(draws.training):
                yield made.pop()
            if steps + 1 >= _WATCHED_STEPS and not draws.are_shared() and draws.can_move:
                break
            if steps + 1 == _WATCHED_STEPS and draws.are_shared() and not view.state.takes_turns:
                view.state.takes_turns = True
                warnings.warn(_TAKING_TURNS, NbgpuWarning, stacklevel=1)
        exactly = bool(draws.loading)
        background.start(as_on_this_thread(lambda: prepare(next(batches))), DEPTH)
        yield from _emptied(made)
        yield from background
    finally:
        # After a `break`, the generators' state must not depend on how far the thread had got.
        background.stop(finish=exactly)


def one_ahead(values: Iterator[Batch]) -> Generator[Batch, None, None]:
    """The same values, each made while the last is used. They must draw no random numbers."""
    background = Background(values, lambda: None)
    try:
        background.start(as_on_this_thread(partial(next, values)), 1)
        yield from background
    finally:
        background.stop(finish=False)


class _Draws:
    """Finds out whether the loader and the training loop share a generator.

    `loading` and `training` hold the generators that each was seen to move.
    """

    def __init__(self, view: LoaderView, workers: int) -> None:
        # Workers have generators of their own, and leave only the sampling to this process.
        self._view, self._workers, parts = view, workers, list(view.parts_run_here(workers))
        self._generators = Generators(parts)
        # A draw for only some items may not show in one batch.
        self.loading: set[object] = set(GLOBAL if any(map(_may_draw, parts)) else ())
        self.training: set[object] = set()

    @contextmanager
    def of(self, moved: set[object]) -> Iterator[None]:
        before = self._generators.mark()
        yield
        moved.update(
            each for each, now in self._generators.mark().items() if now != before.get(each)
        )

    def are_shared(self) -> bool:
        return bool(self.loading & self.training)

    @functools.cached_property
    def can_move(self) -> bool:
        """Whether another thread can use the loader. Ask once it has opened what it needs."""
        is_tied = any(package(p) == "sqlite3" for p in self._view.parts_run_here(self._workers))
        return not (self._view.in_lockstep or is_tied)


def _may_draw(part: object) -> bool:
    """Whether this is a function of the user's that names `random`, `torch.rand` or the like."""
    if not is_users_function(part) or part.__name__ == "__init__":
        return False
    names = part.__code__.co_names
    return any(name.startswith("rand") for name in names) and _PRIVATE.isdisjoint(names)


def _emptied(batches: list[Batch]) -> Iterator[Batch]:
    """Hands over a list's batches. A variable would keep the first one for the whole pass."""
    while batches:
        yield batches.pop()


_TAKING_TURNS = (
    "This loader and the training loop use the same random generator, so batches are not fetched "
    "ahead: that would make a seeded run differ each time. Give the loader a worker "
    "(num_workers=1, or nbgpu.tune), which has generators of its own."
)

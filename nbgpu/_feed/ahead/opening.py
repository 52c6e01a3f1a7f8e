"""Opening a pass so that it leaves no trace if no batch is ever asked of it."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch.utils.data import DataLoader

from nbgpu._feed.ahead.draws import sampling_parts
from nbgpu._sources.streams import Streams


def open_pass(loader: Any, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """`start()`, whose draws from `loader`'s generators are taken back if it is dropped unused.

    Lightning calls `iter` on whatever is not a DataLoader, only to see that it can, which would
    shift every later shuffle. Waiting for the first `next` is no way out: a DataLoader draws in
    `iter`, and `zip(a, b)` has to draw in the same order with a fix as without.
    """
    batches = _retractable(loader, start)
    next(batches)
    return batches


def _retractable(loader: Any, start: Callable[[], Iterator[Any]]) -> Generator[Any, None, None]:
    streams = Streams([getattr(loader, "generator", None), *sampling_parts(loader)])
    before, had_workers = streams.save(), getattr(loader, "_iterator", None) is not None
    batches = start()
    opened = streams.mark()
    try:
        yield None
    except GeneratorExit:
        del batches  # first, so that a fix beneath this one takes back its own part
        if streams.mark() == opened:
            streams.restore(before)
            if isinstance(loader, DataLoader) and not had_workers:
                # Persistent workers draw their seed only when they start, so new ones must.
                # The old ones stop by themselves, unless a later pass is using them.
                loader._iterator = None
        raise
    yield from batches

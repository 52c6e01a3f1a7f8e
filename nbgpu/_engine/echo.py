"""The schedule of echoing: pass over one chunk of batches while the next chunk arrives."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial

import torch

from nbgpu._batches import arrays_in, bytes_in, copied, flatten
from nbgpu._engine.ahead import ahead, one_ahead
from nbgpu._engine.chunks import Chunk, shuffler
from nbgpu._engine.echo_plan import EchoPlan
from nbgpu._engine.loading import load
from nbgpu._engine.view import LoaderView
from nbgpu._items.rng import draw_seed
from nbgpu._items.workers import draw_order
from nbgpu._machine.uploads import receive, send
from nbgpu._stores.base import Batch
from nbgpu._stores.budget import CPU, buffer_room
from nbgpu._stores.preload.store import Preloaded

# A larger chunk spreads a sample's repeats further, but nothing trains until the first is in.
_CHUNKS_PER_EPOCH = 16
_FEWEST_BATCHES, _STREAM_BATCHES, _MOST_BATCHES = 2, 4, 64
_SLOW_TO_GATHER = 1_000_000  # bytes in a batch; a smaller one is ready before a thread is


def echoed(view: LoaderView) -> Iterator[Batch]:
    """Starts an epoch. Each pass has the loader's own batch sizes, which makes the length exact."""
    passes, device, size = view.feed.passes or 1, view.feed.buffer, _chunk_batches(view)
    plan = None if isinstance(view.feed.store, Preloaded) else EchoPlan.of(view)
    by_item = plan is not None and plan.by_item
    generator = torch.Generator().manual_seed(draw_seed())
    mixes = view.may_regroup and (by_item or view.stack is not None)
    shuffle = partial(shuffler, mixes=mixes, generator=generator)

    def served(sent: Generator[Batch, None, None], passes: int) -> Iterator[Batch]:
        with closing(sent):
            fresh = (receive(batch, device) for batch in sent)
            for batch in _interleaved(fresh, size, passes, shuffle):
                yield (
                    receive(view.collate(plan.finish(batch)), device) if plan and by_item else batch
                )

    if plan is None:  # loading again costs nothing, and augments afresh
        epochs = (served((batch for batch in load(view)), 1) for _ in range(passes))
        return itertools.chain.from_iterable(epochs)
    batches = view.open(plan.loading) if by_item else load(view, plan.workers)
    draw_order(batches)  # now, or a `prefetch` around this would take it for a draw per batch
    workers = view.workers if plan.workers is None else plan.workers
    # The copy lets go of a worker's shared memory, of which there is little.
    sent = ahead(view, workers, batches, lambda batch: send(copied(batch), device), at_once=size)
    return served(sent, passes)


def _interleaved(
    fresh: Iterator[Batch], size: int, passes: int, shuffle: Callable[[list[Batch]], Chunk]
) -> Generator[Batch, None, None]:
    batches = list(itertools.islice(fresh, 1))
    nbytes, place = _size_and_place(batches)
    size = min(size, max(1, buffer_room(place) // max(1, nbytes)))
    batches += itertools.islice(fresh, size - 1)
    while batches:
        chunk, batches = shuffle(batches), []
        served = (batch for _ in range(passes) for batch in chunk.shuffled())
        if place.type == "cpu" and nbytes > _SLOW_TO_GATHER:
            served = one_ahead(served)
        with closing(served):
            for count, batch in enumerate(served, 1):
                yield batch
                if count % passes == 0:  # so loading a batch has that many steps to hide behind
                    batches += itertools.islice(fresh, 1)


def _chunk_batches(view: LoaderView) -> int:
    try:
        return min(max(view.length() // _CHUNKS_PER_EPOCH, _FEWEST_BATCHES), _MOST_BATCHES)
    except (NotImplementedError, TypeError):
        return _STREAM_BATCHES


def _size_and_place(batches: list[Batch]) -> tuple[int, torch.device]:
    packed = sum(len(leaf) for leaf in flatten(batches)[0] if isinstance(leaf, bytes))
    places = (array.device for array in arrays_in(batches) if isinstance(array, torch.Tensor))
    return bytes_in(batches) + packed, next(places, CPU)

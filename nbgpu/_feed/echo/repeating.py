"""The schedule of echoing: pass over one chunk of batches while the next chunk arrives."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nbgpu._batches import arrays_in, bytes_in, copied, flatten
from nbgpu._feed.ahead import ahead, begin, one_ahead
from nbgpu._feed.ahead.upload import receive, send
from nbgpu._feed.budget import buffer_room
from nbgpu._feed.echo.chunks import Chunk, shuffler
from nbgpu._feed.workers import draw_order
from nbgpu._sources.streams import draw_seed

# A larger chunk spreads a sample's repeats further, but nothing trains until the first is in.
_CHUNKS_PER_EPOCH = 16
_FEWEST_BATCHES, _STREAM_BATCHES, _MOST_BATCHES = 2, 4, 64
_SLOW_TO_GATHER = 1_000_000  # bytes in a batch; a smaller one is ready before a thread is


@dataclass
class Supply:
    """What is echoed."""

    loader: Any
    mixes: bool  # samples may change batches
    finish: Callable[[list[bytes]], Any] | None = None  # if the loader gives lists of packed items
    is_resident: bool = False  # loading again costs nothing, and augments afresh


def repeated(supply: Supply, passes: int, device: torch.device | None) -> Iterator[Any]:
    """One epoch. Each pass has the loader's own batch sizes, which makes the length exact."""
    generator = torch.Generator().manual_seed(draw_seed())
    shuffle = partial(shuffler, mixes=supply.mixes, generator=generator)
    loader, size = supply.loader, _chunk_batches(supply.loader)

    def served(sent: Generator[Any, None, None], passes: int) -> Iterator[Any]:
        with closing(sent):
            fresh = (receive(batch, device) for batch in sent)
            for batch in _interleaved(fresh, size, passes, shuffle):
                yield receive(supply.finish(batch), device) if supply.finish else batch

    if supply.is_resident:
        epochs = (served((batch for batch in loader), 1) for _ in range(passes))
        return itertools.chain.from_iterable(epochs)
    batches = begin(loader)
    draw_order(batches)  # now, or a `prefetch` around this would take it for a draw per batch
    # The copy lets go of a worker's shared memory, of which there is little.
    sent = ahead(loader, batches, lambda batch: send(copied(batch), device), at_once=size)
    return served(sent, passes)


def _interleaved(
    fresh: Iterator[Any], size: int, passes: int, shuffle: Callable[[list[Any]], Chunk]
) -> Generator[Any, None, None]:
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


def _chunk_batches(loader: Any) -> int:
    try:
        return min(max(len(loader) // _CHUNKS_PER_EPOCH, _FEWEST_BATCHES), _MOST_BATCHES)
    except (NotImplementedError, TypeError):
        return _STREAM_BATCHES


def _size_and_place(batches: list[Any]) -> tuple[int, torch.device]:
    packed = sum(len(leaf) for leaf in flatten(batches)[0] if isinstance(leaf, bytes))
    places = (array.device for array in arrays_in(batches) if isinstance(array, torch.Tensor))
    return bytes_in(batches) + packed, next(places, torch.device("cpu"))

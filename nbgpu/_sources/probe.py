"""Reading a few items to learn about a source, without leaving a trace."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from nbgpu._batches import copied, same
from nbgpu._errors import NbgpuError
from nbgpu._sources.parts import Parts
from nbgpu._sources.source import Source
from nbgpu._sources.streams import Streams, quietly

SAMPLE_SIZE = 8
Reader = Callable[[int], Any]


class Probe:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.parts = Parts(source)
        self.streams = Streams(self.parts)
        self.sample = self.spread(SAMPLE_SIZE)

    def spread(self, count: int) -> list[int]:
        """Indices from all over the source, which is often sorted by class or size."""
        length = len(self.source)
        if length <= count:
            return list(range(length))
        return [0, length - 1, *random.Random(count).sample(range(1, length - 1), count - 2)]

    def quietly(self) -> AbstractContextManager[None]:
        """All reading goes in here."""
        return quietly(self.parts, self.streams)

    def read(self, index: int, reader: Reader | None = None) -> Any:
        """Reads an item, and names it if that fails."""
        try:
            return (reader or self.source.read)(index)
        except NbgpuError:
            raise
        except Exception as error:
            raise self.source.failure(index, error) from error

    def draws(self, index: int, reader: Reader | None = None) -> bool:
        before = self.streams.mark()
        self.read(index, reader)
        return self.streams.mark() != before

    def agrees(self, index: int, reader: Reader, seed: int = 0) -> bool:
        """Whether `reader` gives the source's item and makes the same draws, under equal seeds."""
        self.streams.seed(seed)
        # `reader` goes first, so that it cannot lean on what the source has just left behind.
        item, drawn = copied(self.read(index, reader)), self.streams.mark()
        self.streams.seed(seed)
        return same(item, self.read(index)) and self.streams.mark() == drawn

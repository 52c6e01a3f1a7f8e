"""The base of every loader that nbgpu returns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any


class Loader(ABC):
    """A watch hooks `__iter__` here, so subclasses put their work in `_batches`."""

    dataset: Any
    batch_size: int | None
    sampler: Any

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _batches(self) -> Iterator[Any]:
        """One pass over the data."""

"""The base of every loader that nbgpu returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from nbgpu._errors import NbgpuError

BatchTransform = Callable[[Any], Any]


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


def ensure_batch_transform(transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise NbgpuError(
            f"batch_transform is a {type(transform).__name__}. Pass one function from a batch to "
            "a batch; Compose or Sequential joins several."
        )

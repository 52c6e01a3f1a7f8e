"""What every fix needs of a source of data."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from nbgpu._errors import NbgpuError

if TYPE_CHECKING:
    from nbgpu._sources.probe import Probe

Array = torch.Tensor | np.ndarray[Any, Any]


class Source(ABC):
    """Numbered items, and the way that a loader makes batches of them.

    `guard.find_split` parts the fixed work in `read` from the random, for any source.
    """

    dataset: Any
    #: Makes a batch by stacking each field. None if batches are made in some other way.
    stack: Callable[[list[Any]], Any] | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    @abstractmethod
    def read(self, index: int) -> Any:
        """One item, as the loader would hand it to collation."""

    def examine(self, probe: "Probe") -> None:  # noqa: B027 (most sources have nothing to learn)
        """Learns what only reading can tell. Called once, before anything else is read."""

    def arrays(self) -> Sequence[Array] | None:
        """One array per field, if the items are merely their rows."""
        return None

    def own_adapter(self) -> Any:
        """What a dataset of clips offers the fixes, to keep its recordings and not its items.

        It has `plan(source, device)`, for `preload`, and `cached(options)`, a cached dataset.
        """
        return None

    def file(self, index: int) -> str | None:
        return file_in(self.dataset, index)

    def failure(self, index: int, error: Exception) -> NbgpuError:
        file = self.file(index)
        return NbgpuError(
            f"Item {index}{f' ({file})' if file else ''} cannot be read: "
            f"{type(error).__name__}: {error}. Repair or remove it, and run this again."
        )


def file_in(dataset: Any, index: int) -> str | None:
    """The path that an item comes from, if the dataset keeps a list or a table of them."""
    for listing in getattr(dataset, "__dict__", {}).values():
        try:
            if isinstance(listing, str) or len(listing) != len(dataset):
                continue
            entry = getattr(listing, "iloc", listing)[index]
        except (LookupError, TypeError):
            continue
        is_row = isinstance(entry, tuple | list) or hasattr(entry, "iloc")
        for value in entry if is_row else [entry]:
            if isinstance(value, os.PathLike) or (isinstance(value, str) and "." in value[-6:-1]):
                return str(value)
    return None

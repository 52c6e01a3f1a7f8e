"""What every fix needs of a source of data."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from nbgpu._errors import NbgpuError
from nbgpu._items.parts import package

Array = torch.Tensor | np.ndarray[Any, Any]
_LISTS = ("pandas", "fastcore")
Item = Any  # whatever the user's dataset gives
Read = Callable[[int], Item]
Collate = Callable[[list[Item]], Any]


class Source(ABC):
    """Numbered items, and the way that a loader makes batches of them.

    Disk caches hold the names of the subclasses and the statements of their `read`.
    """

    dataset: Any
    steps: object = None  # what the loader itself applies to each item
    reads_batches = False  # an item is cut from a batch of one, since the dataset makes batches
    gains_from_workers = True  # when all of it is read
    is_plain = True  # whether those steps do nothing
    stack: Collate | None = None  # None unless batches are made by stacking each field
    workers: int | None = None  # None for a bare dataset, which any loader may be given
    worker_init: Callable[[int], None] | None = None

    @property
    def name(self) -> str:
        return type(unwrap(self.dataset)[0]).__name__

    def __len__(self) -> int:
        return len(self.dataset)

    @abstractmethod
    def read(self, index: int) -> Item:
        """One item, as the loader would hand it to collation."""

    def read_together(self, indices: range) -> list[Item] | None:
        """What `read` gives for each of these, if there is a quicker way."""
        return None

    def examine(self) -> None:  # noqa: B027 (most sources have nothing to learn)
        """Learns what only reading can tell. Called before the source is probed."""

    def arrays(self) -> Sequence[Array] | None:
        """One array per field, if the items are merely their rows."""
        return None

    def shares(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these are the very memory that the items are read from."""
        own = [array.data_ptr() for array in self.arrays() or () if isinstance(array, torch.Tensor)]
        return bool(own) and own == [tensor.data_ptr() for tensor in tensors]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "worker_init": None}  # each epoch sets it, and it may be a lambda

    def file(self, index: int) -> str | None:
        return file_in(self.dataset, index)

    def failure(self, index: int, error: Exception) -> NbgpuError:
        """The refusal for an item that cannot be read."""
        file, way_out = self.file(index), "Repair or remove it, and run this again."
        if self.worker_init:
            way_out += " If it needs worker_init_fn, do that work in __getitem__, on first use."
        return NbgpuError(
            f"Item {index}{f' ({file})' if file else ''} cannot be read: "
            f"{type(error).__name__}: {error}. {way_out}"
        )


def file_in(dataset: Any, index: int) -> str | None:
    """The path that an item comes from, if the dataset keeps a list or a table of them."""
    for listing in getattr(dataset, "__dict__", {}).values():
        try:
            is_listing = (
                isinstance(listing, list | tuple | np.ndarray) or package(listing) in _LISTS
            )
            if not is_listing or len(listing) != len(dataset):
                continue
            entry = getattr(listing, "iloc", listing)[index]
        except (LookupError, TypeError):
            continue
        is_row = isinstance(entry, tuple | list) or hasattr(entry, "iloc")
        for value in entry if is_row else [entry]:
            if isinstance(value, os.PathLike) or (isinstance(value, str) and "." in value[-6:-1]):
                return str(value)
    return None


def unwrap(dataset: Any) -> tuple[Any, np.ndarray[Any, Any] | None]:
    """The dataset under any `Subset`s, and the rows of it that they select."""
    rows = None
    while type(dataset) is Subset:
        indices: Any = dataset.indices
        own = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices, np.int64)
        dataset, rows = dataset.dataset, own if rows is None else own[rows]
    return dataset, rows

"""The preloaded dataset."""

from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from nbgpu._errors import NbgpuError
from nbgpu._feed.resident_loader import ResidentLoader
from nbgpu._feed.storage import Store
from nbgpu._feed.storage.compact import Scaled
from nbgpu._feed.storage.table import Column, Layout, Table


class Resident(Dataset[Any]):
    def __init__(self, store: Store) -> None:
        self._store: Store | None = store
        self._length = len(store)

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self._table().tensors

    def loader(self, batch_size: int | None = 1, **options: Any) -> ResidentLoader:
        return ResidentLoader(self, DataLoader(self, batch_size, **options))

    def release(self) -> None:
        self._store = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._table().item(range(self._length)[index])

    def _table(self) -> Any:
        if self._store is None:
            raise NbgpuError("This data was released. Load it again.")
        return self._store


def from_tensors(x: torch.Tensor, labels: torch.Tensor | None = None, *, scaled: bool) -> Resident:
    """Wraps tensors where they are, without copying. `scaled` serves uint8 `x` as floats / 255."""
    columns = [Column(x, Scaled(torch.float32, 255) if scaled else None)]
    if labels is not None:
        columns.append(Column(labels))
    leaves = [torch.empty(0)] * len(columns)
    return Resident(Table(columns, Layout(tuple(leaves)), Layout(leaves), x.device))

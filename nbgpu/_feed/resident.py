"""The preloaded dataset."""

import copy
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from nbgpu._batches import is_on_host, to_device
from nbgpu._errors import NbgpuError
from nbgpu._feed.holding import Holding
from nbgpu._feed.loader import BatchTransform
from nbgpu._feed.order import as_indices
from nbgpu._feed.resident_loader import ResidentLoader
from nbgpu._feed.storage.compact import Scaled
from nbgpu._feed.storage.table import Column, Layout, Table
from nbgpu._feed.storage.unfinished import Unfinished
from nbgpu._feed.workers import can_fork, why_no_workers
from nbgpu._machine.host import usable_cores
from nbgpu._sources.torch_source import TorchSource, restack
from nbgpu._units import format_bytes

_MAX_DEFAULT_WORKERS = 4


class Resident(Dataset[Any]):
    """A dataset in memory. Attributes that it lacks, such as `classes`, are the original's."""

    _fixes = ("preload",)
    _holding: Holding
    _batch_transform: BatchTransform | None
    _rows: torch.Tensor | None

    def __init__(
        self,
        holding: Holding,
        batch_transform: BatchTransform | None = None,
        rows: torch.Tensor | None = None,
        subset: Any = None,
    ) -> None:
        """With `rows`, this stands for `subset`, a part of a dataset that owns the memory."""
        vars(self).update(
            _holding=holding, _batch_transform=batch_transform, _rows=rows, _subset=subset
        )

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """One tensor per numeric field, as stored: images as uint8, before any random step.

        Empty if items differ in shape or are finished one by one. For a subset, a copy.
        """
        tensors = self._holding.store.tensors
        return tensors if self._rows is None else tuple(t[self._rows] for t in tensors)

    def loader(self, batch_size: int | None = 1, **options: Any) -> ResidentLoader:
        """A loader over this dataset. It takes `DataLoader`'s keywords."""
        if "num_workers" not in options and self._suits_workers(options.get("collate_fn")):
            options["num_workers"] = min(usable_cores() - 1, _MAX_DEFAULT_WORKERS)
        try:
            plain = DataLoader(self, batch_size, **options)
        except (TypeError, ValueError) as error:
            raise NbgpuError(f"These are not settings for a DataLoader: {error}") from error
        return ResidentLoader(self, TorchSource(plain))

    def release(self) -> None:
        """Frees the memory now, even if a notebook's history still refers to this dataset."""
        if self._rows is not None:  # the next fold needs the parent's copy
            vars(self).update(_holding=copy.copy(self._holding), _subset=None)
        self._holding.release()

    def __len__(self) -> int:
        self._holding.refresh()  # every sampler asks, as an epoch starts
        return self._length()

    def __getitem__(self, index: Any) -> Any:
        device = self._holding.store.device
        if device.type != "cpu" and get_worker_info():
            raise NbgpuError(
                f"This dataset lives on {device}, which a DataLoader's workers cannot use. "
                "Use dataset.loader(batch_size, ...) instead: it needs no workers, and is faster."
            )
        self._holding.refresh()
        return self._item(index)

    def __getattr__(self, name: str) -> Any:
        original = None if name.startswith("_") else self._original()
        if original is None:
            raise AttributeError(f"A preloaded dataset has no attribute {name!r}")
        return getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        original = self._original()
        if original is None or not hasattr(original, "__dict__"):
            vars(self)[name] = value
        else:
            setattr(original, name, value)

    def __copy__(self) -> Any:
        """People copy a dataset to give it another transform, so the original is copied too."""
        return self._again(copy.copy)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._again(lambda original: copy.deepcopy(original, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Recompiled code cannot be pickled, so a spawned worker gets the original instead."""
        if isinstance(self._holding.store, Unfinished):
            return operator.getitem, ([self._original()], 0)
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        try:
            store = self._holding.store
        except NbgpuError:
            return "<preloaded dataset, released>"
        size = f", {format_bytes(sum(t.nbytes for t in store.tensors))}" if store.tensors else ""
        return f"<preloaded dataset of {len(self):,} items on {store.device}{size}>"

    def _suits_workers(self, collate: Callable[[list[Any]], Any] | None) -> bool:
        """Whether random steps are left to run, and a fork can run them: it cannot use CUDA."""
        probe, store = self._holding.probe, self._holding.store
        if not (probe and isinstance(store, Unfinished) and can_fork()):
            return False
        with probe.quietly():
            made = store.item(0)
            with suppress(Exception):  # it may need a whole batch; a real error comes later
                made = collate([made]) if collate else made
        return is_on_host(made) and not why_no_workers(probe.parts)

    def _again(self, duplicate: Callable[[Any], Any]) -> "Resident":
        holding, probe = self._holding, self._holding.probe
        if probe is None:
            holding = copy.copy(holding)
        else:
            source = TorchSource(duplicate(probe.source.dataset))
            holding = Holding.of(source, holding.device, freeze=holding.freeze)
        return Resident(holding, self._batch_transform, self._rows, self._subset)

    def _original(self) -> Any:
        probe = self._holding.probe
        return self._subset if self._rows is not None else probe and probe.source.dataset

    def _item(self, index: Any) -> Any:
        length = self._length()
        if isinstance(index, slice | list | range) or getattr(index, "ndim", 0) > 0:
            indices = range(length)[index] if isinstance(index, slice) else index
            store, rows = self._holding.store, self._stored_rows(as_indices(indices))
            if isinstance(store, Table):
                return store.rows(store.place(rows))
            return restack([store.item(row) for row in rows.tolist()])
        if not -length <= operator.index(index) < length:
            raise IndexError(f"index {index} is out of range for {length:,} items")
        row = operator.index(index) % length
        return self._holding.store.item(row if self._rows is None else int(self._rows[row]))

    def _stored_rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Checked here on the host: on CUDA a bad index would end the whole process's use of it."""
        length = self._length()
        low, high = map(int, indices.aminmax()) if len(indices) else (0, -1)
        if low < -length or high >= length:
            bad = high if high >= length else low
            raise IndexError(f"index {bad} is out of range for {length:,} items")
        indices = indices % length if low < 0 else indices
        return indices if self._rows is None else self._rows[indices]

    def _length(self) -> int:
        return self._holding.length if self._rows is None else len(self._rows)

    def _on_host(self) -> Dataset[Any]:
        return _OnHost(self)


class _OnHost(Resident):
    """The same items for a `collate_fn`, which was written for tensors on the host."""

    def __init__(self, dataset: Resident) -> None:
        vars(self).update(vars(dataset))

    def __getitem__(self, index: Any) -> Any:
        item = self._item(index)
        is_as_made = self._holding.store.device.type == "cpu"
        return item if is_as_made else to_device(item, torch.device("cpu"))


def from_tensors(x: torch.Tensor, labels: torch.Tensor | None = None, *, scaled: bool) -> Resident:
    """Wraps tensors where they are, without copying. `scaled` serves uint8 `x` as floats / 255."""
    columns = [Column(x, Scaled(torch.float32, 255) if scaled else None)]
    if labels is not None:
        columns.append(Column(labels))
    leaves = [torch.empty(0, device="cpu")] * len(columns)
    table = Table(columns, Layout(tuple(leaves)), Layout(leaves), x.device)
    return Resident(Holding(table, x.device))

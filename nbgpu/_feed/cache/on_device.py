"""The GPU tier: rows of batches that have passed by, kept where the model is.

Workers cannot reach the device. So this process asks them for the items of each batch that it
lacks, and joins what they send to the rows that it has.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from nbgpu._batches import as_tensor, flatten, to_device
from nbgpu._feed.budget import budget_on
from nbgpu._feed.cache.items import Items
from nbgpu._feed.cache.options import Budget
from nbgpu._feed.storage.table import Column, Layout, Table, Texts
from nbgpu._feed.workers import as_it_is
from nbgpu._feed.wrapping import Wrapper
from nbgpu._machine.peaks import empty_data
from nbgpu._sources.probe import Probe
from nbgpu._units import format_bytes

_NOWHERE, _UNFIT = -1, -2  # in place of a row


class Order(NamedTuple):
    """A batch on its way to a worker and back."""

    indices: list[int]
    missing: list[int]  # places in the batch
    reserved: list[bool]  # for each of those, whether it has a row and needs no RAM
    batch: Any = None
    fixed: Sequence[bool] = ()


class DeviceTier:
    def __init__(self, items: Items, device: torch.device, budget: Budget) -> None:
        self.items, self.device, self.budget = items, device, budget
        self._rows: _Rows | None = None
        self._facts: tuple[bytes, int] | None = None
        self.is_usable()

    @property
    def nbytes(self) -> int:
        return self._rows.width * len(self._rows.filled) if self._rows else 0

    def is_usable(self) -> bool:
        """Call as an epoch starts: rows of a dataset that has changed are dropped."""
        items = self.items
        items.refresh(closely=True)
        if self._facts != (facts := (items.facts, len(items.source))):
            self._rows = None  # first, so that its memory counts as free
            self._rows, self._facts = self._allocate(), facts
        return self._rows is not None

    def release(self) -> None:
        self._rows = self._facts = None
        self.items.tiers.clear()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def loader(self, batches: Iterable[Any], **options: Any) -> DataLoader[Any]:
        """Its results go through `joined`."""
        reader, orders = _Reader(self.items), _Orders(self, batches)
        return DataLoader(reader, None, sampler=orders, collate_fn=as_it_is, **options)

    def joined(self, orders: Iterable[Order]) -> Iterator[Any]:
        rows = self._rows
        assert rows
        for order in orders:
            if hits := len(order.indices) - len(order.missing):
                self.items.tiers.add("GPU", hits)
            yield rows.join(order)

    def __repr__(self) -> str:
        rows = self._rows
        count, width, budget = (
            (int(rows.filled.sum()), rows.width, rows.budget) if rows else (0,) * 3
        )
        note = "" if self.device.type == "cuda" else f", on the {self.device.type.upper()}"
        row = ("GPU", count, count * width, format_bytes(budget) + note)
        return self.items.tiers.table(self.items.title, row)

    def _allocate(self) -> "_Rows | None":
        items, stack = self.items, self.items.source.stack
        why = "have random steps" if items.split else "are not stacked into batches as they are"
        if stack and len(items.source) and not items.split:
            probe = Probe(items.source)
            with probe.quietly():
                item = probe.read(0)
                batch = stack([item])
            leaves = flatten(batch, like=flatten(item)[1] or False)[0]
            if all(isinstance(leaf, torch.Tensor | tuple | list) for leaf in leaves):
                room, asked = budget_on(self.device).room, self.budget
                budget = room if asked is None else min(asked, room)
                return _Rows(item, batch, len(items.source), budget, self.device)
        items.tiers.warn(
            "no GPU",
            f"nbgpu.cache keeps nothing on the GPU, since these items {why}. They are kept in "
            "RAM instead. nbgpu.preload can hold data that is augmented.",
        )
        return None


class _Rows:
    def __init__(
        self, item: Any, batch: Any, length: int, budget: int, device: torch.device
    ) -> None:
        self._structure, self._device, self.budget = flatten(item)[1] or False, device, budget
        leaves, layout = self._leaves(batch), Layout(item)
        self.width = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
        capacity = min(length, budget // max(1, self.width))
        self._columns = [
            Column(empty_data((capacity, *leaf.shape[1:]), leaf.dtype, device))
            if isinstance(leaf, torch.Tensor)
            else Texts(capacity)
            for leaf in leaves
        ]
        self._layout = Layout(batch, layout)
        self._table = Table(self._columns, layout, self._layout, device)
        self._row_of = np.full(length, _NOWHERE)
        self.filled, self._taken = np.zeros(capacity, bool), 0

    def order(self, indices: list[int]) -> Order:
        missing, reserved = [], []
        for place, index in enumerate(indices):
            if self._row_of[index] == _NOWHERE and self._taken < len(self.filled):
                self._row_of[index], self._taken = self._taken, self._taken + 1
            row = self._row_of[index]
            if row < 0 or not self.filled[row]:
                missing.append(place)
                reserved.append(bool(row >= 0))
        return Order(indices, missing, reserved)

    def join(self, order: Order) -> Any:
        rows = self._row_of[order.indices]
        if not order.missing:
            return self._table.batch(torch.from_numpy(rows))
        batch = to_device(order.batch, self._device)
        leaves = self._leaves(batch)
        self._keep(order, leaves)
        if len(order.missing) == len(rows):
            return batch
        held = np.delete(np.arange(len(rows)), order.missing)
        places = np.argsort(np.concatenate([held, order.missing]))
        taken, back = self._on_device(rows[held]), self._on_device(places)
        return self._layout.arrange(
            [
                torch.cat([column.take(taken), leaf]).index_select(0, back)
                if isinstance(column, Column)
                else np.array([*column.values[rows[held]], *leaf], object)[places].tolist()
                for column, leaf in zip(self._columns, leaves, strict=True)
            ]
        )

    def _keep(self, order: Order, leaves: list[Any]) -> None:
        indices = np.array(order.indices)[order.missing]
        rows = self._row_of[indices]
        is_alike = len(leaves) == len(self._columns) and all(
            (leaf.dtype, leaf.shape[1:]) == (column.data.dtype, column.data.shape[1:])
            for column, leaf in zip(self._columns, leaves, strict=True)
            if isinstance(column, Column)
        )
        fits, is_new = np.array(order.fixed) & is_alike, rows >= 0
        is_new[is_new] = ~self.filled[rows[is_new]]
        self._row_of[indices[is_new & ~fits]] = _UNFIT
        if not len(places := np.flatnonzero(is_new & fits)):
            return
        sources, targets = self._on_device(places), self._on_device(rows[places])
        for column, leaf in zip(self._columns, leaves, strict=True):
            if isinstance(column, Column):
                column.data.index_copy_(0, targets, leaf.index_select(0, sources))
            else:
                column.values[rows[places]] = [leaf[place] for place in places]
        self.filled[rows[places]] = True

    def _leaves(self, batch: Any) -> list[Any]:
        leaves = flatten(batch, like=self._structure)[0]
        return [as_tensor(x) if torch.is_tensor(x) else x for x in leaves]

    def _on_device(self, rows: Any) -> torch.Tensor:
        return torch.from_numpy(rows).to(self._device, non_blocking=self._device.type == "cuda")


class _Orders:
    def __init__(self, tier: DeviceTier, batches: Iterable[Any]) -> None:
        self._tier, self._batches = tier, batches

    def __iter__(self) -> Iterator[Order]:
        rows = self._tier._rows
        assert rows
        return (rows.order([*map(int, indices)]) for indices in self._batches)


class _Reader(Dataset[Order]):
    def __init__(self, items: Items) -> None:
        self._items = items

    def __getitem__(self, order: Order) -> Order:
        if not order.missing:
            return order
        readings = [
            self._items.read(order.indices[place] % len(self._items.source), wants_ram=not reserved)
            for place, reserved in zip(order.missing, order.reserved, strict=True)
        ]
        stack: Callable[[list[Any]], Any] | None = self._items.source.stack
        assert stack
        return order._replace(batch=stack([r[0] for r in readings]), fixed=[r[1] for r in readings])


class DeviceLoader(Wrapper):
    """A cached loader with a GPU tier. All its batches are on the device."""

    _fix = "cache"

    def __init__(self, loader: Any, tier: DeviceTier) -> None:
        super().__init__(loader, tier.device)
        self._tier = tier
        names = ["num_workers", "pin_memory", "worker_init_fn", "generator", "timeout", "in_order"]
        names += ["prefetch_factor", "persistent_workers", "multiprocessing_context"]
        self._orders = tier.loader(loader.batch_sampler, **{n: getattr(loader, n) for n in names})

    @property
    def _fixes(self) -> tuple[str, ...]:
        return (self._fix,)

    def release(self) -> None:
        """Frees the GPU's memory and the RAM now. Later epochs fill them again."""
        self._tier.release()

    def __repr__(self) -> str:
        return repr(self._tier)

    def __copy__(self) -> "DeviceLoader":
        return self._around(self._loader)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled, it goes without its rows, as a cached dataset goes without its items."""
        tier = self._tier
        return _restored, (self._loader, tier.items.source.stack, tier.device, tier.budget)

    def _around(self, loader: Any) -> "DeviceLoader":
        return DeviceLoader(loader, self._tier)

    def _batches(self) -> Iterator[Any]:
        if self._tier.is_usable():
            return self._tier.joined(self._orders)
        return map(self._finish, self._loader)


def _restored(
    loader: Any, stack: Callable[[list[Any]], Any] | None, device: torch.device, budget: Budget
) -> DeviceLoader:
    items = loader.dataset._items
    items.source.stack = stack  # the dataset alone does not know how its loader collates
    return DeviceLoader(loader, DeviceTier(items, device, budget))

"""A table of images that still have their random steps ahead of them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from nbgpu._augment.declining import NotBatched
from nbgpu._augment.values import as_planes, kind_of
from nbgpu._batches import flatten
from nbgpu._items.parts import shallow_copy
from nbgpu._items.source import Item
from nbgpu._items.split.deferring import Deferred
from nbgpu._stores.batched.rest import BatchedRest
from nbgpu._stores.budget import CPU, budget_on
from nbgpu._stores.preload.fields import Field, field_of
from nbgpu._stores.preload.ragged import RaggedColumn, RaggedField
from nbgpu._stores.preload.table import Column, Irregular, Layout, Numbers, Rows, Table, Texts
from nbgpu._stores.preload.table_writer import TableWriter

_PHOTO_BYTES = 100_000


def rest_of(sample: list[Item]) -> BatchedRest:
    """The batched rest of the sample's reading.

    Photos are taken to differ in size even where the sample's do not, if the steps allow it. A
    stray size then does no harm, and a crop reads only its own part of each. So are any images
    whose steps need it, as turning oblong ones does.
    """
    images = [leaf.value for leaf in flatten(sample[0])[0] if isinstance(leaf, Deferred)]
    if any(kind_of(image) and as_planes(image).nbytes > _PHOTO_BYTES for image in images):
        with suppress(NotBatched):
            if not (rest := BatchedRest(sample, sizes_differ=True)).is_cheap:
                return rest
    try:
        return BatchedRest(sample)
    except NotBatched:
        with suppress(NotBatched):
            return BatchedRest(sample, sizes_differ=True)
        raise


class AugmentedTable(Table):
    """Augments each batch as it is gathered."""

    def __init__(self, stored: Table, rest: BatchedRest) -> None:
        super().__init__(stored.columns, stored._item, stored.batch_layout, stored.device)
        self._rest = rest

    def item(self, row: int) -> Item:
        return self._item.arrange(self._rest.finish_one([each.one(row) for each in self.columns]))

    def holds(self, row: int, fixed: Item) -> bool:
        try:
            return super().holds(row, self._rest.inputs(fixed))
        except Irregular:
            return False

    def follow_steps(self) -> bool:
        return self._rest.follow_steps()

    def take(self, rows: Rows) -> list[Any]:
        return self._rest.finish(super().take(rows))


class AugmentedWriter(TableWriter):
    """Stores images as they are before their first random step."""

    copies_to_host = False

    def __init__(
        self,
        sample: list[Item],
        rest: BatchedRest,
        layouts: tuple[Layout, Layout],
        length: int,
        device: torch.device,
    ) -> None:
        self._rest = rest
        super().__init__(sample, layouts, length, device)

    def finish(self) -> Table:
        table = super().finish()
        if self.copies_to_host and self.device != CPU and table.nbytes <= budget_on(CPU).room:
            columns = [
                shallow_copy(each, data=each.data.cpu()) if isinstance(each, Column) else each
                for each in table.columns
            ]
            table.on_host = shallow_copy(table, columns=columns, device=CPU)
        return table

    def _by_field(self, items: list[Item]) -> list[Sequence[Any]]:
        return super()._by_field([*map(self._rest.inputs, items)])

    def _field(self, place: int, sample: Sequence[Any]) -> Field:
        return _PhotoField(sample) if self._rest.sizes_differ(place) else field_of(sample)

    def _table(self, columns: list[Column | Texts]) -> Table:
        return AugmentedTable(super()._table(columns), self._rest)


class _PhotoField(RaggedField):
    """Images of any sizes, each stored as (H, W, C), which is how they are decoded."""

    def __init__(self, sample: Sequence[torch.Tensor]) -> None:
        super().__init__(sample)
        self._channels = len(sample[0])

    def allocate(self, length: int, device: torch.device) -> RaggedColumn:
        return _PhotoColumn(super().allocate(length, device).data, length, ndim=3)

    def stack(self, values: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Numbers]:
        if any(len(planes) != self._channels for planes in values):
            raise Irregular
        return super().stack([planes.permute(1, 2, 0) for planes in values])


class _PhotoColumn(RaggedColumn):
    def one(self, row: int) -> torch.Tensor:
        pixels: torch.Tensor = super().one(row)
        return pixels.permute(2, 0, 1)

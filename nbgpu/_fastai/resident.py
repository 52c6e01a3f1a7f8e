"""A fastai loader that serves resident data."""

from typing import Any

import torch
from fastai.data.load import DataLoader

from nbgpu._feed.order import as_indices, in_batches
from nbgpu._feed.storage.table import Column, Layout, Table


class ResidentDL(DataLoader):  # type: ignore[misc]
    def sample(self) -> Any:
        return self._DataLoader__idxs

    def create_batches(self, samps: Any) -> Any:
        import itertools

        order = as_indices(list(itertools.islice(samps, len(self) * self.bs)))
        return map(self._table.batch, in_batches(order.to(self._table.device), self.bs))

    def new(self, dataset: Any = None, cls: Any = None, **kwargs: Any) -> Any:
        new = super().new(dataset, cls or type(self).__bases__[1], **kwargs)
        return _serve(new, self._table) if new.dataset is self.dataset else new


def _serve(dl: Any, table: Table) -> Any:
    dl.__class__ = type(type(dl).__name__, (ResidentDL, type(dl)), {})
    dl._table = table
    dl.fake_l.num_workers = 0
    return dl


def serve_tensors(dl: Any, *tensors: torch.Tensor) -> Any:
    """A copy of the ordinary loader `dl` that gathers its batches from `tensors`, not copied.

    They stand for `dl`'s items after `after_item` (uint8 CHW images, int64 labels), row for row.
    Batches get the types that `dl` gives, and go through its `after_batch`.
    """
    item = dl.do_item(0)
    layout = Layout(item)
    table = Table(
        [Column(t) for t in tensors], layout, Layout(dl.do_batch([item]), layout), tensors[0].device
    )
    return _serve(dl.new(), table)

"""The loader over a preloaded dataset."""

from collections.abc import Iterator
from typing import Any

from nbgpu._feed.loader import Loader
from nbgpu._feed.order import draw_seed, in_batches, whole_epoch


class ResidentLoader(Loader):
    def __init__(self, dataset: Any, plain: Any) -> None:
        self.dataset, self._plain = dataset, plain
        self.batch_size, self.sampler = plain.batch_size, plain.sampler

    def __len__(self) -> int:
        return len(self._plain)

    def _batches(self) -> Iterator[Any]:
        table = self.dataset._table()
        draw_seed(self._plain.generator)
        order = whole_epoch(self._plain.batch_sampler)
        return map(table.batch, in_batches(order.to(table.device), self.batch_size))

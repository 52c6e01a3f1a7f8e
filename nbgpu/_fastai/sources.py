"""Reading a fastai loader's items one at a time, for the fixes that keep them."""

import copy
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from fastai.data.load import DataLoader, SkipItemException, fa_collate
from fasttransform import Pipeline, retain_types
from PIL.Image import Image

from nbgpu._batches import flatten, same
from nbgpu._errors import NbgpuError
from nbgpu._fastai.copying import ordinary_class, ordinary_copy
from nbgpu._fastai.tiny_images import read_tiny_images
from nbgpu._items.pipelines import type_name
from nbgpu._items.probe import Probe
from nbgpu._items.source import Collate, Item, Source, file_in

_RESIZE, _TO_TENSOR = "fastai.vision.augment.Resize", "fastai.data.transforms.ToTensor"


def is_tabular(dl: object) -> bool:
    return isinstance(dl, getattr(sys.modules.get("fastai.tabular.core"), "TabDataLoader", ()))


def stack_of(dl: Any) -> Collate | None:
    """The loader's collation, if that only stacks each field."""
    if is_tabular(dl):
        return cast(Collate, fa_collate)
    batching = ("__iter__", "create_batches", "create_batch", "do_batch", "chunkify", "sample")
    is_plain = _inherits(dl, *batching) and _does_nothing(dl, "before_batch")
    return _stacked if dl.bs is not None and is_plain else None


class ItemSource(Source):
    """A loader that reads a dataset, and puts each item through `after_item`."""

    _steps: Sequence[object] = ()

    def __init__(self, dl: Any) -> None:
        if not dl.indexed or dl.n is None or not _inherits(dl, "create_item", "do_item"):
            raise NbgpuError(
                f"A {type(dl).__name__} makes its items as it goes, so they may differ on each "
                "epoch, and nbgpu cannot keep them. Use the loader as it is."
            )
        self.dataset, self.after_item = dl.dataset, copy.copy(ordinary_copy(dl).after_item)
        if isinstance(self.after_item, Pipeline):  # as at the start of an epoch
            self.after_item.split_idx = getattr(dl.dataset, "split_idx", None)
            self._steps = self.after_item.fs
        self.steps, self.is_plain = self.after_item, _does_nothing(dl, "after_item")

    def read(self, index: int) -> Item:
        try:
            return self.after_item(self.dataset[index])
        except SkipItemException:
            return None

    def read_together(self, indices: range) -> list[Item] | None:
        if [*map(type_name, self._steps)] == [_TO_TENSOR]:
            with suppress(Exception):  # `read` then names the item at fault
                first = self.read(indices[0])
                items = read_tiny_images(self.dataset, indices, first)
                # The user may have given fastai's own transforms other methods.
                return items if items and same(items[0], first) else None
        return None

    def examine(self) -> None:
        """Keeps `Resize` from drawing a place for its crop, if nothing then draws at all."""
        if _RESIZE in map(type_name, steps := self._steps):
            self.after_item.fs = [
                partial(_resize, s) if type_name(s) == _RESIZE else s for s in steps
            ]
            with (probe := Probe(self)).quietly():
                if any(map(probe.draws, probe.sample)):
                    self.after_item.fs = steps

    def file(self, index: int) -> str | None:
        lists = getattr(self.dataset, "tls", None) or [self.dataset]
        return file_in(lists[0], index)


class TabularSource(Source):
    """A loader whose batches are slices of a DataFrame, which `ReadTabBatch` makes tensors of."""

    def __init__(self, dl: Any) -> None:
        self.dataset = dl.dataset
        reader: Any = next(iter(dl.after_batch.fs), None)
        if type(reader).__name__ != "ReadTabBatch":
            raise NbgpuError(
                f"This {type(dl).__name__} transforms each batch's DataFrame before it becomes "
                "tensors. Make that step one of the table's procs, or use the loader as it is."
            )
        self._reader = reader
        self.examine()

    def examine(self) -> None:
        self._tensors = [tensor.cpu() for tensor in self._reader(self.dataset)]

    def read(self, index: int) -> Item:
        return tuple(tensor[index] for tensor in self._tensors)

    def arrays(self) -> list[Any]:
        return self._tensors


def _stacked(items: list[Item]) -> Any:
    """What `do_batch` does, without holding on to a loader."""
    return retain_types(fa_collate(items), items[0])


def _resize(step: Any, item: Item, split_idx: int | None) -> Item:
    """Resizes without a draw where there is nothing to crop. Its name is in disk caches' keys."""
    width, height = step.size
    images = [part for part in flatten(item)[0] if isinstance(part, Image)]
    fits = images and all(image.width * height == image.height * width for image in images)
    return step(item, split_idx=1 if fits else split_idx)  # 1 is validation, which draws nothing


def _inherits(dl: Any, *names: str) -> bool:
    """Whether these methods are fastai's basic ones."""
    kind = ordinary_class(type(dl))
    return all(n not in vars(dl) and getattr(kind, n) is getattr(DataLoader, n) for n in names)


def _does_nothing(dl: Any, name: str) -> bool:
    steps = getattr(getattr(dl, name), "fs", None)
    return _inherits(dl, name) if steps is None else all(step.name == "noop" for step in steps)

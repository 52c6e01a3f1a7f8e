"""The source adapters for fastai's loaders."""

import copy
from functools import partial
from typing import Any

from fastai.data.load import DataLoader, SkipItemException, fa_collate
from fastcore.imports import noop
from fasttransform import Pipeline
from PIL.Image import Image

from nbgpu._batches import flatten
from nbgpu._errors import NbgpuError
from nbgpu._fastai.gathering import is_tabular
from nbgpu._fastai.loaders import ordinary_class, ordinary_copy
from nbgpu._sources.pipelines import type_name
from nbgpu._sources.probe import Probe
from nbgpu._sources.source import Source, file_in
from nbgpu._sources.torch_source import adapter_offered_by

_RESIZE = "fastai.vision.augment.Resize"


def source_for(dl: Any) -> Source:
    return TabularSource(dl) if is_tabular(dl) else ItemSource(dl)


class ItemSource(Source):
    """A loader that reads a dataset, and puts each item through `after_item`."""

    def __init__(self, dl: Any) -> None:
        if not dl.indexed or dl.n is None or not _inherits(dl, "create_item", "do_item"):
            raise NbgpuError(
                f"A {type(dl).__name__} makes its items as it goes, so they may differ on each "
                "pass. Only a loader over numbered items can be preloaded: use it as it is."
            )
        self._dl = ordinary_copy(dl)
        self._dl.after_batch = noop  # no part of an item, and its tensors may be on the GPU
        self.dataset, self.after_item = dl.dataset, copy.copy(self._dl.after_item)
        if isinstance(self.after_item, Pipeline):  # as at the start of an epoch
            self.after_item.split_idx = getattr(dl.dataset, "split_idx", None)
        batching = ("__iter__", "create_batches", "create_batch", "do_batch", "chunkify", "sample")
        if dl.bs is not None and _inherits(dl, *batching) and _does_nothing(dl, "before_batch"):
            self.stack = self._dl.do_batch

    def read(self, index: int) -> Any:
        try:
            return self.after_item(self.dataset[index])
        except SkipItemException:
            return None

    def examine(self, probe: Probe) -> None:
        """`Resize` draws a place for its crop even where there is nothing to crop."""
        if isinstance(self.after_item, Pipeline):
            steps = self.after_item.fs
            self.after_item.fs = [
                partial(_resize, step) if type_name(step) == _RESIZE else step for step in steps
            ]
            if any(map(probe.draws, probe.sample)):
                self.after_item.fs = steps

    def own_adapter(self) -> Any:
        return adapter_offered_by(self.dataset) if _does_nothing(self._dl, "after_item") else None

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
        self._tensors = [tensor.cpu() for tensor in reader(dl.dataset)]
        self.stack = fa_collate

    def read(self, index: int) -> Any:
        return tuple(tensor[index] for tensor in self._tensors)

    def arrays(self) -> list[Any]:
        return self._tensors


def _resize(step: Any, item: Any, split_idx: int | None) -> Any:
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

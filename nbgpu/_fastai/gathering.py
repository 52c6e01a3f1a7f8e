"""An epoch of a fastai loader whose batches are gathered from a table."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sized
from types import SimpleNamespace
from typing import Any

import torch
from fastai.data.transforms import IntToFloatTensor
from fastai.torch_core import TensorCategory, TensorImage, TensorMultiCategory, to_device
from fasttransform import Pipeline, compose_tfms

from nbgpu._feed.holding import Holding
from nbgpu._feed.order import as_indices, draw_seed, in_batches

_NOT_SCALED = (torch.Tensor, TensorCategory, TensorMultiCategory)


def gathered_epoch(dl: Any, holding: Holding) -> Iterator[Any]:
    """What fastai's `__iter__` does, and with the same draws, less its work per item."""
    dl.randomize()
    dl.before_iter()
    indices = dl.get_idxs()
    draw_seed()  # as torch's iterator does
    if not isinstance(indices, Sized):  # show_batch(unique=True) gives endless zeros
        indices = list(itertools.islice(indices, dl.n))
    order = as_indices(indices)
    order = order[: len(order) - len(order) % dl.bs] if dl.drop_last else order
    make_batch = _batch_maker(dl, holding, order[:0].to(holding.device))
    for rows in in_batches(order.to(holding.device), dl.bs):
        yield make_batch(holding.store, rows)
    dl.after_iter()


def is_tabular(dl: Any) -> bool:
    return isinstance(dl, getattr(sys.modules.get("fastai.tabular.core"), "TabDataLoader", ()))


def _batch_maker(dl: Any, holding: Holding, no_rows: torch.Tensor) -> Callable[..., Any]:
    moves = dl.device is not None and torch.empty(0, device=dl.device).device != holding.device
    first = next(iter(dl.after_batch.fs), None) if isinstance(dl.after_batch, Pipeline) else None
    images = None if moves else _images_scaled_by(first, holding.store, no_rows)

    def plainly(table: Any, rows: torch.Tensor) -> Any:
        batch = to_device(table.batch(rows), dl.device) if moves else table.batch(rows)
        return dl.after_batch(_as_frame(batch, dl.dataset) if is_tabular(dl) else batch)

    def scaling_first(table: Any, rows: torch.Tensor) -> Any:
        # On plain tensors: for a small model, fastai's type dispatch is a tenth of a step.
        fields, pipeline = table.take(rows), dl.after_batch
        for place in images or ():
            fields[place] = fields[place].float().div_(first.div)
        batch = table.batch_layout.arrange(fields)
        return compose_tfms(batch, pipeline.fs.items[1:], split_idx=pipeline.split_idx)

    return scaling_first if images else plainly


def _images_scaled_by(step: Any, table: Any, no_rows: torch.Tensor) -> list[int] | None:
    """The fields that `step` divides, if it is `IntToFloatTensor` and does nothing else."""
    if type(step) is not IntToFloatTensor or step.split_idx is not None:
        return None
    batch = table.batch_layout.arrange(table.take(no_rows))
    if type(batch) is not tuple:
        return None
    images = [place for place, field in enumerate(batch) if isinstance(field, TensorImage)]
    return (
        images if len(images) + sum(type(f) in _NOT_SCALED for f in batch) == len(batch) else None
    )


def _as_frame(batch: tuple[torch.Tensor, ...], table: Any) -> Any:
    """What `ReadTabBatch` reads of a slice of `table`. It stays in the pipeline, to decode."""
    names = ("cats", "conts", "targ") if table.with_cont else ("cats", "targ")
    fields = {"targ": torch.empty(0), **dict(zip(names, batch, strict=False))}
    shared = {name: getattr(table, name) for name in ("with_cont", "y_names", "items")}
    return SimpleNamespace(**fields, **shared, device=None)

"""An epoch of a fastai loader whose batches are gathered from a table."""

import itertools
import random
import sys
from collections.abc import Iterator, Sized
from types import SimpleNamespace
from typing import Any

import torch
from fastai.data.load import DataLoader
from fastai.data.transforms import IntToFloatTensor
from fastai.torch_core import TensorCategory, TensorImage, TensorMultiCategory, to_device
from fasttransform import Pipeline, compose_tfms

from nbgpu._feed.order import as_indices, in_batches
from nbgpu._sources.streams import draw_seed

_NOT_SCALED = (torch.Tensor, TensorCategory, TensorMultiCategory)
_BLOCK_VALUES = 4_000_000  # small batches are gathered and scaled several at a time


def gathered_epoch(dl: Any, holding: Any) -> Iterator[Any]:
    """What fastai's `__iter__` does, and with the same draws, less its work per item."""
    dl.randomize()
    dl.before_iter()
    order = holding.store.place(_order(dl))
    draw_seed()  # as torch's iterator does
    moves = dl.device is not None and torch.empty(0, device=dl.device).device != holding.device
    first = next(iter(dl.after_batch.fs), None) if isinstance(dl.after_batch, Pipeline) else None
    if not moves and (images := _images_scaled_by(first, holding.store, order[:0])):
        yield from _scaled_first(dl, holding, order, images)
    else:
        yield from _plainly(dl, holding, order, moves)
    dl.after_iter()


def is_tabular(dl: Any) -> bool:
    return isinstance(dl, getattr(sys.modules.get("fastai.tabular.core"), "TabDataLoader", ()))


def _order(dl: Any) -> torch.Tensor:
    methods = [getattr(getattr(dl, name), "__func__", None) for name in ("get_idxs", "shuffle_fn")]
    is_plain = methods == [DataLoader.get_idxs, DataLoader.shuffle_fn]
    indices = _shuffled(dl.n, dl.rng) if is_plain and dl.shuffle else dl.get_idxs()
    if not isinstance(indices, Sized):  # show_batch(unique=True) gives endless zeros
        indices = list(itertools.islice(indices, dl.n))
    order = as_indices(indices)
    return order[: len(order) - len(order) % dl.bs] if dl.drop_last else order


def _shuffled(length: int, rng: random.Random) -> list[int]:
    """fastai's `rng.sample(range(length), length)`, without a Python call for each index."""
    pool, draw = list(range(length)), rng.getrandbits
    for left in range(length, 0, -1):
        bits = left.bit_length()
        while (place := draw(bits)) >= left:
            pass
        pool[place], pool[left - 1] = pool[left - 1], pool[place]
    return pool[::-1]


def _plainly(dl: Any, holding: Any, order: torch.Tensor, moves: bool) -> Iterator[Any]:
    for rows in in_batches(order, dl.bs):
        batch = holding.store.batch(rows)
        batch = to_device(batch, dl.device) if moves else batch
        yield dl.after_batch(_as_frame(batch, dl.dataset) if is_tabular(dl) else batch)


def _scaled_first(dl: Any, holding: Any, order: torch.Tensor, images: list[int]) -> Iterator[Any]:
    """Does `IntToFloatTensor`'s work on plain tensors: its dispatch is a tenth of a small step."""
    (scaling, *rest), layout = dl.after_batch.fs, holding.store.batch_layout
    batch_values = dl.bs * sum(tensor[:1].numel() for tensor in holding.store.tensors)
    for rows in in_batches(order, dl.bs * max(1, _BLOCK_VALUES // max(1, batch_values))):
        fields = holding.store.take(rows)
        for place in images:
            fields[place] = fields[place].float().div_(scaling.div)
        # Unlike split's, these parts do not count an edit of one as an edit of all.
        for parts in zip(*(field.unsafe_split(dl.bs) for field in fields), strict=True):
            batch = layout.arrange(list(parts))
            yield compose_tfms(batch, rest, split_idx=dl.after_batch.split_idx)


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
    fields = {"targ": torch.empty(0, device="cpu"), **dict(zip(names, batch, strict=False))}
    shared = {name: getattr(table, name) for name in ("with_cont", "y_names", "items")}
    return SimpleNamespace(**fields, **shared, device=None)

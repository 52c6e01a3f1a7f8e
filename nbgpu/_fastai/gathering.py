"""The quick paths of a fastai loader whose batches are gathered from a table."""

import itertools
import random
from collections.abc import Iterator, Sized
from types import SimpleNamespace
from typing import Any

import torch
from fastai.data.load import DataLoader
from fastai.data.transforms import IntToFloatTensor
from fastai.torch_core import TensorCategory, TensorImage, TensorMultiCategory
from fasttransform import Pipeline, compose_tfms

from nbgpu._engine.loading import gather, table_of
from nbgpu._engine.order import as_indices
from nbgpu._engine.view import LoaderView
from nbgpu._stores.base import Batch
from nbgpu._stores.preload.store import Preloaded
from nbgpu._stores.preload.table import Table

_NOT_SCALED = (torch.Tensor, TensorCategory, TensorMultiCategory)
_BLOCK_VALUES = 1_000_000  # small batches are scaled several at a time, within the CPU's cache


def order(dl: Any) -> torch.Tensor:
    """The indices of an epoch."""
    methods = [getattr(getattr(dl, name), "__func__", None) for name in ("get_idxs", "shuffle_fn")]
    is_plain = methods == [DataLoader.get_idxs, DataLoader.shuffle_fn]
    indices = _shuffled(dl.n, dl.rng) if is_plain and dl.shuffle else dl.get_idxs()
    if not isinstance(indices, Sized):  # show_batch(unique=True) gives endless zeros
        indices = list(itertools.islice(indices, dl.n))
    whole = as_indices(indices)
    return whole[: len(whole) - len(whole) % dl.bs] if dl.drop_last else whole


def _shuffled(length: int, rng: random.Random) -> list[int]:
    """fastai's `rng.sample(range(length), length)`, without a Python call for each index."""
    pool, draw = list(range(length)), rng.getrandbits
    for left in range(length, 0, -1):
        bits = left.bit_length()
        while (place := draw(bits)) >= left:
            pass
        pool[place], pool[left - 1] = pool[left - 1], pool[place]
    return pool[::-1]


def scaled_epoch(view: LoaderView, store: Preloaded) -> Iterator[Batch] | None:
    """An epoch in which `IntToFloatTensor` is done on plain tensors, if that comes first.

    Its dispatch is a tenth of a small step.
    """
    steps = view.loader.after_batch
    first = next(iter(steps.fs), None) if isinstance(steps, Pipeline) else None
    images = _images_scaled_by(first, table_of(store))
    return _scaled(view, store, images) if images else None


def _scaled(view: LoaderView, store: Preloaded, images: list[int]) -> Iterator[Batch]:
    steps, ((indices, size),) = view.loader.after_batch, view.order()
    (scaling, *rest), layout = steps.fs, table_of(store).batch_layout
    batch_values = size * sum(tensor[:1].numel() for tensor in table_of(store).tensors)
    block = size * max(1, _BLOCK_VALUES // max(1, batch_values))
    follows = not (view.workers or store.data.is_shared)
    rows = table_of(store).place(store.rows_of(indices))
    for start in range(0, len(rows), block):
        fields = table_of(store).take(rows[start : start + block])
        for place in images:
            fields[place] = fields[place].float().div_(scaling.div)
        # Unlike split's, these parts do not count an edit of one as an edit of all.
        for number, parts in enumerate(zip(*(f.unsafe_split(size) for f in fields), strict=True)):
            if follows and store.data.has_changed():
                left = iter([(indices[start + number * size :], size)])
                yield from map(steps, gather(view, store, left))
                return
            yield compose_tfms(layout.arrange(list(parts)), rest, split_idx=steps.split_idx)


def _images_scaled_by(step: Any, table: Table) -> list[int] | None:
    """The fields that `step` divides, if it is `IntToFloatTensor` and does nothing else."""
    if type(step) is not IntToFloatTensor or step.split_idx is not None:
        return None
    batch = table.batch_layout.arrange(table.take(table.place(torch.arange(0, device="cpu"))))
    if type(batch) is not tuple:
        return None
    images = [place for place, field in enumerate(batch) if isinstance(field, TensorImage)]
    others = sum(type(field) in _NOT_SCALED for field in batch)
    return images if len(images) + others == len(batch) else None


def as_frame(batch: tuple[torch.Tensor, ...], table: Any) -> Any:
    """What `ReadTabBatch` reads of a slice of `table`. It stays in the pipeline, to decode."""
    names = ("cats", "conts", "targ") if table.with_cont else ("cats", "targ")
    fields = {"targ": torch.empty(0, device="cpu"), **dict(zip(names, batch, strict=False))}
    shared = {name: getattr(table, name) for name in ("with_cont", "y_names", "items")}
    return SimpleNamespace(**fields, **shared, device=None)

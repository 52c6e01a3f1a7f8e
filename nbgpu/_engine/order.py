"""The indices of an epoch's batches, drawn from the random streams as a DataLoader would."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from nbgpu._errors import NbgpuError
from nbgpu._items.rng import draw_seed

Order = Iterator[tuple[torch.Tensor, int]]  # runs of indices, each with the size of its batches

# Samplers that are known to end and to ignore what happens during the epoch.
_PLAIN = (
    data.DistributedSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    list,
    range,
)


def epoch_order(sampler: Any, batches: Iterator[Any], ahead: int) -> Order:
    """The indices that `batches`, a new pass over a batch sampler, would give.

    Each draw is made when it would be by a loader whose workers are given `ahead` batches in
    advance, so a pass that is dropped leaves the generators as the plain loader does.
    """
    order = _at_once(sampler, ahead) if _is_plain(sampler) else _one_by_one(batches, ahead)
    # With workers it starts to draw now, and else when the first batch is asked for.
    return itertools.chain([*itertools.islice(order, 1 if ahead else 0)], order)


def in_batches(order: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    return iter(order.split(size) if len(order) else ())


def as_indices(indices: Any) -> torch.Tensor:
    values = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise NbgpuError(
            f"Preloaded data is indexed by whole numbers, not by {values.flat[0]!r} and the "
            "like. Use a sampler that yields positions from 0 to len(dataset) - 1."
        )
    return torch.from_numpy(values.astype(np.int64))


def permutation(length: int, generator: torch.Generator) -> torch.Tensor:
    """The numbers below `length` in a random order, on the host wherever the generator is."""
    return torch.randperm(length, generator=generator, device=generator.device).cpu()


def _is_plain(batches: Any) -> bool:
    """Whether its indices are all decided by the time that it gives the first."""
    if type(batches) is not data.BatchSampler:
        return False
    sampler = batches.sampler
    if type(sampler) is data.RandomSampler:
        return sampler.generator is None or _is_a_shuffle(sampler)
    return type(sampler) in _PLAIN


def _is_a_shuffle(sampler: Any) -> bool:
    is_random = type(sampler) is data.RandomSampler and not sampler.replacement
    return is_random and len(sampler) == len(sampler.data_source)


def _at_once(batches: Any, ahead: int) -> Order:
    sampler, size, is_shuffle = batches.sampler, batches.batch_size, _is_a_shuffle(batches.sampler)
    if is_shuffle:
        generator = sampler.generator or torch.Generator().manual_seed(draw_seed())
        order = permutation(len(sampler.data_source), generator)
    elif type(sampler) is data.SequentialSampler:
        order = torch.arange(len(sampler), device="cpu")
    else:
        order = as_indices(list(sampler))
    length, start = len(order), 0
    if is_shuffle and sampler.generator:  # as it runs out, it draws a second shuffle and drops it
        if length // size >= ahead:
            start = (length // size - ahead) * size
            yield order[:start], size
        permutation(length, sampler.generator)
    yield order[start : length - length % size if batches.drop_last else length], size


def _one_by_one(batches: Iterator[Any], ahead: int) -> Order:
    served, asked = itertools.tee(batches)
    deque(itertools.islice(asked, ahead), maxlen=0)
    yield as_indices([]), 1  # an empty run, so that starting draws no further than that
    for indices in map(as_indices, served):
        next(asked, None)
        yield indices, len(indices)

"""The indices of an epoch's batches, drawn from the random streams as a DataLoader would."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from nbgpu._errors import NbgpuError
from nbgpu._items.rng import draw_seed

# Samplers that are known to end and to ignore what happens during the epoch.
_PLAIN = (
    data.DistributedSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    list,
    range,
)


def whole_epoch(batches: Any) -> torch.Tensor | None:
    """Every index that a plain `BatchSampler` would give; None for anything else."""
    if type(batches) is not data.BatchSampler:
        return None
    sampler: Any = batches.sampler
    if type(sampler) is data.SequentialSampler:
        order = torch.arange(len(sampler), device="cpu")
    elif type(sampler) is data.RandomSampler and _is_a_shuffle(sampler):
        order = _shuffle(len(sampler), sampler.generator)
    elif type(sampler) in _PLAIN:
        order = as_indices(list(sampler))
    else:
        return None
    return order[: len(order) - len(order) % batches.batch_size] if batches.drop_last else order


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


def _is_a_shuffle(sampler: data.RandomSampler) -> bool:
    return not sampler.replacement and len(sampler) == len(sampler.data_source)


def _shuffle(length: int, generator: torch.Generator | None) -> torch.Tensor:
    if generator is None:
        return permutation(length, torch.Generator().manual_seed(draw_seed()))
    order = permutation(length, generator)
    permutation(length, generator)  # RandomSampler draws a second one, and drops it
    return order

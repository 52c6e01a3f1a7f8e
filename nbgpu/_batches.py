"""Walking nested batches."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch


def arrays_in(batch: Any) -> Iterator[torch.Tensor | np.ndarray[Any, Any]]:
    """Every tensor and array in a batch, depth first."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        yield batch
    elif isinstance(batch, tuple | list):
        for part in batch:
            yield from arrays_in(part)
    elif isinstance(batch, Mapping):
        for part in batch.values():
            yield from arrays_in(part)
    elif dataclasses.is_dataclass(batch):
        for field in dataclasses.fields(batch):
            yield from arrays_in(getattr(batch, field.name))

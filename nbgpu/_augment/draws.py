"""Random parameters, drawn on the host from torch's global generator.

The host must know them, to decide which images get which work without waiting for the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

Array = np.ndarray[Any, Any]
Range = tuple[float, float]
Shape = int | tuple[int, ...]

_generator = ContextVar[torch.Generator | None]("generator", default=None)


def generator() -> torch.Generator | None:
    """What to pass to torch's own random functions. None stands for the device's global one."""
    return _generator.get()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """This thread's draws in the block, which must be on the CPU, come from a new generator."""
    token = _generator.set(torch.Generator().manual_seed(seed))
    try:
        yield
    finally:
        _generator.reset(token)


def uniform(low: ArrayLike, high: ArrayLike, shape: Shape) -> Array:
    unit = torch.rand(shape, dtype=torch.float64, device="cpu", generator=generator()).numpy()
    return np.asarray(np.add(low, unit * np.subtract(high, low)))


def normal(mean: ArrayLike, deviation: ArrayLike, shape: Shape) -> Array:
    unit = torch.randn(shape, dtype=torch.float64, device="cpu", generator=generator()).numpy()
    return np.asarray(np.add(mean, unit * np.asarray(deviation)))


def integers(low: ArrayLike, high: ArrayLike, shape: Shape) -> Array:
    """From `low` up to but not including `high`, which may differ for each image."""
    if np.ptp(low) or np.ptp(high):
        return np.floor(uniform(low, high, shape)).astype(np.int64)
    size = (shape,) if isinstance(shape, int) else shape
    bounds = int(np.min(low)), int(np.min(high))
    return torch.randint(*bounds, size, device="cpu", generator=generator()).numpy()


def chance(p: ArrayLike, shape: Shape) -> Array:
    unit = torch.rand(shape, dtype=torch.float32, device="cpu", generator=generator()).numpy()
    return np.asarray(unit < np.asarray(p))


def choice(weights: ArrayLike, shape: Shape) -> Array:
    """Indices into `weights`, each as likely as its weight."""
    bounds = np.cumsum(weights)
    return np.searchsorted(bounds, uniform(0, bounds[-1], shape), side="right")

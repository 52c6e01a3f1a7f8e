"""Random parameters, drawn on the host from torch's global generator.

The host must know them, to decide which images get which work without waiting for the device.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

Array = np.ndarray[Any, Any]
Range = tuple[float, float]
Shape = int | tuple[int, ...]


def uniform(low: ArrayLike, high: ArrayLike, shape: Shape) -> Array:
    unit = torch.rand(shape, dtype=torch.float64, device="cpu").numpy()
    return np.asarray(np.add(low, unit * np.subtract(high, low)))


def normal(mean: ArrayLike, deviation: ArrayLike, shape: Shape) -> Array:
    unit = torch.randn(shape, dtype=torch.float64, device="cpu").numpy()
    return np.asarray(np.add(mean, unit * np.asarray(deviation)))


def integers(low: ArrayLike, high: ArrayLike, shape: Shape) -> Array:
    """From `low` up to but not including `high`, which may differ for each image."""
    if np.ptp(low) or np.ptp(high):
        return np.floor(uniform(low, high, shape)).astype(np.int64)
    size = (shape,) if isinstance(shape, int) else shape
    return torch.randint(int(np.min(low)), int(np.min(high)), size, device="cpu").numpy()


def chance(p: ArrayLike, shape: Shape) -> Array:
    return np.asarray(torch.rand(shape, dtype=torch.float32, device="cpu").numpy() < np.asarray(p))


def choice(weights: ArrayLike, shape: Shape) -> Array:
    """Indices into `weights`, each as likely as its weight."""
    bounds = np.cumsum(weights)
    return np.searchsorted(bounds, uniform(0, bounds[-1], shape), side="right")

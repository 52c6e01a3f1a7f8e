"""Kernels on images, (B, C, H, W), whose quickest form differs between a CPU and a GPU.

A GPU is quickest with the fewest launches. On a CPU, some of torch's kernels are not vectorized.
"""

from collections.abc import Sequence

import numpy as np
import torch

from nbgpu._augment.tensors import beside, constant
from nbgpu._compact import OnDevice


def table_entries(pixels: torch.Tensor, channels: int) -> torch.Tensor:
    """Each byte's place in lookup tables of (B, channels, 256), as int32."""
    starts = 256 * np.arange(len(pixels) * channels, dtype=np.int32).reshape(-1, channels, 1, 1)
    add = pixels.int().add_ if pixels.is_cpu else pixels.add  # a CPU vectorizes only equal dtypes
    return add(beside(pixels, starts))


def extremes(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pixel's lowest and highest channel."""
    if values.is_cpu:
        return values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    return torch.aminmax(values, dim=1, keepdim=True)


def look_up(table: OnDevice, places: torch.Tensor) -> torch.Tensor:
    """(B, C, H, W), from a table of C rows and one plane of places in each row."""
    rows, flat = table(places.device), places.int().view(-1)
    if places.is_cpu:
        found = rows.new_empty(len(rows), len(flat))
        for row, plane in zip(rows, found, strict=True):
            torch.index_select(row, 0, flat, out=plane)
    else:
        found = rows.index_select(1, flat)
    return found.view(len(rows), len(places), *places.shape[2:]).transpose(0, 1)


class WeightedSum:
    """A weighted sum of each pixel's three channels.

    It is not a matrix product, which autocast and TF32 would blur.
    """

    def __init__(self, weights: Sequence[float], offset: float = 0) -> None:
        self._weights, self._offset = weights, offset
        self._terms = constant(np.reshape([weights, [offset, 0, 0]], (2, 3, 1, 1)))

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self.chained(values) if values.is_cpu else self.summed(values)

    def chained(self, values: torch.Tensor) -> torch.Tensor:
        red, green, blue = values.split_with_sizes((1, 1, 1), dim=1)
        total = torch.rsub(red, float(self._offset), alpha=-self._weights[0])
        return total.add_(green, alpha=self._weights[1]).add_(blue, alpha=self._weights[2])

    def summed(self, values: torch.Tensor) -> torch.Tensor:
        weights, offset = self._terms(values.device)
        terms = torch.addcmul(offset, values, weights) if self._offset else values * weights
        return terms.sum(1, keepdim=True)

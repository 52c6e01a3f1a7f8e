"""A batch as a CUDA graph sees it: the form that selects the graph, and the memory it reads."""

from collections.abc import Hashable
from typing import Any

import torch

from nbgpu._batches import copied, flatten, is_dense
from nbgpu._steps.tuning.replays import NotCapturable


def form_of(batch: Any) -> Hashable:
    """A batch's nesting, shapes, dtypes and plain values; None if it holds any other object."""
    leaves, structure = flatten(batch)
    form: list[object] = [structure]
    for leaf in leaves:
        if is_dense(leaf):
            form.append((leaf.shape, leaf.dtype))
        elif leaf is None or isinstance(leaf, int | float | str):
            form.append((type(leaf), leaf))
        else:
            return None
    return tuple(form)


def graph_key(batch: Any, device: torch.device) -> Hashable:
    """What selects a graph: the batch's form, and the modes that the step runs under."""
    form = form_of(batch)
    half = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return (form, half) if form and torch.is_grad_enabled() else None


class Inputs:
    """The memory from which a graph reads its batch."""

    def __init__(self, placed: Any, device: torch.device) -> None:
        self.batch = copied(placed)
        leaves = flatten(self.batch)[0]
        self._tensors = [(place, leaf) for place, leaf in enumerate(leaves) if is_dense(leaf)]
        if any(tensor.device != device or tensor.requires_grad for _, tensor in self._tensors):
            raise NotCapturable("part of the batch stays on the CPU, or needs a gradient")

    def fill(self, batch: Any) -> None:
        leaves = flatten(batch)[0]
        for place, tensor in self._tensors:
            tensor.copy_(leaves[place], non_blocking=True)

"""Copying batches to a device without holding up its work."""

import functools
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch

from nbgpu._batches import Structure, arrays_in, flatten, unflatten


def send(batch: Any, device: torch.device | None) -> Any:
    """Pins and copies a batch's tensors, on a stream that runs beside the model's. Any thread."""
    if device is None or device.type != "cuda":
        return batch

    def copy(leaf: Any) -> Any:
        if not (_is_dense(leaf) and leaf.is_cpu):
            return leaf
        whole = (
            leaf.contiguous() if 0 in leaf.stride() else leaf
        )  # an expanded one cannot be pinned
        return whole.pin_memory().to(device, non_blocking=True)

    stream = _side_stream(device)
    with torch.cuda.stream(stream):
        batch = map_fields(copy, batch)
    # So any stream may read the copies, and a loader may write to its pinned buffers again.
    stream.synchronize()
    return batch


def receive(batch: Any, device: torch.device | None) -> Any:
    """Hands a batch that was sent to this thread's stream, and moves what `send` left behind."""
    if device is None:
        return batch
    if device.type == "cpu" and all(getattr(a, "is_cpu", True) for a in arrays_in(batch)):
        return batch

    def take(leaf: Any) -> Any:
        if _is_dense(leaf) and leaf.is_cuda and leaf.device == device:
            # Or its memory would go to the next copy once Python drops it, with kernels queued.
            leaf.record_stream(torch.cuda.current_stream(device))
            return leaf
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_fields(take, batch)


def map_fields(function: Callable[[Any], Any], batch: Any) -> Any:
    """Like `map_leaves`, but what knows how to move itself, as `PackedSequence` does, is a leaf."""
    leaves, structure = flatten(batch, _pruned(flatten(batch)[1]))
    return unflatten(structure, map(function, leaves))


def _pruned(node: Structure) -> Structure:
    if node is None or (hasattr(node.kind, "to") and not issubclass(node.kind, dict | UserDict)):
        return None
    return node._replace(children=tuple(map(_pruned, node.children)))


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good: the allocator keeps a pool per stream, which a new stream would strand."""
    return torch.cuda.Stream(device)

"""Copying batches to a device without holding up its work."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from nbgpu._batches import is_dense, is_on_host, map_fields
from nbgpu._machine.devices import guard_forks


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves tensors, and objects that know how to move, such as batches of graphs."""
    if device.type == "cpu" and is_on_host(batch):
        return batch
    return map_fields(functools.partial(_moved, device), batch)


def _moved(device: torch.device, leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        # A copy to the host that does not block would be read before it has arrived.
        return leaf.to(device, non_blocking=device.type == "cuda")
    return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf


def send(batch: Any, device: torch.device | None) -> Any:
    """Pins and copies a batch's tensors, on a stream that runs beside the model's. Any thread."""
    if device is None or device.type != "cuda":
        return batch

    def copy(leaf: Any) -> Any:
        if not (is_dense(leaf) and leaf.is_cpu):
            return leaf
        if 0 in leaf.stride():  # an expanded tensor cannot be pinned
            leaf = leaf.contiguous()
        return leaf.pin_memory().to(device, non_blocking=True)

    stream = _side_stream(device)
    # Pinning, and leaving a stream, make a context on the current card: it must be this one.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        batch = map_fields(copy, batch)
    # So any stream may read the copies, and a loader may write to its pinned buffers again.
    stream.synchronize()
    return batch


def receive(batch: Any, device: torch.device | None) -> Any:
    """Hands a batch that was sent to this thread's stream, and moves what `send` left behind."""
    if device is None or (device.type == "cpu" and is_on_host(batch)):
        return batch

    def take(leaf: Any) -> Any:
        if is_dense(leaf) and leaf.is_cuda:
            guard_forks()  # an unpickled loader, or fastai's `to`, has not resolved its device
            # Or its memory would go to the next copy once Python drops it, with kernels queued.
            leaf.record_stream(torch.cuda.current_stream(leaf.device))
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_fields(take, batch)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream, kept: the allocator reuses memory only within a stream."""
    return torch.cuda.Stream(device)


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a small tensor through pinned memory, so as not to wait for the model's kernels."""
    if device.type != "cuda":
        return values.to(device)
    with torch.cuda.device(device):
        return values.pin_memory().to(device, non_blocking=True)


def as_on_this_thread(job: Callable[[], Any]) -> Callable[[], Any]:
    """`job`, for another thread, with this one's grad mode, default device, card and stream."""
    grad, default = torch.is_grad_enabled(), torch.get_default_device()
    # Asking for the stream of a card that holds nothing would make a context there.
    is_in_use = torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 0
    stream = torch.cuda.current_stream() if is_in_use else None

    def run() -> Any:
        torch.set_grad_enabled(grad)
        if stream is not None:
            torch.cuda.set_stream(stream)
        with nullcontext() if default.type == "cpu" else default:  # it slows every call
            return job()

    return run

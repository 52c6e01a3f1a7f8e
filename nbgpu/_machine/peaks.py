"""The model's peak use of a GPU's memory: torch's own peak, less the data that we keep there."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nbgpu._machine.pages import in_huge_pages


def model_needs(device: torch.device) -> int:
    """The bytes that the model has been seen to take, beyond what it holds now."""
    card = _updated_card(device)
    return max(0, card.model_peak - (torch.cuda.memory_allocated(device) - card.data))


def empty_data(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor that counts as data, and not as the model's, for as long as it lives."""
    if device.type != "cuda":
        return in_huge_pages(torch.empty(shape, dtype=dtype, device=device))
    card = _updated_card(device)
    # Cut from a block that torch has cached for activations, it would leave them none that fits.
    torch.cuda.empty_cache()
    tensor = torch.empty(shape, dtype=dtype, device=device)
    card.data += tensor.nbytes
    weakref.finalize(tensor.untyped_storage(), card.forget, tensor.nbytes).atexit = False
    return tensor


@contextmanager
def left_out(device: torch.device) -> Iterator[None]:
    """Keeps trials, which take far more than training, out of the peak. It resets torch's."""
    if device.type != "cuda":
        yield
        return
    card = _updated_card(device)
    known = card.model_peak
    try:
        yield
    finally:
        torch.cuda.reset_peak_memory_stats(device)
        card.update()
        card.model_peak = known


class _Card:
    """One card's peak, less our data. It is updated just before each change of `data`."""

    def __init__(self, index: int) -> None:
        self.data = self.model_peak = 0
        self._index = index
        self._peak_bytes = self._peak_tensors = self._failures = 0

    def update(self) -> None:
        stats = torch.cuda.memory_stats(self._index)
        nbytes, tensors = stats["allocated_bytes.all.peak"], stats.get("allocation.all.peak", 0)
        # The bytes alone would hide a reset where our data has made up for the model's part.
        was_reset = nbytes < self._peak_bytes or tensors < self._peak_tensors
        if was_reset:
            self.model_peak = 0
        # What ran out of memory will not be run again as it was.
        has_failed = stats["num_ooms"] > self._failures
        if (was_reset or nbytes > self._peak_bytes) and not has_failed:
            self.model_peak = max(self.model_peak, nbytes - self.data)
        self._peak_bytes, self._peak_tensors, self._failures = nbytes, tensors, stats["num_ooms"]

    def forget(self, nbytes: int) -> None:
        if torch.cuda.is_initialized():  # not so in a forked worker
            self.update()
        self.data -= nbytes


_card_at = functools.cache(_Card)


def _updated_card(device: torch.device) -> _Card:
    card = _card_at(torch.cuda.current_device() if device.index is None else device.index)
    card.update()
    return card

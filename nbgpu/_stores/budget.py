"""The room for data on a device or in RAM: one rule, for every fix and for the verdict."""

import gc
import os
from dataclasses import dataclass

import torch

from nbgpu._errors import NbgpuError
from nbgpu._items.workers import rank_count
from nbgpu._machine import peaks
from nbgpu._machine.accelerator import card_count, is_cuda
from nbgpu._machine.devices import device_memory
from nbgpu._units import format_bytes

CPU = torch.device("cpu")

# Weights, gradients, optimizer state and activations are yet to be allocated when data is loaded.
_MODEL_SHARE = 0.3
_FRAGMENTATION = 1.1  # the allocator takes more than the tensors in it do
_BUFFER_SHARE = 0.05


@dataclass(frozen=True)
class Budget:
    """A pool of memory, in bytes, and how it is divided between the model and data."""

    free: int
    total: int
    model_needs: int = 0  # what it has been seen to take at its peak, beyond what it holds now
    ranks: int = 1  # that share the pool, each with data of its own

    @property
    def for_model(self) -> int:
        # The margin takes at most half of what is left, so that small data still fits.
        needs = min(round(self.model_needs * _FRAGMENTATION), (self.model_needs + self.free) // 2)
        return min(self.free, max(self._usual_share, needs))

    @property
    def room(self) -> int:
        """What one rank's data may take."""
        return (self.free - self.for_model) // self.ranks

    def account(self) -> str:
        """How `room` comes about, in words."""
        shared = f", divided among {self.ranks} ranks" if self.ranks > 1 else ""
        words = (
            f"room for {format_bytes(self.room)} ({format_bytes(self.free)} of "
            f"{format_bytes(self.total)} is free, less {format_bytes(self.for_model)} left for "
            f"the model{shared})."
        )
        if self.for_model > self._usual_share:
            words += (
                " The model's part follows the GPU's peak use so far. If that was another "
                "model's, run torch.cuda.reset_peak_memory_stats() and try again."
            )
        return words

    @property
    def _usual_share(self) -> int:
        """At most half of what is free: where little is, the model is probably there already."""
        return min(int(self.total * _MODEL_SHARE), self.free // 2)


def budget_on(device: torch.device) -> Budget:
    """The budget for new data on a device. Earlier data has taken its part already."""
    memory = device_memory(device)
    if is_cuda(device):
        return Budget(memory.free, memory.total, model_needs=peaks.model_needs(device))
    return Budget(memory.free, memory.total, ranks=_ranks_here())


def buffer_room(device: torch.device) -> int:
    """What each of two buffers may take, which are filled and emptied all through training.

    It goes by total memory so that a seeded run repeats, unless a GPU has less than that to spare.
    """
    budget = budget_on(device)
    share = int(budget.total * _BUFFER_SHARE)
    return min(share, budget.room // 2) if is_cuda(device) else share


def ensure_fits(nbytes: int, device: torch.device, what: str, way_out: str) -> None:
    """Refuses, with the numbers, unless `nbytes` more fit. `way_out` is a whole sentence."""
    if nbytes <= budget_on(device).room:
        return
    gc.collect()  # the last fold's data may be garbage already
    if nbytes > (budget := budget_on(device)).room:
        raise NbgpuError(
            f"{what[:1].upper()}{what[1:]} will not fit in {place_name(device)}: it needs "
            f"{format_bytes(nbytes)}, and there is {budget.account()} {way_out}"
        )


def place_name(device: torch.device) -> str:
    return "RAM" if device.type == "cpu" else str(device)


def ranks_per_machine(world_size: int, cards: int) -> int:
    """How many ranks share this machine.

    A job on GPUs has at most a rank for each card here, and the others on other machines.
    """
    return min(world_size, cards or world_size)


def _ranks_here() -> int:
    """The ranks on this machine. torchrun says how many; Lightning and `spawn` do not."""
    if (said := os.environ.get("LOCAL_WORLD_SIZE", "")).isdigit():
        return max(1, int(said))
    if (ranks := rank_count()) == 1:
        return 1
    return ranks_per_machine(ranks, card_count())

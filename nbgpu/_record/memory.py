"""The GPU's memory as a fix would find it, so that the verdict and the fix agree on the room."""

import torch

from nbgpu._feed.budget import budget_on
from nbgpu._record.recording import GpuMemory


def gpu_memory() -> GpuMemory | None:
    """Of the current card, or if that is unused of the fullest. It makes no context."""
    if not torch.cuda.is_initialized():
        return None
    index = torch.cuda.current_device()
    if not torch.cuda.memory_reserved(index):
        index = max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved)
    if not torch.cuda.memory_reserved(index):
        return None
    try:
        budget = budget_on(torch.device("cuda", index))
    except RuntimeError:  # the run has ended in an error that CUDA does not recover from
        return None
    return GpuMemory(budget.free, budget.total, budget.model_needs)

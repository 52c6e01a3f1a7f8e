"""Giving each card to a process of its own, which knows it as `cuda:0`."""

import gc
import os
from typing import Any

import torch

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def environments() -> list[dict[str, str]]:
    """For each card that this process may use, the variables that hide all others from a child."""
    count = torch.cuda.device_count()
    names = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else map(str, range(count))
    return [{_VISIBLE: name.strip()} for name in names if name.strip()][:count]


def make_room() -> None:
    """Gives back the memory that this process holds on the cards and does not use."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def is_other_card(value: object) -> bool:
    """Whether it is a device that a process with one card lacks."""
    return isinstance(value, torch.device) and value.type == "cuda" and bool(value.index)


def onto_own_card(storage: Any, location: str) -> Any:
    """A `map_location` that puts what was on any card on this process's, and moves nothing else."""
    return storage.cuda() if location.startswith("cuda") else None

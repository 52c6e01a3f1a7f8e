"""A card's memory after an allocation has failed, read without allocating or synchronizing."""

import re
from typing import NamedTuple

import torch

from nbgpu._machine.accelerator import card_in_use
from nbgpu._machine.devices import device_memory

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class CardMemory(NamedTuple):
    """A card's bytes, by who holds them. `allocated`, `cached` and `outside` do not overlap."""

    device: torch.device
    allocated: int  # to torch's tensors
    cached: int  # by torch, in blocks that no tensor has
    outside: int  # to other programs, and to CUDA itself
    total: int  # that this process may use
    freed: int  # of the allocated, by the error on its way up


def memory_at_failure(message: str) -> CardMemory | None:
    """The card that an error's `message` is about. None if this process has no part of it."""
    named = re.search(r"GPU (\d+) has a total capacity", message)
    is_ours = named and torch.cuda.is_initialized() and int(named[1]) < torch.cuda.device_count()
    device = torch.device("cuda", int(named[1])) if named and is_ours else card_in_use()
    if device is None:
        return None
    allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    try:
        space = device_memory(device)
    except RuntimeError:  # the failure has ruined the context
        return None
    outside = space.total - space.free - allocated
    # The error has freed temporaries on its way here, but torch's message still counts them.
    remaining, allocated = allocated, _size(r"{} is allocated by PyTorch", message) or allocated
    cached = _size(r"{} is reserved by PyTorch but", message)
    cached = reserved - allocated if cached is None else cached
    allocated = min(allocated, space.total - outside)
    cached = max(0, min(cached, space.total - outside - allocated))
    freed = max(0, allocated - remaining)
    return CardMemory(device, allocated, cached, outside, space.total, freed)


def bytes_wanted(message: str) -> int | None:
    """The size of the allocation that failed, if the message gives it."""
    return _size("Tried to allocate {}", message)


def _size(phrase: str, message: str) -> int | None:
    found = re.search(phrase.format(rf"(\d+\.?\d*) ({'|'.join(_UNITS)})"), message)
    return int(float(found[1]) * _UNITS[found[2]]) if found else None

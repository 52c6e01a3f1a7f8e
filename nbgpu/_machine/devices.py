"""Choosing and checking the device that data goes to. Unlike watching, this may start CUDA."""

import functools
import gc
import os
import threading
import warnings

import torch

from nbgpu._errors import NbgpuError, NbgpuWarning
from nbgpu._machine import host

DeviceLike = torch.device | str | int | None

_forking = threading.local()


def resolve_device(device: DeviceLike) -> torch.device:
    """The device asked for, checked; None means a usable CUDA device, else the CPU."""
    if device is None:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        try:
            return resolve_device("cuda")
        except NbgpuError as error:
            warnings.warn(f"{error} Using the CPU.", NbgpuWarning, stacklevel=3)
            return torch.device("cpu")
    try:
        # A real kernel launch: on a card that this build of torch lacks, is_available() is true.
        resolved = torch.ones(1, device=device).add_(1).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise NbgpuError(
            f"The device {device!r} cannot be used: {reason}. "
            "Run %gpu to see this machine's GPUs, or pass device='cpu'."
        ) from error
    if resolved.type == "cuda":
        guard_forks()
    return resolved


def device_memory(device: torch.device) -> host.Space:
    """A device's memory. Blocks that torch has cached but does not use count as free."""
    if device.type != "cuda":
        return host.ram()
    free, total = torch.cuda.mem_get_info(device)
    limit = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    within_reach = min(limit, free + torch.cuda.memory_reserved(device))
    return host.Space(limit - within_reach + torch.cuda.memory_allocated(device), limit)


@functools.cache
def guard_forks() -> None:
    """From now on, a forked process collects only garbage of its own making.

    Freeing an event, a pinned buffer or a tensor that two streams have used calls CUDA, which
    aborts a forked process. A worker would do so on collecting garbage that it has inherited, and
    fastai leaves every batch as garbage. See https://github.com/pytorch/pytorch/issues/50200.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_disown)


def _pause() -> None:
    """Pauses garbage collection, which other libraries' handlers could set off in the child."""
    _forking.was_collecting = gc.isenabled()
    gc.disable()


def _resume() -> None:
    if _forking.was_collecting:
        gc.enable()


def _disown() -> None:
    gc.freeze()
    _resume()

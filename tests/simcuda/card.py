"""Puts the simulated cards under torch, and reads and sets their state."""

import ctypes
import os
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.simcuda import build

_runtime = None
_sparse_operators = None


class Counts(ctypes.Structure):
    """What the cards were asked to do. A blocking copy is also a synchronization."""

    NAMES = "launches", "uploads", "upload_bytes", "downloads", "syncs"
    _fields_ = tuple((name, ctypes.c_long) for name in NAMES)

    def __repr__(self):
        return ", ".join(f"{name}={getattr(self, name)}" for name in self.NAMES)


class _Settings(ctypes.Structure):
    _fields_ = (("compute_values", ctypes.c_bool), ("throttle_reasons", ctypes.c_ulonglong))


def install():
    """Give this process the cards. It must not have imported torch yet."""
    global _runtime, _sparse_operators
    if is_installed():
        return
    if "torch" in sys.modules:
        raise RuntimeError("The simulated card must be installed before torch is imported.")
    libraries = build.libraries()
    # Global symbols that are loaded first win over those of the real libraries.
    _runtime = ctypes.CDLL(str(libraries.cuda), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(libraries.nvml))
    # NVRTC really compiles a few kernels, which must not end up in the user's cache.
    os.environ["PYTORCH_KERNEL_CACHE_PATH"] = str(libraries.cuda.parent)

    import torch

    ctypes.CDLL(str(libraries.operators)).sim_replace_operators()
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    _sparse_operators = torch.library.Library("aten", "IMPL")
    _sparse_operators.impl("_to_dense", _to_dense, "SparseCUDA")


def is_installed():
    return _runtime is not None


def offer_to_children():
    """Have every Python that this process starts install cards of its own."""
    here = Path(__file__).parent
    folders = str(here / "site"), str(here.parents[1]), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


@contextmanager
def counts():
    """Gives a `Counts` that holds, after the block, what all threads asked for in it."""
    totals = Counts.in_dll(_runtime, "sim_counts")
    before, during = Counts.from_buffer_copy(totals), Counts()
    yield during
    for name in Counts.NAMES:
        setattr(during, name, getattr(totals, name) - getattr(before, name))


@contextmanager
def settings(*, compute_values=True, throttle_reasons=0):
    """Change the cards for a block.

    Args:
        compute_values: If false, kernels only take their time, and tensors hold garbage. Then
            the CPU's arithmetic does not count as the host's time, as a verdict needs.
        throttle_reasons: The bits that NVML reports.
    """
    current = _Settings.in_dll(_runtime, "sim_settings")
    before = current.compute_values, current.throttle_reasons
    current.compute_values, current.throttle_reasons = compute_values, throttle_reasons
    try:
        yield
    finally:
        current.compute_values, current.throttle_reasons = before


def _to_dense(tensor, dtype=None, masked_grad=None):
    return tensor.cpu().to_dense(dtype).to(tensor.device)

"""The GPUs as torch sees them: their memory, their generators and the precisions they have."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

CUDA_STARTUP = "torch.cuda:_lazy_init"  # the function under which a process starts CUDA
GRAPH_REPLAY = "torch.cuda.graphs:replay"  # and that which launches a CUDA graph
TENSOR_CORES, NATIVE_BFLOAT16 = 7, 8  # the compute capabilities from which a card has these


class Cuda:
    """The `Device` of a watch, for the training thread. It never starts CUDA or makes a context."""

    def __init__(self) -> None:
        self.holding: list[str] = []
        self.allocating: list[str] = []
        self.allocated: int | None = None
        self._index: int | None = None
        self._earlier: dict[int, int] | None = None  # allocations, at the first look

    def refresh(self) -> None:
        cards = _usage()
        if self._earlier is None:
            self._earlier = {index: usage.allocations for index, usage in cards.items()}
        if not cards:
            return
        active = [i for i, usage in cards.items() if usage.allocations != self._earlier.get(i)]
        # An event on an unused card would create a context there, and take its memory.
        candidates, current = active or list(cards), torch.cuda.current_device()
        self._index = current if current in candidates else candidates[0]
        self.allocated = sum(usage.nbytes for usage in cards.values())
        uuids = {index: str(torch.cuda.get_device_properties(index).uuid) for index in cards}
        self.holding = list(uuids.values())
        self.allocating = [uuids[index] for index in active]

    def mark(self) -> torch.cuda.Event | None:
        if self._index is None:
            return None
        with torch.cuda.device(self._index):
            if torch.cuda.is_current_stream_capturing():
                return None
            # Not torch.Event: freeing one makes a context on the current card.
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._index))  # quicker given the index
        return event


class _Usage(NamedTuple):
    nbytes: int  # now
    allocations: int  # so far


def _usage() -> dict[int, _Usage]:
    """torch's use of each card on which it has ever allocated."""
    cards = {}
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        stats = torch.cuda.memory_stats_as_nested_dict(index)
        usage = _Usage(
            stats["allocated_bytes"]["all"]["current"], stats["allocation"]["all"]["allocated"]
        )
        if any(usage):
            cards[index] = usage
    return cards


def card_in_use() -> torch.device | None:
    """The current card, or if that is unused the fullest."""
    if not torch.cuda.is_initialized():
        return None
    index = torch.cuda.current_device()
    if not torch.cuda.memory_reserved(index):
        index = max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved)
    return torch.device("cuda", index) if torch.cuda.memory_reserved(index) else None


def other_gpu_in_use() -> bool | None:
    """Whether torch has tensors on an Apple or Intel GPU; None if it is not known to have one."""
    if torch.backends.mps.is_available():
        return torch.mps.current_allocated_memory() > 0
    return torch.xpu.memory_allocated() > 0 if torch.xpu.is_initialized() else None


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


# These are torch's own, for the packages that do not name CUDA.
card_count = torch.cuda.device_count
empty_cache = torch.cuda.empty_cache
allocated_bytes = torch.cuda.memory_allocated
peak_bytes = torch.cuda.max_memory_allocated
reset_peak = torch.cuda.reset_peak_memory_stats


def card_memory(device: torch.device) -> int:
    """A card's total bytes. Unlike asking what is free, this is quick enough for each batch."""
    return int(torch.cuda.get_device_properties(device).total_memory)


def release_memory(device: torch.device) -> None:
    """Gives the driver back what torch has cached on this device."""
    if is_cuda(device):
        empty_cache()


def synchronize() -> None:
    """Waits for the current card's work, if there is any."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class _MpsGenerator:
    """Apple's default generator, which torch offers only through functions."""

    get_state = staticmethod(torch.mps.get_rng_state)
    set_state = staticmethod(torch.mps.set_rng_state)
    manual_seed = staticmethod(torch.mps.manual_seed)


_MPS_GENERATOR = _MpsGenerator()


def default_generators() -> list[object]:
    """The GPUs' random generators, as far as they are there without starting CUDA."""
    if torch.cuda.is_initialized():
        return list(torch.cuda.default_generators)
    return [_MPS_GENERATOR] if torch.backends.mps.is_available() else []


def default_generator() -> torch.Generator:
    """The generator that a DataLoader draws from, which follows `torch.set_default_device`."""
    device = torch.get_default_device()
    if is_cuda(device):
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def autocast(dtype: torch.dtype, *, enabled: bool) -> torch.autocast:
    """Mixed precision on CUDA, if there is a card."""
    return torch.autocast("cuda", dtype, enabled=enabled and torch.cuda.is_available())


def half_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that a device has hardware for. Before Ampere, bfloat16 is only emulated."""
    if is_cuda(device):
        major, _ = torch.cuda.get_device_capability(device)
        half = torch.bfloat16 if major >= NATIVE_BFLOAT16 else torch.float16
        return half if major >= TENSOR_CORES else None
    has_bfloat16 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if device.type == "cpu" and has_bfloat16 else None


def uses_tf32(device: torch.device, *, cudnn: bool) -> bool:
    """Whether a model's products are rounded to TF32's ten bits, given whether it uses cuDNN."""
    if not has_tf32(device):
        return False
    # The older flags raise an error once these newer ones have been set.
    if hasattr(torch.backends.cudnn, "conv"):
        kernels = [torch.backends.cuda.matmul] + [torch.backends.cudnn.conv] * cudnn
        return any(each.fp32_precision == "tf32" for each in kernels)
    return torch.backends.cuda.matmul.allow_tf32 or (cudnn and torch.backends.cudnn.allow_tf32)


@contextmanager
def cudnn_benchmark() -> Iterator[None]:
    """Has cuDNN time its kernels, also for shapes that it has run. Only where TF32 plays no part.

    torch keeps its first choice for each shape, but keeps one for each value of `allow_tf32`.
    """
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.allow_tf32
    try:
        cudnn.benchmark, cudnn.allow_tf32 = True, not cudnn.allow_tf32
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = before


def has_tf32(device: torch.device) -> bool:
    """Whether a device has TF32, which came with the same cards as bfloat16."""
    return is_cuda(device) and torch.cuda.get_device_capability(device)[0] >= NATIVE_BFLOAT16


def cuda_version() -> str | None:
    return torch.version.cuda

"""NVIDIA cards as NVML reports them. Nothing here starts CUDA."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # on Linux, and on WSL

# The clock-event bits that slow real work. Idling and clocks set by an operator do not.
THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "power brake",
}


@dataclass
class Gpu:
    """One card over a run. `utilization` and `throttled` are shares of its time.

    A power cap is among the `throttle_reasons`, but does not count as being `throttled`.
    """

    index: int  # NVML's, which need not be torch's
    name: str
    uuid: str = ""
    used: bool = False
    utilization: float | None = None
    memory_peak: int | None = None
    memory_total: int | None = None
    throttled: float | None = None
    throttle_reasons: list[str] = field(default_factory=list)
    capability: float | None = None
    visible: bool = True
    problem: str | None = None


@dataclass(frozen=True)
class Reading:
    """One look at a card. A metric that NVML refuses is None."""

    utilization: float | None
    memory: int | None
    throttle_reasons: list[str] | None


class Nvml:
    """A connection to the driver. With none, `cards` is empty and `absence` says why."""

    def __init__(self) -> None:
        self.cards: list[Gpu] = []
        self.absence: str | None = None
        self._handles: dict[int, Any] = {}
        self._nvml: Any = None
        try:
            import pynvml

            pynvml.nvmlInit()
        except Exception as error:
            self.absence = _why_absent(error)
            return
        self._nvml = pynvml
        for index in range(self._ask("nvmlDeviceGetCount") or 0):
            if (handle := self._ask("nvmlDeviceGetHandleByIndex", index)) is not None:
                self._handles[index] = handle
                self.cards.append(self._identify(index, handle))
        if not self.cards:
            self.absence = "the driver lists no GPU"

    def read(self, card: Gpu) -> Reading:
        handle = self._handles[card.index]
        memory = self._ask("nvmlDeviceGetMemoryInfo", handle)
        bits = self._ask("nvmlDeviceGetCurrentClocksEventReasons", handle)
        if bits is None:  # drivers before 535
            bits = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons", handle)
        reasons = sorted({name for bit, name in THROTTLE_REASONS.items() if bit & (bits or 0)})
        return Reading(
            utilization=self.utilization(card),
            memory=None if memory is None else int(memory.used),
            throttle_reasons=None if bits is None else reasons,
        )

    def utilization(self, card: Gpu) -> float | None:
        rates = self._ask("nvmlDeviceGetUtilizationRates", self._handles[card.index])
        return None if rates is None else float(rates.gpu / 100)

    def close(self) -> None:
        self._ask("nvmlShutdown")
        self._nvml = None

    def _identify(self, index: int, handle: Any) -> Gpu:
        uuid = self._ask("nvmlDeviceGetUUID", handle) or ""
        memory = self._ask("nvmlDeviceGetMemoryInfo", handle)
        capability = self._ask("nvmlDeviceGetCudaComputeCapability", handle)
        return Gpu(
            index=index,
            name=self._ask("nvmlDeviceGetName", handle) or "GPU",
            uuid=uuid,
            memory_total=None if memory is None else int(memory.total),
            capability=capability and capability[0] + capability[1] / 10,
            visible=_visible(index, uuid),
            problem=_problem(capability),
        )

    def _ask(self, function: str, *arguments: Any) -> Any:
        """Calls one of NVML's functions. None if the driver lacks it or refuses."""
        if (call := getattr(self._nvml, function, None)) is None:
            return None
        try:
            return call(*arguments)
        except self._nvml.NVMLError:
            return None


def harmful(throttle_reasons: list[str]) -> list[str]:
    """The reasons that are faults. A card in a data centre sits at its power cap when full."""
    return [reason for reason in throttle_reasons if reason != "power cap"]


def _why_absent(error: Exception) -> str:
    if isinstance(error, ImportError):  # Kaggle's CPU image has neither pynvml nor a driver
        if any(path.exists() for path in DRIVER_FILES):
            return "the GPU cannot be read without NVML's bindings: pip install nvidia-ml-py"
    elif not re.search("LibraryNotFound|DriverNotLoaded", type(error).__name__):
        return f"NVML failed: {error}"
    return "no NVIDIA driver"


def _visible(index: int, uuid: str) -> bool:
    """Whether CUDA_VISIBLE_DEVICES lets this process use the card."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return True
    for entry in map(str.strip, setting.split(",")):
        if not entry or entry.startswith("-"):  # CUDA stops reading here
            break
        if entry == str(index) or entry.startswith("MIG-") or uuid.startswith(entry):
            return True
    return False


def _problem(capability: tuple[int, int] | None) -> str | None:
    """Why this build of torch cannot run on a card, if it cannot."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a CPU build"
    # get_arch_list() would call is_available(), after which a forked child cannot use CUDA.
    flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", flags)]
    if capability is None or not built:
        return None
    major, minor = capability
    for kind, number in built:
        # Machine code runs within its major version; PTX ("compute") on anything newer.
        if number <= major * 10 + minor and (kind == "compute" or number // 10 == major):
            return None
    return f"torch {torch.__version__} has no kernels for compute capability {major}.{minor}"

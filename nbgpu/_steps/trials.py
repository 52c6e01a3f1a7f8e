"""The speed and memory of a step at one batch size."""

import gc
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil
import torch

from nbgpu._machine import accelerator
from nbgpu._machine.poller import Poller
from nbgpu._machine.uploads import to_device

_SECONDS, _STEPS = 0.15, 3  # the least that a size is timed for
_OUT_OF_MEMORY = re.compile(
    # cuDNN says the last of a size for which it finds no room or no kernel.
    r"out of memory|can't allocate memory|ALLOC_FAILED|CUDNN_STATUS_NOT_SUPPORTED",
    re.IGNORECASE,
)
# These also come of a fault in the model, so they are a limit only once a smaller size has run.
_NO_KERNEL = re.compile(
    r"unable to find an engine|unable to find a valid cuDNN algorithm|invalid configuration"
    r"|32.?Bit.?Index|CUBLAS_STATUS_NOT_SUPPORTED",
    re.IGNORECASE,
)


class Trial(NamedTuple):
    """One size's speed and peak memory in bytes. Both are None if it ran out of memory."""

    batch_size: int
    samples_per_second: float | None
    memory: int | None


def is_out_of_memory(error: Exception) -> bool:
    is_named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_named or bool(_OUT_OF_MEMORY.search(str(error)))


class StepTimer:
    """Times a step at given batch sizes. `host_peaks` has each trial's most RAM, on a GPU too."""

    def __init__(
        self, step: Callable[[Any], None], make: Callable[[int], Any], device: torch.device
    ) -> None:
        self._step, self._make, self.device = step, make, device
        self.host_peaks: list[int] = []
        self.lacked_kernel = self._has_run = False

    def run(self, size: int) -> Trial:
        try:
            trial = self._measure(size)
        except (MemoryError, RuntimeError) as error:
            if self._has_run and _NO_KERNEL.search(str(error)):
                self.lacked_kernel = True
            elif not is_out_of_memory(error):
                raise
        else:
            self._has_run = True
            return trial
        gc.collect()  # out here, where no traceback holds the step's tensors
        return Trial(size, None, None)

    def _measure(self, size: int) -> Trial:
        is_cuda = accelerator.is_cuda(self.device)
        accelerator.empty_cache()
        with self._watching_ram():
            self._timed(size)  # also the warm-up
        if is_cuda:  # only now: cuDNN's search for a kernel borrows far more than a step needs
            accelerator.reset_peak(self.device)
        times: list[float] = []
        started = time.perf_counter()
        while len(times) < _STEPS or time.perf_counter() - started < _SECONDS:
            times.append(self._timed(size))
            if sum(times) > 1:
                break
        memory = accelerator.peak_bytes(self.device) if is_cuda else self.host_peaks[-1]
        return Trial(size, size / min(times), memory)  # noise only ever adds time

    def _timed(self, size: int) -> float:
        batch = to_device(self._make(size), self.device)
        started = self._clock()
        self._step(batch)
        return self._clock() - started

    def _clock(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    @contextmanager
    def _watching_ram(self) -> Iterator[None]:
        """Adds the block's peak RAM to `host_peaks`. torch keeps none, so a thread looks on."""
        process = psutil.Process()
        seen = [process.memory_info().rss]
        poller = Poller(lambda: seen.append(process.memory_info().rss), lambda: 0.002)
        try:
            poller.start()
            yield
        finally:
            poller.stop()
            self.host_peaks.append(max(*seen, process.memory_info().rss))

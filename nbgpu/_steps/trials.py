"""Trying a training step at different batch sizes: its speed and its memory."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from nbgpu._machine import accelerator
from nbgpu._machine.poller import Poller
from nbgpu._machine.uploads import to_device
from nbgpu._steps.losses import Guess, Way, first_fit
from nbgpu._tryout import Failure, Tryout, is_out_of_memory, timed

_SECONDS, _STEPS = 0.15, 3  # the least that a size is timed for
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


class StepTimer:
    """Times a step at given batch sizes. `host_peaks` has each trial's most RAM, on a GPU too."""

    def __init__(
        self,
        step: Callable[[Any], None],
        make: Callable[[int], Any],
        device: torch.device,
        tryout: Tryout,
    ) -> None:
        self._step, self._make, self.device, self.tryout = step, make, device, tryout
        self.host_peaks: list[int] = []
        self.lacked_kernel = self._has_run = False

    def run(self, size: int) -> Trial:
        trial = self.tryout.attempt(f"{size} samples", partial(self._measure, size), self._is_limit)
        if isinstance(trial, Failure):
            self.lacked_kernel |= not trial.is_out_of_memory
            return Trial(size, None, None)
        self._has_run = True
        return trial

    def _is_limit(self, error: Exception) -> bool:
        lacks_kernel = self._has_run and bool(_NO_KERNEL.search(str(error)))
        is_torchs = isinstance(error, MemoryError | RuntimeError)
        return is_torchs and (lacks_kernel or is_out_of_memory(error))

    def _measure(self, size: int) -> Trial:
        is_cuda = accelerator.is_cuda(self.device)
        accelerator.empty_cache()
        with self._watching_ram():
            self._timed(size)  # also the warm-up
        if is_cuda:  # only now: cuDNN's search for a kernel borrows far more than a step needs
            accelerator.reset_peak(self.device)
        times: list[float] = []
        until = self.tryout.seconds_left - _SECONDS
        while len(times) < _STEPS or self.tryout.seconds_left > until:
            times.append(self._timed(size))
            if sum(times) > 1:
                break
        memory = accelerator.peak_bytes(self.device) if is_cuda else self.host_peaks[-1]
        return Trial(size, size / min(times), memory)  # noise only ever adds time

    def _timed(self, size: int) -> float:
        batch = to_device(self._make(size), self.device)
        return timed(partial(self._step, batch), self.device)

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


class TrialStep:
    """Forward, backward and an update by Adam, whose state is as large as any usual optimizer's."""

    def __init__(self, model: nn.Module, guesses: list[Guess]) -> None:
        self._model, self._guesses = model, guesses
        self._way: Way | None = None
        self._optimizer: torch.optim.Optimizer | None = None

    def __call__(self, batch: Any) -> None:
        try:
            self._loss(batch).backward()
            if self._optimizer is None:  # only now are lazy weights there
                grads = ((weight, weight.grad) for weight in self._model.parameters())
                dense = [w for w, grad in grads if grad is not None and not grad.is_sparse]
                self._optimizer = torch.optim.Adam([{"params": dense}], lr=0.0)
            self._optimizer.step()
        except BaseException:
            self._optimizer = None  # its state may be half made
            raise
        finally:
            self._model.zero_grad()

    def _loss(self, batch: Any) -> Any:
        if self._way:
            return self._way.run(self._model, batch)
        self._way, loss = first_fit(self._guesses, self._model, batch)
        return loss

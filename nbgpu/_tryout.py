"""Timed trials that leave no trace, for `tune`, `tune_step` and `find_batch_size`."""

import gc
import numbers
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch

from nbgpu._errors import NbgpuError
from nbgpu._items.rng import quietly
from nbgpu._one_off import Progress

Result = TypeVar("Result")

_OUT_OF_MEMORY = re.compile(
    # cuDNN says the last of a size for which it finds no room or no kernel.
    r"out of memory|can't allocate memory|ALLOC_FAILED|CUDNN_STATUS_NOT_SUPPORTED",
    re.IGNORECASE,
)


class Failure(NamedTuple):
    """A trial's error, without the traceback that would keep its tensors alive."""

    kind: str
    message: str
    is_out_of_memory: bool


class Tryout:
    """A series of trials within a budget of seconds."""

    def __init__(self, seconds: float, bar: Progress) -> None:
        self.seconds, self._bar = seconds, bar
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()

    @property
    def seconds_left(self) -> float:
        return self.seconds - (time.perf_counter() - self._started)

    def attempt(
        self, label: str, trial: Callable[[], Result], survives: Callable[[Exception], bool]
    ) -> Result | Failure:
        """Runs one trial. An error that the tryout `survives` is its result; others are raised."""
        self._bar.set_description_str(f"trying {label}")
        try:
            return trial()
        except Exception as error:
            if not survives(error):
                raise
            failure = Failure(type(error).__name__, first_line(error), is_out_of_memory(error))
        finally:
            if not self._bar.disable:
                self._bar.update(self.seconds - max(0.0, self.seconds_left) - self._bar.n)
        gc.collect()  # out here, where no traceback holds the trial's tensors
        return failure


def check_seconds(seconds: object) -> None:
    if not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise NbgpuError(f"seconds={seconds!r} leaves no time to try. Pass a positive number.")


@contextmanager
def tryout(seconds: float, used: object, *, shows_progress: bool) -> Iterator[Tryout]:
    """A tryout that no watch counts. Its draws are taken back, from `used`'s generators too."""
    layout = "Tuning {bar} {desc}"
    bar = Progress(total=seconds, disable=not shows_progress, leave=False, bar_format=layout)
    with quietly(used), bar:
        yield Tryout(seconds, bar)
        bar.n = seconds  # a notebook keeps an unfinished bar, in red


def timed(work: Callable[[], object], device: torch.device) -> float:
    """The seconds until the device has done all that `work` asks of it."""
    started = _clock(device)
    work()
    return _clock(device) - started


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def is_out_of_memory(error: Exception) -> bool:
    """Whether the GPU or the host ran out of memory."""
    is_named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_named or bool(_OUT_OF_MEMORY.search(str(error)))


def first_line(error: Exception) -> str:
    """The start of an error's message, to quote within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")

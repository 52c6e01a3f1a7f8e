"""`nbgpu.find_batch_size`."""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from nbgpu._adapters.registry import fastai
from nbgpu._errors import NbgpuError, is_count
from nbgpu._machine import accelerator, host
from nbgpu._machine.devices import device_memory
from nbgpu._marks import IGNORED, marked
from nbgpu._steps.arguments import Training
from nbgpu._steps.batches import counted, resizer, training_loader
from nbgpu._steps.borrowing import borrowed, is_lazy, trial_training
from nbgpu._steps.losses import usual_guesses
from nbgpu._steps.trials import StepTimer, Trial, TrialStep
from nbgpu._tryout import tryout
from nbgpu._units import format_bytes, format_count, format_table

_PLAIN_LOOP = """\
    for group in found.groups(train_dl):
        for (x, y), share in group:
            (loss_fn(model(x), y) * share).backward()
        optimizer.step()
        optimizer.zero_grad()"""
LEVEL = 0.9  # this share of the best throughput is as good as the best
SPARE_SAMPLES = 1.25  # a size is safe if one this much larger fits,
GPU_SHARE = 0.85  # and it leaves the rest of the card's memory to fragmentation and validation
RAM_SHARE = 0.25  # of what is free: running out of RAM kills the kernel, and cannot be tried
SECONDS = {"cpu": 15.0, "gpu": 60.0}
LARGEST = 2**16 - 1  # some CUDA kernels take no more


@dataclass(frozen=True, repr=False)
class Found:
    """A batch size, of which each update takes `accumulation_steps` batches."""

    batch_size: int
    accumulation_steps: int
    trials: list[Trial]
    _own: int
    _note: str
    _is_fastai: bool

    def groups(self, loader: Any) -> Iterator[list[tuple[Any, float]]]:
        """An epoch's updates, each a list of `(batch, share)`: weigh a mean loss by its share."""
        group, samples = [], 0
        for batch, count in counted(training_loader(loader, "find_batch_size(...).groups")):
            group.append((batch, count))
            samples += count
            if samples >= self._update_size:
                yield [(batch, count / samples) for batch, count in group]
                group, samples = [], 0
        if group:
            yield [(batch, count / samples) for batch, count in group]

    def callback(self) -> Any:
        """fastai's `GradientAccumulation`, made to finish each epoch's short last group."""
        return fastai().accumulation(self._update_size)

    @property
    def _update_size(self) -> int:
        return self.batch_size * self.accumulation_steps

    def __repr__(self) -> str:
        rows = [["batch size", "samples/s", "memory", ""], *map(self._row, self.trials)]
        lines = [format_table(rows, ">>><"), self._note]
        lines.append(f"Use {'bs' if self._is_fastai else 'batch_size'}={self.batch_size}.")
        if self.accumulation_steps > 1:
            lines[-1] += (
                f" Accumulate {self.accumulation_steps} batches, for {self._update_size} samples "
                "in each update (`found` is this result):"
            )
            fit = "    learn.fit(epochs, cbs=found.callback())"
            lines.append(fit if self._is_fastai else _PLAIN_LOOP)
        lines.append("Batch size changes training: check the learning rate and the final score.")
        return "\n".join(lines)

    def _row(self, trial: Trial) -> list[str]:
        size, rate, memory = trial
        remarks = {"yours": self._own, "chosen": self.batch_size}
        figures = [format_count(rate), format_bytes(memory or 0)] if rate else ["out of memory", ""]
        return [str(size), *figures, ", ".join(word for word in remarks if remarks[word] == size)]


@marked(IGNORED)
def find_batch_size(
    model_or_learner: Any, loader: Any = None, loss_fn: Any = None, *, target: int | None = None
) -> Found:
    """Times training steps at growing batch sizes, and picks where throughput levels off.

    Weights, gradients, buffers, the optimizer and the random streams end up as they were.
    A different batch size changes training, so nothing is applied for you.

    Args:
        model_or_learner: A model on the device that it trains on, or a fastai `Learner`.
        loader: The training loader. A `Learner` has its own.
        loss_fn: `loss_fn(output, target)`, or `loss_fn(model, batch)` if its first parameter is
            named `model`. Not needed for a `Learner`, or a model that returns its loss.
        target: The samples wanted in each update, reached by gradient accumulation.

    Returns:
        `batch_size`, `accumulation_steps` and `trials`. It prints as a table.
    """
    model, loader, loss_fn, learner = Training.checked(
        model_or_learner, loader, loss_fn, "find_batch_size"
    )
    if not (target is None or is_count(target)):
        raise NbgpuError(f"target={target!r} cannot be a batch size. Pass a positive integer.")
    device = next(model.parameters()).device if learner is None else fastai().device_of(learner)
    seconds = SECONDS["gpu" if accelerator.is_cuda(device) else "cpu"]
    with tryout(seconds, None, shows_progress=False) as budget, trial_training(device):
        # Compiling anew for each size would take minutes.
        model, loss_fn = _shapeable(getattr(model, "_orig_mod", model)), _shapeable(loss_fn)
        make, own = resizer(loader)
        with borrowed(model, loss_fn):
            if learner is None:
                guesses = usual_guesses(make(2), loss_fn)
            else:
                guesses = fastai().losses(learner, model, loss_fn)
            timer = StepTimer(TrialStep(model, guesses), make, device, budget)
            trials, safe, note = _try_sizes(timer, _sizes_to_try(loader, own, target))
    rates = {t.batch_size: t.samples_per_second or 0.0 for t in safe}
    level = [size for size, rate in rates.items() if rate >= LEVEL * max(rates.values())]
    size = target if target and target in level else min(level)
    steps = math.ceil(target / size) if target else 1
    return Found(size, steps, trials, own, f"Measured on {device}; {note}.", learner is not None)


def _shapeable(module: Any) -> Any:
    """The module, or a copy if it is lazy: a first batch would shape it for good."""
    if not (isinstance(module, nn.Module) and is_lazy(module)):
        return module
    lazy = {id(b): type(b)() for b in module.buffers() if nn.parameter.is_lazy(b)}
    return copy.deepcopy(module, lazy)


def _sizes_to_try(loader: Any, own: int, target: int | None) -> list[int]:
    """Sizes that about double, from 2: BatchNorm cannot train on one sample."""
    limit = LARGEST
    with suppress(AttributeError, NotImplementedError, TypeError):
        limit = min(limit, len(loader) * own)
        limit = min(limit, len(loader.dataset))
    sizes = {min(2**power, limit) for power in range(1, limit.bit_length() + 1)}
    if target is None:
        return sorted(sizes | {min(max(own, 2), limit)})
    return sorted({_part_of(int(target), size) for size in sizes})


def _part_of(target: int, size: int) -> int:
    """The size, at most this one and over half of it, whose multiple comes closest to `target`."""
    return min(range(min(size, target), min(size, target) // 2, -1), key=lambda n: -target % n)


def _try_sizes(timer: StepTimer, sizes: list[int]) -> tuple[list[Trial], list[Trial], str]:
    """Every trial, those that leave a margin, and why no larger size was tried."""
    on_gpu = accelerator.is_cuda(timer.device)
    room = math.inf
    if on_gpu:
        room = device_memory(timer.device).free + accelerator.allocated_bytes(timer.device)
    trials = [timer.run(sizes[0])]
    timer.tryout.restart()  # the first step may have started CUDA
    note = "larger sizes exceed the data or the target"
    for size in sizes[1:]:
        if why := _why_stop(timer, trials, size):
            note = why
            break
        trials.append(timer.run(size))
    safe = [trial for trial in trials if trial.samples_per_second]
    if len(safe) < len(trials):
        note = "larger sizes run out of memory"
        note += ", or the GPU has no kernel for them" if timer.lacked_kernel else ""
        failed = trials[-1].batch_size
        larger = math.ceil(safe[-1].batch_size * SPARE_SAMPLES) if safe else 1
        if larger < failed:
            trials.insert(-1, timer.run(larger))
        fitted = [trial for trial in trials if trial.samples_per_second]
        if not fitted:
            raise NbgpuError(
                f"Even one sample runs out of memory on {timer.device}. Free what else is there, "
                "or use mixed precision, activation checkpointing, or a smaller model or input."
            )
        safe = [t for t in safe if t.batch_size * SPARE_SAMPLES <= fitted[-1].batch_size]
        safe = safe or fitted[:1]
    return trials, [t for t in safe if (t.memory or 0) <= GPU_SHARE * room] or safe[:1], note


def _why_stop(timer: StepTimer, trials: list[Trial], size: int) -> str | None:
    last, rate, _ = trials[-1]
    if rate is None:
        return "out of memory"
    rates = {trial.batch_size: trial.samples_per_second or 0.0 for trial in trials}
    far_smaller = [rate for earlier, rate in rates.items() if earlier * 4 <= last]
    if last >= 32 and max(far_smaller, default=0) >= LEVEL * max(rates.values()):
        return "throughput has levelled off"
    if 2 * size / rate > timer.tryout.seconds_left:
        return "larger sizes would take too long to try"
    grown = timer.host_peaks[-1] - timer.host_peaks[0]
    if grown * size / max(1, last - trials[0].batch_size) > RAM_SHARE * host.ram().free:
        return "larger sizes could exhaust the RAM"
    return None

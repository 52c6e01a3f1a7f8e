"""`nbgpu.find_batch_size`."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbgpu._adapters.registry import fastai, fastai_if_in_use
from nbgpu._errors import NbgpuError, is_count
from nbgpu._items.rng import Generators
from nbgpu._machine import accelerator, host, peaks
from nbgpu._machine.devices import device_memory
from nbgpu._marks import IGNORED, marked
from nbgpu._one_off import one_off
from nbgpu._steps.batches import counted, resizer, training_loader
from nbgpu._steps.trials import StepTimer, Trial, TrialStep, borrowed, usual_ways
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
    model: Any = model_or_learner
    is_learner = fastai_if_in_use() is not None and isinstance(model, fastai().learner_class)
    if is_learner:
        loader = model.dls if loader is None else loader
        model, loss_fn = model.model, model.loss_func if loss_fn is None else loss_fn
    _check(model, loader, loss_fn, target)
    loader = training_loader(loader, "find_batch_size")
    with ExitStack() as stack:
        for context in (one_off(), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        stack.callback(accelerator.empty_cache)
        stack.enter_context(Generators().preserved())
        make, own = resizer(loader)
        # Compiling anew for each size would take minutes.
        model = stack.enter_context(borrowed(getattr(model, "_orig_mod", model)))
        if isinstance(loss_fn, nn.Module):
            loss_fn = stack.enter_context(borrowed(loss_fn))
        if is_learner:
            ways = fastai().losses(model_or_learner, model, loss_fn)
        else:
            ways = usual_ways(make(2), loss_fn)
        if not model.training:
            model.train()
        timer = StepTimer(TrialStep(model, ways), make, next(model.parameters()).device)
        stack.enter_context(peaks.left_out(timer.device))
        trials, safe, note = _try_sizes(timer, _sizes_to_try(loader, own, target))
    rates = {t.batch_size: t.samples_per_second or 0.0 for t in safe}
    level = [size for size, rate in rates.items() if rate >= LEVEL * max(rates.values())]
    size = target if target and target in level else min(level)
    steps = math.ceil(target / size) if target else 1
    return Found(size, steps, trials, own, f"Measured on {timer.device}; {note}.", is_learner)


def _check(model: object, loader: object, loss_fn: object, target: object) -> None:
    if not isinstance(model, nn.Module):
        raise NbgpuError(f"This is a {type(model).__name__}. Pass an nn.Module or a Learner.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise NbgpuError(
            "Ranks would try different sizes and wait for each other. Call find_batch_size before "
            "wrapping the model in DistributedDataParallel, and use one size on every rank."
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise NbgpuError("This model has no weights to train. Unfreeze some with requires_grad_().")
    if loader is None:
        raise NbgpuError("A model needs batches. Call find_batch_size(model, train_dl, loss_fn).")
    if not (loss_fn is None or callable(loss_fn)):
        raise NbgpuError(f"loss_fn is a {type(loss_fn).__name__}. Pass a function or a module.")
    if not (target is None or is_count(target)):
        raise NbgpuError(f"target={target!r} is no number of samples. Pass a positive integer.")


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
    deadline = time.perf_counter() + SECONDS["gpu" if on_gpu else "cpu"]
    note = "larger sizes exceed the data or the target"
    for size in sizes[1:]:
        if why := _why_stop(timer, trials, size, deadline):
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


def _why_stop(timer: StepTimer, trials: list[Trial], size: int, deadline: float) -> str | None:
    last, rate, _ = trials[-1]
    if rate is None:
        return "out of memory"
    rates = {trial.batch_size: trial.samples_per_second or 0.0 for trial in trials}
    far_smaller = [rate for earlier, rate in rates.items() if earlier * 4 <= last]
    if last >= 32 and max(far_smaller, default=0) >= LEVEL * max(rates.values()):
        return "throughput has levelled off"
    if time.perf_counter() + 2 * size / rate > deadline:
        return "larger sizes would take too long to try"
    grown = timer.host_peaks[-1] - timer.host_peaks[0]
    if grown * size / max(1, last - trials[0].batch_size) > RAM_SHARE * host.ram().free:
        return "larger sizes could exhaust the RAM"
    return None

"""`nbgpu.find_batch_size`."""

import math
import time
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from nbgpu._errors import NbgpuError, is_count
from nbgpu._machine import accelerator, host, peaks
from nbgpu._machine.devices import device_memory
from nbgpu._marks import IGNORED, marked
from nbgpu._one_off import one_off
from nbgpu._sources.lookup import fastai_adapter, fastai_in_use
from nbgpu._sources.streams import Streams
from nbgpu._steps.batches import resizer, training_loader
from nbgpu._steps.found import Found
from nbgpu._steps.trials import Bench, Trial
from nbgpu._steps.workload import Step, borrowed, usual_ways

LEVEL = 0.9  # this share of the best throughput is as good as the best
SPARE_SAMPLES = 1.25  # a size is safe if one this much larger fits,
GPU_SHARE = 0.85  # and it leaves the rest of the card's memory to fragmentation and validation
RAM_SHARE = 0.25  # of what is free: running out of RAM kills the kernel, and cannot be tried
SECONDS = {"cpu": 15.0, "gpu": 60.0}
LARGEST = 2**16 - 1  # some CUDA kernels take no more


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
    is_learner = fastai_in_use() and fastai_adapter().steps.is_learner(model)
    if is_learner:
        loader = model.dls if loader is None else loader
        model, loss_fn = model.model, model.loss_func if loss_fn is None else loss_fn
    _check(model, loader, loss_fn, target)
    loader = training_loader(loader, "find_batch_size")
    with ExitStack() as stack:
        for context in (one_off(), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        stack.callback(accelerator.empty_cache)
        stack.enter_context(Streams().preserved())
        make, own = resizer(loader)
        # Compiling anew for each size would take minutes.
        model = stack.enter_context(borrowed(getattr(model, "_orig_mod", model)))
        if isinstance(loss_fn, nn.Module):
            loss_fn = stack.enter_context(borrowed(loss_fn))
        if is_learner:
            ways = fastai_adapter().steps.prepared(model_or_learner, model, loss_fn)
        else:
            ways = usual_ways(make(2), loss_fn)
        if not model.training:
            model.train()
        bench = Bench(Step(model, ways), make, next(model.parameters()).device)
        stack.enter_context(peaks.left_out(bench.device))
        trials, safe, note = _climb(bench, _ladder(loader, own, target))
    rates = {t.batch_size: t.samples_per_second or 0.0 for t in safe}
    level = [size for size, rate in rates.items() if rate >= LEVEL * max(rates.values())]
    size = target if target and target in level else min(level)
    steps = math.ceil(target / size) if target else 1
    return Found(size, steps, trials, own, f"Measured on {bench.device}; {note}.", is_learner)


def _check(model: Any, loader: Any, loss_fn: Any, target: Any) -> None:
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


def _ladder(loader: Any, own: int, target: int | None) -> list[int]:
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


def _climb(bench: Bench, sizes: list[int]) -> tuple[list[Trial], list[Trial], str]:
    """Every trial, those that leave a margin, and why no larger size was tried."""
    on_gpu = accelerator.is_cuda(bench.device)
    room = math.inf
    if on_gpu:
        room = device_memory(bench.device).free + accelerator.allocated_bytes(bench.device)
    trials = [bench.run(sizes[0])]
    deadline = time.perf_counter() + SECONDS["gpu" if on_gpu else "cpu"]
    note = "larger sizes exceed the data or the target"
    for size in sizes[1:]:
        if why := _why_stop(bench, trials, size, deadline):
            note = why
            break
        trials.append(bench.run(size))
    safe = [trial for trial in trials if trial.samples_per_second]
    if len(safe) < len(trials):
        note = "larger sizes run out of memory"
        note += ", or the GPU has no kernel for them" if bench.lacked_kernel else ""
        failed = trials[-1].batch_size
        larger = math.ceil(safe[-1].batch_size * SPARE_SAMPLES) if safe else 1
        if larger < failed:
            trials.insert(-1, bench.run(larger))
        fitted = [trial for trial in trials if trial.samples_per_second]
        if not fitted:
            raise NbgpuError(
                f"Even one sample runs out of memory on {bench.device}. Free what else is there, "
                "or use mixed precision, activation checkpointing, or a smaller model or input."
            )
        safe = [t for t in safe if t.batch_size * SPARE_SAMPLES <= fitted[-1].batch_size]
        safe = safe or fitted[:1]
    return trials, [t for t in safe if (t.memory or 0) <= GPU_SHARE * room] or safe[:1], note


def _why_stop(bench: Bench, trials: list[Trial], size: int, deadline: float) -> str | None:
    last, rate, _ = trials[-1]
    if rate is None:
        return "out of memory"
    rates = {trial.batch_size: trial.samples_per_second or 0.0 for trial in trials}
    far_smaller = [rate for earlier, rate in rates.items() if earlier * 4 <= last]
    if last >= 32 and max(far_smaller, default=0) >= LEVEL * max(rates.values()):
        return "throughput has levelled off"
    if time.perf_counter() + 2 * size / rate > deadline:
        return "larger sizes would take too long to try"
    grown = bench.host_peaks[-1] - bench.host_peaks[0]
    if grown * size / max(1, last - trials[0].batch_size) > RAM_SHARE * host.ram().free:
        return "larger sizes could exhaust the RAM"
    return None

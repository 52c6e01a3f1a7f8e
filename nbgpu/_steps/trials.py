"""Trying a training step on the user's model: its speed and memory, and undoing it."""

import copy
import gc
import inspect
import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from nbgpu._errors import NbgpuError
from nbgpu._machine import accelerator, host
from nbgpu._machine.poller import Poller
from nbgpu._machine.uploads import to_device
from nbgpu._units import format_bytes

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

Loss = Callable[[nn.Module, Any], Any]
_LABELS = {"label", "labels", "target", "targets", "y"}


class Trial(NamedTuple):
    """One size's speed and peak memory in bytes. Both are None if it ran out of memory."""

    batch_size: int
    samples_per_second: float | None
    memory: int | None


def _is_out_of_memory(error: Exception) -> bool:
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
            elif not _is_out_of_memory(error):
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


class TrialStep:
    """Forward, backward and an update by Adam, whose state is as large as any usual optimizer's."""

    def __init__(self, model: nn.Module, ways: list[Loss]) -> None:
        self._model, self._ways = model, ways
        self._way: Loss | None = None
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

    def _loss(self, batch: Any) -> torch.Tensor:
        """The batch's loss, by the first way of calling the model that fits it."""
        if self._way:
            return _loss_in(self._way(self._model, batch))
        errors: list[Exception] = []
        for way in self._ways:
            try:
                loss = _loss_in(way(self._model, batch))
            except Exception as error:
                is_misfit = isinstance(error, AttributeError | LookupError | TypeError)
                if _is_out_of_memory(error) or not (is_misfit or errors):  # the call was right
                    raise
                errors.append(error)
            else:
                self._way = way
                return loss
        raise NbgpuError(
            f"No loss came of this model and batch ({type(errors[0]).__name__}: {errors[0]}). Pass "
            "a loss_fn(output, target), or write the call out: loss_fn=lambda model, batch: ..."
        ) from errors[0]


def usual_ways(batch: Any, loss_fn: Callable[..., Any] | None) -> list[Loss]:
    """How training loops call a model on such a batch, the most usual first."""
    with suppress(TypeError, ValueError):  # built-in functions have no signature
        if loss_fn is not None and [*inspect.signature(loss_fn).parameters][:1] == ["model"]:
            return [loss_fn]
    calls: list[Loss] = [lambda model, b: model(b)]
    targets: list[Callable[[Any], Any]] = [lambda b: b]
    if isinstance(batch, Mapping):
        labels = [key for key in batch if key in _LABELS]
        inputs = [key for key in batch if key not in _LABELS]
        calls.insert(0, lambda model, b: model(**b))
        calls.append(lambda model, b: model(**{key: b[key] for key in inputs}))
        calls.append(lambda model, b: model(b[inputs[0]]))
        targets.insert(0, lambda b: b[(labels or inputs)[-1]])
    elif isinstance(batch, list | tuple):
        calls.insert(0, lambda model, b: model(*b[: -1 if loss_fn and len(b) > 1 else None]))
        calls.insert(1, _on_first)
        targets = [lambda b: b[-1], lambda b: b[1], *targets]
    if loss_fn is None:
        return calls
    pairs = list(itertools.product(calls, targets))
    if _on_first in calls:  # a lone input's target follows it; later fields are names or indices
        pairs.insert(len(targets), (_on_first, lambda b: b[1]))
    return [_applied(loss_fn, call, target) for call, target in pairs]


def _on_first(model: nn.Module, batch: Any) -> Any:
    return model(batch[0])


def _applied(loss_fn: Callable[..., Any], call: Loss, target_of: Callable[[Any], Any]) -> Loss:
    """The loss function, on one guess at the model's call and one at the target."""
    is_rehearsed = False

    def loss_of(model: nn.Module, batch: Any) -> Any:
        nonlocal is_rehearsed
        output, target = call(model, batch), target_of(batch)
        if str(getattr(loss_fn, "__module__", "")).startswith("torch."):
            output = getattr(output, "logits", output)
        if not is_rehearsed:  # on the host, since a class out of range would end a CUDA context
            try:
                with torch.no_grad():
                    loss_fn(*to_device((output, target), torch.device("cpu")))
            except IndexError:
                raise
            except Exception:  # the function may have weights of its own on the device
                pass
            is_rehearsed = True
        loss = loss_fn(output, target)
        return loss.mean() if isinstance(loss, torch.Tensor) else loss

    return loss_of


def _loss_in(output: Any) -> torch.Tensor:
    loss = getattr(output, "loss", output)
    if isinstance(loss, Mapping):  # torchvision's detectors return several, to be added
        loss = loss["loss"] if "loss" in loss else sum(loss.values())
    elif isinstance(loss, list | tuple):
        loss = next((part for part in loss if getattr(part, "ndim", 1) == 0), None)
    # DataParallel gives one loss for each card.
    if not isinstance(loss, torch.Tensor) or loss.numel() > max(1, accelerator.card_count()):
        raise TypeError("the result is not a single number")
    if not loss.requires_grad:
        raise TypeError("the loss has no gradient; are all the weights frozen?")
    return loss.mean()


@contextmanager
def borrowed(module: nn.Module) -> Iterator[nn.Module]:
    """Lends a model for training. Its weights wait in RAM: a copy would crowd the GPU."""
    if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        lazy = {id(b): type(b)() for b in module.buffers() if nn.parameter.is_lazy(b)}
        yield copy.deepcopy(module, lazy)  # a first batch shapes it for good
        return
    tables: list[Any] = [t for m in module.modules() for t in (vars(m), m._parameters, m._buffers)]
    tables = [table for table in tables if isinstance(table, dict)]  # TorchScript's are not
    entries = [dict(table) for table in tables]
    others = [v for table in tables for v in table.values() if isinstance(v, torch.Tensor)]
    tensors = {id(t): t for t in (*module.parameters(), *module.buffers(), *others)}.values()
    values = [(t, t.data, t.data.to("cpu", copy=True)) for t in _worth_saving(list(tensors))]
    grads = [(weight, weight.grad) for weight in module.parameters()]
    try:
        module.zero_grad()
        yield module
    finally:
        module.zero_grad()
        for table, before in zip(tables, entries, strict=True):
            table.clear()
            table.update(before)
        for tensor, data, value in values:
            if data.layout != torch.strided or 0 not in data.stride():  # else it cannot be written
                data.copy_(value)
            tensor.data = data
        for weight, grad in grads:
            weight.grad = grad


def _worth_saving(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors to save: all, since forward may edit any, or if RAM is short the unfrozen."""
    unfrozen = [t for t in tensors if t.requires_grad or not isinstance(t, nn.Parameter)]
    for chosen in (tensors, unfrozen):
        # Training on the CPU adds a gradient and two moments.
        copies = ((t, 4 if t.requires_grad and t.is_cpu else 1) for t in chosen)
        needed = sum(t.numel() * t.itemsize * count for t, count in copies)
        if needed <= 0.75 * host.ram().free:
            return chosen
    raise NbgpuError(
        f"Trying this model and restoring its weights needs {format_bytes(needed)} of RAM, and "
        f"{format_bytes(host.ram().free)} is free. Free some, or freeze more of the model."
    )

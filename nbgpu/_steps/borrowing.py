"""Borrowing the user's model and optimizer for trials, and giving them back as they were."""

import gc
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from nbgpu._errors import NbgpuError
from nbgpu._items.parts import Parts
from nbgpu._machine import accelerator, host, peaks
from nbgpu._units import format_bytes

_TABLES = (dict, OrderedDict, defaultdict, Counter, list)


class Tables:
    """A snapshot of the entries of some dicts and lists, such as modules' attributes."""

    def __init__(self, tables: Iterable[Any]) -> None:
        self._saved = [(table, table.copy()) for table in tables if type(table) in _TABLES]

    @classmethod
    def of_modules(cls, modules: Iterable[nn.Module]) -> "Tables":
        parts = {id(part): part for module in modules for part in module.modules()}.values()
        return cls(table for part in parts for table in (vars(part), *vars(part).values()))

    def tensors(self) -> list[torch.Tensor]:
        dicts = (entries for _, entries in self._saved if isinstance(entries, dict))
        return [v for entries in dicts for v in entries.values() if isinstance(v, torch.Tensor)]

    def restore(self) -> None:
        for table, entries in self._saved:
            if isinstance(table, list):
                table[:] = entries
            else:
                table.clear()
                table.update(entries)


class Loan:
    """A snapshot of modules and an optimizer, to put back. It is in RAM, not to crowd the GPU."""

    def __init__(self, modules: Sequence[nn.Module], optimizer: Any) -> None:
        self.modules = modules
        self._attributes = Tables.of_modules(modules)
        self._state = Tables(_tables_in(optimizer))
        own = (weight for module in modules for weight in module.parameters())
        self.weights = _distinct([*own, *weights_of(optimizer)])
        buffers = [buffer for module in modules for buffer in module.buffers()]
        tensors = [*self.weights, *buffers, *self._attributes.tensors(), *self._state.tensors()]
        saved = _worth_saving([t for t in _distinct(tensors) if not nn.parameter.is_lazy(t)])
        self._values = [(t, t.data, t.data.to("cpu", copy=True)) for t in saved]
        self._grads = [weight.grad for weight in self.weights]

    def rewind(self) -> None:
        """Puts back the values and the optimizer's state. The tensors stay where they now are."""
        self._state.restore()
        for tensor, _, value in self._values:
            # An expanded tensor cannot be written.
            is_writable = tensor.layout != torch.strided or 0 not in tensor.stride()
            if is_writable and tensor.shape == value.shape:
                tensor.data.copy_(value)

    def clear_gradients(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def give_back(self) -> None:
        self.clear_gradients()
        self._attributes.restore()
        for tensor, data, _ in self._values:
            tensor.data = data
        self.rewind()
        for weight, grad in zip(self.weights, self._grads, strict=True):
            weight.grad = grad


@contextmanager
def borrowed(model: nn.Module, loss_fn: object, optimizer: object = None) -> Iterator[Loan]:
    """Lends a model for training, with the modules that the loss uses and the optimizer."""
    others = [part for part in Parts(loss_fn) if isinstance(part, nn.Module)]
    loan = Loan([model, *others], optimizer)
    try:
        loan.clear_gradients()
        if not model.training:
            model.train()
        yield loan
    finally:
        loan.give_back()


@contextmanager
def trial_training(device: torch.device) -> Iterator[None]:
    """A block with gradients on, whose memory is neither kept nor counted as the model's need."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), peaks.left_out(device):
            yield
    finally:
        gc.collect()
        accelerator.empty_cache()


def weights_of(optimizer: Any) -> list[torch.Tensor]:
    """The weights that an optimizer updates; none if it is None."""
    groups = () if optimizer is None else optimizer.param_groups
    return [weight for group in groups for weight in group["params"]]


def is_lazy(module: nn.Module) -> bool:
    """Whether a first batch has yet to shape some of its weights."""
    return any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()]))


def _tables_in(part: object) -> Iterator[dict[Any, Any]]:
    """The dicts in an optimizer, and in any that it wraps."""
    if isinstance(part, dict):
        yield part
        part = list(part.values())
    if isinstance(part, list):
        for entry in part:
            yield from _tables_in(entry)
    elif hasattr(part, "param_groups"):
        yield from _tables_in(vars(part))


def _distinct(tensors: list[Any]) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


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

"""A way to run a step: a set of options, and what they do to the batch and the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from nbgpu._batches import arrays_in, is_dense, map_fields
from nbgpu._machine import accelerator
from nbgpu._machine.uploads import to_device
from nbgpu._steps.tuning.trimming import Trimming

TRIM, MIXED, GRAPHS = "trim_padding", "mixed_precision", "cuda_graphs"
FUSED, FOREACH = "fused", "foreach"
CHANNELS_LAST, BENCHMARK, COMPILE = "channels_last", "cudnn_benchmark", "compile"
# In the order of trying: the largest gains first, and last compiling, which cannot be stopped.
OPTIONS = (TRIM, MIXED, GRAPHS, FUSED, FOREACH, CHANNELS_LAST, BENCHMARK, COMPILE)


@dataclass(frozen=True)
class Recipe:
    """The options in use, with how to trim and which 16-bit type to use, should those be chosen."""

    options: tuple[str, ...] = ()
    trimming: Trimming | None = None
    half: torch.dtype | None = None

    def __contains__(self, option: str) -> bool:
        return option in self.options

    def plus(self, option: str) -> "Recipe":
        """With one more option, in place of any that it excludes."""
        chosen = {*self.options, option} - {{FUSED: FOREACH, FOREACH: FUSED}.get(option)}
        return replace(self, options=tuple(each for each in OPTIONS if each in chosen))

    @property
    def scales_loss(self) -> bool:
        return MIXED in self and self.half == torch.float16

    def trimmed(self, batch: Any) -> Any:
        if TRIM in self and self.trimming:
            return self.trimming.cut(batch, in_few_widths=GRAPHS in self)
        return batch

    def placed(self, batch: Any, device: torch.device) -> Any:
        """The batch on the device, with images in the weights' layout."""
        batch = to_device(batch, device)
        return map_fields(_channels_last, batch) if CHANNELS_LAST in self else batch

    def flags(self) -> AbstractContextManager[object]:
        """torch's global flags, for a step only: validation has other shapes."""
        return accelerator.cudnn_benchmark() if BENCHMARK in self else nullcontext()

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, self.half) if MIXED in self else nullcontext()


def _channels_last(leaf: Any) -> Any:
    is_images = is_dense(leaf) and leaf.ndim == 4
    return leaf.to(memory_format=torch.channels_last) if is_images else leaf


def lay_out(model: nn.Module, layout: torch.memory_format) -> None:
    """Rearranges the convolutions' weights in memory. They stay the same objects."""
    for weight in model.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.to(memory_format=layout)
            if is_dense(weight.grad):
                weight.grad = _in_layout_of(weight, weight.grad)


def lay_out_state(optimizer: Any) -> None:
    """Rearranges an optimizer's moments as their weights are, which fused kernels rely on."""
    for weight, state in optimizer.state.items():
        for name, value in state.items() if getattr(weight, "ndim", 0) == 4 else ():
            if is_dense(value) and value.shape == weight.shape:
                state[name] = _in_layout_of(weight, value)


def _in_layout_of(weight: torch.Tensor, values: Any) -> Any:
    if values.stride() == weight.stride():
        return values
    return torch.empty_like(weight, dtype=values.dtype).copy_(values)


class Compiled:
    """A model, compiled for the first form of batch. A short last batch is not worth compiling."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._plain = model
        # Otherwise dropout would draw other numbers, and could not be checked.
        self._compiled = torch.compile(model, dynamic=False, options={"fallback_random": True})
        self._form: list[tuple[int, ...]] = []

    def for_batch(self, batch: Any) -> Any:
        form = [tuple(array.shape) for array in arrays_in(batch)]
        self._form = self._form or form
        return self._compiled if form == self._form else self._plain

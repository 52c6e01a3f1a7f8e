"""A tuned forward pass, for a framework whose own loop computes the loss and calls backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from nbgpu._machine import accelerator
from nbgpu._machine.graphs import Pool
from nbgpu._steps.tuning import recipe as recipes
from nbgpu._steps.tuning.guard import Guard
from nbgpu._steps.tuning.inputs import Inputs, graph_key
from nbgpu._steps.tuning.recipe import Recipe
from nbgpu._steps.tuning.replays import NotCapturable, Replays, weights_to_capture


class TunedForward:
    """Stands in for a model's `forward`: compiled, or as CUDA graphs for forward and backward."""

    def __init__(self, model: nn.Module, recipe: Recipe, *, is_trial: bool) -> None:
        self.model, self.was_replayed = model, False
        self._device = next(model.parameters()).device
        self._compiled = recipes.Compiled(model.forward) if recipes.COMPILE in recipe else None
        self._replays: Replays[_Graphs] | None = None
        if recipes.GRAPHS in recipe and accelerator.is_cuda(self._device):
            self._replays = Replays([model], self._device, is_trial=is_trial)

    @property
    def is_needed(self) -> bool:
        return bool(self._compiled or self._replays)

    def __call__(self, *inputs: Any) -> Any:
        graphs = None
        if self._replays:
            key = graph_key(inputs, self._device)
            graphs = self._replays.get(key, partial(self._capture, inputs))
        self.was_replayed = graphs is not None
        return graphs.forward(inputs) if graphs else self._run(inputs)

    def _run(self, inputs: tuple[Any, ...]) -> Any:
        return (self._compiled.for_batch(inputs) if self._compiled else self.model.forward)(*inputs)

    def _capture(self, batch: tuple[Any, ...], pool: Pool, guard: Guard) -> "_Graphs":
        inputs = Inputs(batch, self._device)
        return _Graphs(pool, inputs, partial(self._run, inputs.batch), weights_to_capture(guard))


class _Graphs:
    """The forward and the backward pass, for inputs of one form."""

    def __init__(
        self, pool: Pool, inputs: Inputs, run: Callable[[], Any], weights: list[torch.Tensor]
    ) -> None:
        self._inputs = inputs
        self._replay_forward, output = pool.capture(run)
        if not isinstance(output, torch.Tensor):
            raise NotCapturable("the model returns more than one tensor")
        self._output, self._incoming = output.detach(), torch.zeros_like(output)
        backward = partial(torch.autograd.grad, output, weights, self._incoming, allow_unused=True)
        with torch.autocast(output.device.type, enabled=False):
            self._replay_backward, gradients = pool.capture(backward)
        used = [(w, g) for w, g in zip(weights, gradients, strict=True) if g is not None]
        self._weights, self._gradients = map(list, zip(*used, strict=True))

    def forward(self, inputs: tuple[Any, ...]) -> torch.Tensor:
        self._inputs.fill(inputs)
        self._replay_forward()
        leaf = self._output.detach().requires_grad_()
        leaf.register_hook(self._backward)
        return leaf.clone()

    def _backward(self, incoming: torch.Tensor) -> None:
        self._incoming.copy_(incoming)
        self._replay_backward()
        for weight in self._weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        torch._foreach_add_([weight.grad for weight in self._weights], self._gradients)

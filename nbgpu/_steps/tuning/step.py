"""The step that `tune_step` returns."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from nbgpu import _marks
from nbgpu._errors import NbgpuError
from nbgpu._machine.graphs import Pool, Replay
from nbgpu._steps.borrowing import weights_of
from nbgpu._steps.losses import Way
from nbgpu._steps.tuning import recipe as recipes
from nbgpu._steps.tuning.guard import Guard
from nbgpu._steps.tuning.inputs import Inputs, graph_key
from nbgpu._steps.tuning.recipe import Recipe
from nbgpu._steps.tuning.replays import Replays, weights_to_capture
from nbgpu._steps.tuning.update import Update


class Job(NamedTuple):
    """What a step computes."""

    model: nn.Module
    loss_fn: object
    loss: Way
    optimizer: Any
    max_grad_norm: float | None
    device: torch.device


class TunedStep:
    """`step(batch)` moves the batch, zeroes the gradients, runs forward and backward, and updates.

    It returns the loss, detached, and leaves the gradients in place until the next step.

    Attributes:
        options: The names of the options that it uses.
        code: The same in plain PyTorch.
        scaler: Its `GradScaler` under float16, to save with a checkpoint; otherwise None.
    """

    def __init__(self, job: Job, recipe: Recipe, *, is_trial: bool, code: str = "") -> None:
        self.options, self.code = recipe.options, code
        self.scaler = torch.amp.GradScaler(job.device.type) if recipe.scales_loss else None
        self.was_replayed = False
        self._job, self._recipe, self._is_trial = job, recipe, is_trial
        self._compiled = recipes.Compiled(job.model) if recipes.COMPILE in recipe else None
        self._replays: Replays[_Graph] | None = None
        self._update: Update | None = None
        if recipes.GRAPHS in recipe:
            groups = [] if job.optimizer is None else job.optimizer.param_groups
            roots = [job.model, job.loss_fn, *(group["params"] for group in groups)]
            self._replays = Replays(roots, job.device, is_trial=is_trial)
        if job.optimizer is not None:
            self._update = Update(job.optimizer, self.scaler, job.max_grad_norm)

    def __call__(self, batch: Any) -> torch.Tensor:
        job, recipe = self._job, self._recipe
        batch, graph = recipe.trimmed(batch), None
        if self._replays:
            graph = self._replays.get(graph_key(batch, job.device), partial(self._capture, batch))
        if graph:
            loss = graph.replay(batch)
        else:
            self._zero_gradients()
            loss = self._forward_and_backward(recipe.placed(batch, job.device))
        self.was_replayed = graph is not None
        is_update_replayed = self._update and self._update(graph.updates if graph else None)
        updated = job.optimizer if is_update_replayed else None
        _marks.tuned_step_ran(self.options, self.was_replayed, updated)
        return loss

    def _zero_gradients(self) -> None:
        job = self._job
        if job.optimizer is None:
            for module in job.model, job.loss_fn:
                if isinstance(module, nn.Module):
                    module.zero_grad()
            return
        for weight in weights_of(job.optimizer):  # several times as quick as its `zero_grad`
            weight.grad = None

    def _forward_and_backward(self, batch: Any) -> torch.Tensor:
        job, recipe = self._job, self._recipe
        model = self._compiled.for_batch(batch) if self._compiled else job.model
        with recipe.flags():
            with recipe.autocast(job.device):
                loss = job.loss.run(model, batch)
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        detached: torch.Tensor = loss.detach()
        return detached

    def _capture(self, batch: Any, pool: Pool, guard: Guard) -> "_Graph":
        inputs = Inputs(self._recipe.placed(batch, self._job.device), self._job.device)
        weights = weights_to_capture(guard)
        for weight in weights:
            weight.grad = None  # so that the graph writes them, and does not add to them
        replay, loss = pool.capture(partial(self._forward_and_backward, inputs.batch))
        update, device = self._update, self._job.device
        updates = update.replays(device, is_trial=self._is_trial) if update else None
        return _Graph(inputs, replay, loss, [(w, w.grad) for w in weights], updates)

    def __repr__(self) -> str:
        return f"<step with {', '.join(self.options) or 'no options'}>"

    def __reduce__(self) -> Any:
        raise NbgpuError(
            "A tuned step cannot be saved or sent to another process. Save the model and the "
            "optimizer, and call tune_step again where you train."
        )


@dataclass
class _Graph:
    """The forward and backward passes for batches of one form."""

    inputs: Inputs
    run: Replay
    loss: torch.Tensor
    gradients: list[tuple[torch.Tensor, torch.Tensor | None]]
    updates: Replays[Replay] | None

    def replay(self, batch: Any) -> torch.Tensor:
        self.inputs.fill(batch)
        self.run()
        for weight, gradient in self.gradients:
            if weight.grad is not gradient:
                weight.grad = gradient
        return self.loss.clone()

"""What is tuned: a model with its optimizer, or a framework's learner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import nn, optim

from nbgpu._errors import NbgpuError
from nbgpu._machine import accelerator
from nbgpu._machine.uploads import to_device
from nbgpu._steps.arguments import Training
from nbgpu._steps.borrowing import Loan, borrowed
from nbgpu._steps.losses import first_fit, usual_guesses
from nbgpu._steps.tuning.code import plain_code
from nbgpu._steps.tuning.recipe import (
    CHANNELS_LAST,
    FOREACH,
    FUSED,
    MIXED,
    Recipe,
    lay_out,
    lay_out_state,
)
from nbgpu._steps.tuning.step import Job, TunedStep
from nbgpu._steps.tuning.update import kernels_of, set_kernels

CONVOLUTION = nn.modules.conv._ConvNd  # the base of them all


class Step(Protocol):
    """Trains on a batch and gives the loss. The gradients stay until the next call."""

    was_replayed: bool

    def __call__(self, batch: Any) -> torch.Tensor: ...


class Subject(ABC):
    """A training step that can be run by any recipe."""

    half_in_use: torch.dtype | None = None  # the 16-bit type that the plain step has already

    def __init__(self, training: Training, optimizer: Any, device: torch.device) -> None:
        self.model, self.loss_fn = training.model, training.loss_fn
        self.optimizer, self.device = optimizer, device
        self._is_channels_last = False

    @abstractmethod
    def borrowed(self, batch: Any) -> AbstractContextManager[Loan]:
        """Lends the model and the optimizer to trials on batches like this one."""

    @abstractmethod
    def trial_step(self, recipe: Recipe) -> Step: ...

    @abstractmethod
    def why_not(self, option: str, recipe: Recipe) -> str | None:
        """Why the optimizer rules an option out, if it does."""

    @abstractmethod
    def tuned(self, recipe: Recipe, batch: Any) -> tuple[Any, str]:
        """Applies a recipe for good. Gives what `tune_step` returns, and the same as source."""

    def has_layer(self, *kinds: type) -> bool:
        return any(isinstance(module, kinds) for module in self.model.modules())

    def install(self, recipe: Recipe) -> None:
        """Changes the user's model and optimizer as the recipe's step needs them."""
        if CHANNELS_LAST in recipe or self._is_channels_last:
            self._is_channels_last = CHANNELS_LAST in recipe
            layout = torch.channels_last if self._is_channels_last else torch.contiguous_format
            lay_out(self.model, layout)
        if self.optimizer is not None:
            lay_out_state(self.optimizer)


class PlainSubject(Subject):
    """The step of a loop in plain PyTorch."""

    _job: Job

    def __init__(
        self, training: Training, optimizer: optim.Optimizer | None, max_grad_norm: float | None
    ) -> None:
        super().__init__(training, optimizer, next(training.model.parameters()).device)
        self._max_grad_norm = max_grad_norm
        self._kernels = [] if optimizer is None else kernels_of(optimizer)

    @contextmanager
    def borrowed(self, batch: Any) -> Iterator[Loan]:
        model, loss_fn, device = self.model, self.loss_fn, self.device
        with borrowed(model, loss_fn, self.optimizer) as loan:
            loss = first_fit(usual_guesses(batch, loss_fn), model, to_device(batch, device))[0]
            if loss.doubt:
                raise NbgpuError(
                    f"tune_step cannot tell how you compute the loss, since {loss.doubt}. Its best "
                    f"guess is {loss.source}. Write yours out: loss_fn=lambda model, batch: ..."
                )
            self._job = Job(model, loss_fn, loss, self.optimizer, self._max_grad_norm, device)
            yield loan

    def trial_step(self, recipe: Recipe) -> Step:
        return TunedStep(self._job, recipe, is_trial=True)

    def why_not(self, option: str, recipe: Recipe) -> str | None:
        if option == MIXED and recipe.scales_loss and self.optimizer is None:
            return "float16 needs optimizer=, to skip the steps that overflow"
        if option not in (FUSED, FOREACH):
            return None
        if self.optimizer is None:
            return "no optimizer= was given"
        if not all(option in flags for flags in self._kernels):
            return f"{type(self.optimizer).__name__} has no such option"
        if all(flags[option] for flags in self._kernels):
            return "already in use"
        is_unset = all({*flags.values()} == {None} for flags in self._kernels)
        if option == FOREACH and is_unset and accelerator.is_cuda(self.device):
            return "already in use, as torch's default on a GPU"
        if option == FUSED and any(group.get("dampening") for group in self.optimizer.param_groups):
            return "nbgpu does not use it with SGD's dampening"
        return None

    def tuned(self, recipe: Recipe, batch: Any) -> tuple[TunedStep, str]:
        self.install(recipe)
        code = plain_code(self._job, recipe, batch)
        return TunedStep(self._job, recipe, is_trial=False, code=code), code

    def install(self, recipe: Recipe) -> None:
        super().install(recipe)
        if self.optimizer is not None:
            set_kernels(self.optimizer, recipe, self._kernels)

"""Whether a candidate's step computes what the plain step does."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nbgpu._batches import as_tensor, copied
from nbgpu._errors import NbgpuError
from nbgpu._items.parts import Parts
from nbgpu._items.rng import Generators
from nbgpu._machine import accelerator
from nbgpu._steps.borrowing import Loan, Tables
from nbgpu._steps.tuning.inputs import form_of
from nbgpu._steps.tuning.recipe import FOREACH, FUSED, GRAPHS, MIXED, Recipe
from nbgpu._steps.tuning.replays import WARM_UP, NotCapturable
from nbgpu._steps.tuning.subject import CONVOLUTION, Step, Subject

# Relative differences that always pass. One ReLU that flips its sign moves a gradient this much.
_LOSS, _GRADIENTS, _UPDATE = 1e-5, 2e-3, 1e-3
_ROUNDINGS = 8  # a larger difference passes if rounding the weights makes an eighth of it
_MOST_ROUNDINGS = 100  # but a loss never differs by more rounding errors than these
_SUMMED = 2e-6  # what rounding comes to in a long sum of float32
_NUDGE = 0.02  # the size of the values that all-zero weights get
_SETTLING = 20  # steps in which a loss scale halves until nothing overflows


class Differs(Exception):
    """A candidate computes something else. The message says what."""


class Results(NamedTuple):
    """What one step computed, on the host."""

    loss: torch.Tensor
    gradients: list[torch.Tensor | None]
    drew: bool  # random numbers


class Examiner:
    """Runs steps from the same weights, batch and random state, and compares their results.

    The batch is the first of `batches`.
    """

    def __init__(self, subject: Subject, loan: Loan, plain: Recipe, batches: list[Any]) -> None:
        self._subject, self._loan, self._plain, self._batches = subject, loan, plain, batches
        self._batch = batches[0]
        self._attributes = Tables.of_modules(loan.modules)
        self._generators = Generators(Parts([subject.model, subject.loss_fn]))
        self._random_state = self._generators.save()
        self._weights = [weight for weight in loan.weights if weight.requires_grad]
        loan.rewind()
        self._nudges = _nudges(self._weights)
        self._references: dict[bool, Results] = {}
        self._noises: dict[tuple[float, bool], tuple[float, float]] = {}
        if not (loss := self._expected(True).loss).isfinite():
            raise NbgpuError(
                f"The plain step's loss is {float(loss)}, so nothing can be checked against it. "
                "Look for NaNs in the data and the weights."
            )

    def check(self, step: Step, recipe: Recipe) -> bool:
        """Raises `Differs` unless the step agrees. True if it does so only without dropout."""
        expected = self._expected(True)
        actual = self._settled_results(step, recipe, dropout=True)
        if FUSED in recipe or FOREACH in recipe:
            self._check_update(actual)
        if not (difference := self._difference(actual, recipe, dropout=True)):
            return False
        if expected.drew:  # another shape, layout or type takes other random numbers
            actual = self._settled_results(self._subject.trial_step(recipe), recipe, dropout=False)
            difference = self._difference(actual, recipe, dropout=False)
        if difference:
            self._check_repeatable(not expected.drew, self._epsilon(recipe))
            raise Differs(difference)
        return True

    def _difference(self, actual: Results, recipe: Recipe, *, dropout: bool) -> str | None:
        loss, gradient = _errors(actual, self._expected(dropout))
        epsilon = self._epsilon(recipe)
        if not loss <= _LOSS:
            is_near = loss <= _MOST_ROUNDINGS * epsilon
            if not (is_near and loss <= _ROUNDINGS * self._noise(epsilon, dropout)[0]):
                return f"its loss differs {_by(loss)}"
        if gradient <= _GRADIENTS or gradient <= _ROUNDINGS * self._noise(epsilon, dropout)[1]:
            return None
        return f"its gradient differs {_by(gradient)}"

    def _expected(self, dropout: bool) -> Results:
        if dropout not in self._references:
            self._references[dropout] = self._plain_results(dropout)
        return self._references[dropout]

    def _plain_results(self, dropout: bool, epsilon: float = 0.0) -> Results:
        step = self._plain_step
        self._rewind(self._plain)
        if epsilon:
            noise = torch.Generator().manual_seed(0)
            for weight in self._weights:
                change = torch.rand(weight.shape, generator=noise, device="cpu").sub_(0.5)
                weight.data.addcmul_(weight.data, change.to(weight), value=2 * epsilon)
        return self._results(step, dropout)

    @functools.cached_property
    def _plain_step(self) -> Step:
        step = self._subject.trial_step(self._plain)
        if self._subject.half_in_use == torch.float16:
            self._settle(step, self._plain, dropout=True)
        return step

    def _noise(self, epsilon: float, dropout: bool) -> tuple[float, float]:
        """How far the plain step's results move when each weight is off by a rounding error."""
        if (epsilon, dropout) not in self._noises:
            self._check_repeatable(dropout, epsilon)  # or any candidate would be within the noise
            loss, gradient = _errors(self._plain_results(dropout, epsilon), self._expected(dropout))
            self._noises[epsilon, dropout] = max(loss, epsilon), max(gradient, epsilon)
        return self._noises[epsilon, dropout]

    def _check_repeatable(self, dropout: bool, epsilon: float) -> None:
        loss = _errors(self._plain_results(dropout), self._expected(dropout))[0]
        if not loss <= max(_LOSS, epsilon):
            raise Differs("it cannot be checked, since your loss varies even with the same seed")

    def _epsilon(self, recipe: Recipe) -> float:
        """The rounding error of the least precise type in the step."""
        subject = self._subject
        types = {weight.dtype for weight in self._loan.weights if weight.is_floating_point()}
        types |= {half for half in (subject.half_in_use, MIXED in recipe and recipe.half) if half}
        if accelerator.uses_tf32(subject.device, cudnn=subject.has_layer(CONVOLUTION, nn.RNNBase)):
            types.add(torch.float16)  # which has as many bits
        return max(_SUMMED, *(torch.finfo(dtype).eps for dtype in types))

    def _settled_results(self, step: Step, recipe: Recipe, *, dropout: bool) -> Results:
        self._settle(step, recipe, dropout=dropout)
        self._rewind(recipe)
        results = self._results(step, dropout)
        if GRAPHS in recipe and not step.was_replayed:
            raise NotCapturable("the step changes an attribute or variable, which a graph cannot")
        return results

    def _settle(self, step: Step, recipe: Recipe, *, dropout: bool) -> None:
        """Runs a step until its graph is captured and its loss scale has stopped overflowing."""
        self._rewind(recipe)
        if GRAPHS in recipe:
            # If possible on another batch, to find out a graph that has frozen any of its values.
            form = form_of(recipe.trimmed(self._batch))
            twins = [batch for batch in self._batches if form_of(recipe.trimmed(batch)) == form]
            for _ in range(WARM_UP + 1):
                self._run(step, twins[-1], dropout)
        if recipe.scales_loss or self._subject.half_in_use == torch.float16:
            for _ in range(_SETTLING):
                self._rewind(recipe)
                self._run(step, self._batch, dropout)
                grads = (weight.grad for weight in self._weights if weight.grad is not None)
                if all(grad.to_dense().isfinite().all() for grad in grads):
                    break

    def _check_update(self, actual: Results) -> None:
        """Compares the weights with those that the plain optimizer makes of the same gradients."""
        updated = [_on_host(weight) for weight in self._weights]
        self._rewind(self._plain)
        before = [_on_host(weight) for weight in self._weights]
        for weight, gradient in zip(self._weights, actual.gradients, strict=True):
            weight.grad = None if gradient is None else torch.empty_like(weight).copy_(gradient)
        self._subject.optimizer.step()
        error = _norm(_on_host(w) - ours for w, ours in zip(self._weights, updated, strict=True))
        moved = _norm(_on_host(w) - start for w, start in zip(self._weights, before, strict=True))
        rounding = max(torch.finfo(weight.dtype).eps for weight in self._weights) * _norm(before)
        if not error <= _UPDATE * moved + rounding:
            raise Differs("its update of the weights differs")

    def _rewind(self, recipe: Recipe) -> None:
        self._attributes.restore()
        self._loan.rewind()
        self._loan.clear_gradients()
        for weight, nudge in self._nudges:
            weight.data.add_(nudge.to(weight))
        self._subject.install(recipe)
        self._generators.restore(self._random_state)

    def _results(self, step: Step, dropout: bool) -> Results:
        self._generators.restore(self._random_state)
        before = self._generators.mark()
        with ExitStack() as undo:
            seen: list[list[torch.Tensor | None]] = []
            if isinstance(optimizer := self._subject.optimizer, torch.optim.Optimizer):
                # Some write over the gradients, as SGD does with Nesterov's momentum.
                hook = optimizer.register_step_pre_hook(lambda *_: seen.append(self._gradients()))
                undo.enter_context(hook)
            loss = self._run(step, self._batch, dropout)
        gradients = seen[0] if seen else self._gradients()
        return Results(_on_host(loss), gradients, drew=self._generators.mark() != before)

    def _gradients(self) -> list[torch.Tensor | None]:
        return [None if weight.grad is None else _on_host(weight.grad) for weight in self._weights]

    def _run(self, step: Step, batch: Any, dropout: bool) -> torch.Tensor:
        batch = copied(batch)
        with nullcontext() if dropout else _NoDropout():
            return step(batch)


class _NoDropout(TorchFunctionMode):
    """Sets every dropout rate to 0. `eval()` would change BatchNorm, and what models return."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func in _RATES:
            place, name = _RATES[func]
            if len(args) > place:
                args[place] = 0.0
            else:
                kwargs[name] = 0.0
        return func(*args, **kwargs)


# Where each function takes its rate.
_RATES: dict[object, tuple[int, str]] = {
    functional.dropout: (1, "p"),
    functional.dropout1d: (1, "p"),
    functional.dropout2d: (1, "p"),
    functional.dropout3d: (1, "p"),
    functional.alpha_dropout: (1, "p"),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}


def _nudges(weights: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Small values for the weights that are all zero, and so could hide a difference."""
    draws = torch.Generator().manual_seed(0)
    zeros = (weight for weight in weights if not weight.detach().any())
    return [(w, _NUDGE * torch.randn(w.shape, generator=draws, device="cpu")) for w in zeros]


def _errors(actual: Results, expected: Results) -> tuple[float, float]:
    """The relative errors of the loss and of the gradients."""
    pairs = list(zip(actual.gradients, expected.gradients, strict=True))
    loss = _relative(_norm([actual.loss - expected.loss]), _norm([expected.loss]))
    if any((ours is None) != (theirs is None) for ours, theirs in pairs):
        return loss, math.inf
    both = [(a, b) for a, b in pairs if a is not None and b is not None]
    return loss, _relative(_norm(a - b for a, b in both), _norm(b for _, b in both))


def _by(error: float) -> str:
    return f"by {error * 100:.2g}%" if error < 0.995 else "altogether"


def _relative(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor)) for tensor in tensors))


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return as_tensor(tensor).to("cpu", dtype, copy=True).to_dense()

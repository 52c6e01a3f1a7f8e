"""`nbgpu.tune_step`."""

import inspect
import numbers
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from nbgpu._adapters.registry import fastai
from nbgpu._batches import copied
from nbgpu._errors import NbgpuError
from nbgpu._machine import accelerator
from nbgpu._marks import IGNORED, marked
from nbgpu._steps.arguments import Training
from nbgpu._steps.batches import first_batches
from nbgpu._steps.borrowing import is_lazy, trial_training, weights_of
from nbgpu._steps.tuning.outcome import Outcome
from nbgpu._steps.tuning.recipe import FOREACH, FUSED, MIXED, OPTIONS, Recipe
from nbgpu._steps.tuning.search import Search
from nbgpu._steps.tuning.subject import PlainSubject, Subject
from nbgpu._steps.tuning.trimming import Trimming
from nbgpu._tryout import Failure, check_seconds, is_out_of_memory, tryout

_BATCHES = 8  # that the trials train on
_STREAM_STEPS = 1000  # the epoch that is assumed for a loader with no length


@marked(IGNORED)
def tune_step(
    model_or_learner: Any,
    loader: Any = None,
    loss_fn: Any = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    mixed_precision: bool = False,
    seconds: float = 60,
    max_grad_norm: float | None = None,
    force: Mapping[str, bool] | None = None,
) -> Any:
    """Measures ways to run a training step, and gives the fastest that computes the same thing.

    It prints what it tried, and the winner as plain PyTorch. The trials leave the weights, the
    buffers, the optimizer's state and the random streams as they were.

    Args:
        model_or_learner: A model on the device that it trains on, or a fastai `Learner`.
        loader: The training loader. A `Learner` has its own.
        loss_fn: `loss_fn(output, target)`, or `loss_fn(model, batch)` if its first parameter is
            named `model`. Not needed for a `Learner`, or a model that returns its loss.
        optimizer: What each step updates with. Without one, a step ends with the backward pass.
        mixed_precision: Whether to try it too. It changes the results a little.
        seconds: About how long to try for. It often ends sooner.
        max_grad_norm: Clips the gradients to this norm before each update.
        force: Options to keep at any speed, or not to try, as in
            `{"cuda_graphs": True, "compile": False}`.

    Returns:
        For a model, `step(batch)`: it moves the batch, zeroes the gradients, runs forward and
        backward, steps the optimizer, and returns the loss. A `Learner` is given a callback, and
        returned.
    """
    training = Training.checked(model_or_learner, loader, loss_fn, "tune_step")
    force = _checked_force(force or {}, mixed_precision)
    check_seconds(seconds)
    _check(training, optimizer, max_grad_norm)
    if training.learner is None:
        subject: Subject = PlainSubject(training, optimizer, max_grad_norm)
    else:
        subject = fastai().subject(training)
    options = [o for o in OPTIONS if o != MIXED or mixed_precision or force.get(MIXED)]
    with (
        tryout(seconds, [training.model, training.loss_fn], shows_progress=True) as budget,
        trial_training(subject.device),
    ):
        batches = first_batches(training.loader, _BATCHES)
        plain = Recipe((), Trimming.learnt(batches), accelerator.half_precision(subject.device))
        steps = _epoch_steps(training.loader)

        def search() -> Outcome:
            with subject.borrowed(copied(batches[0])) as loan:
                trials = Search(subject, loan, plain, batches, budget, force, epoch_steps=steps)
                return trials.run(options)

        outcome = budget.attempt("the plain step", search, survives=is_out_of_memory)
    if isinstance(outcome, Failure):
        raise NbgpuError(
            f"The plain step runs out of memory on {subject.device}, so there is nothing to "
            "compare with. Free what else is there, or let nbgpu.find_batch_size pick a batch size."
        )
    result, code = subject.tuned(outcome.best, batches[0])
    print(outcome)
    if code:
        print(f"\nWithout nbgpu, you would write:\n\n{textwrap.indent(code, '    ')}")
    return result


def _checked_force(force: object, mixed_precision: object) -> Mapping[str, bool]:
    if not isinstance(mixed_precision, bool):
        raise NbgpuError(
            f"mixed_precision={mixed_precision!r} is neither True nor False. Pass True, and nbgpu "
            "picks float16 or bfloat16 to suit the GPU."
        )
    if not isinstance(force, Mapping) or not all(
        option in OPTIONS and isinstance(value, bool) for option, value in force.items()
    ):
        raise NbgpuError(
            f"force={force!r} is not understood. Pass a dict such as "
            f"{{'cuda_graphs': True, 'compile': False}}, with any of: {', '.join(OPTIONS)}."
        )
    if force.get(FUSED) and force.get(FOREACH):
        raise NbgpuError("An optimizer is either fused or foreach. Force only one of them.")
    return force


def _check(training: Training, optimizer: Any, max_grad_norm: object) -> None:
    if is_lazy(training.model):
        raise NbgpuError("This model's lazy layers have no weights yet. Run one batch through it.")
    if torch.is_autocast_enabled(next(training.model.parameters()).device.type):
        raise NbgpuError("Call tune_step outside torch.autocast, and pass mixed_precision=True.")
    if training.learner is not None and (optimizer is not None or max_grad_norm is not None):
        raise NbgpuError(
            "A Learner has its own optimizer, and clips with GradientClip. Call tune_step(learn)."
        )
    if max_grad_norm is not None:
        if not (isinstance(max_grad_norm, numbers.Real) and float(max_grad_norm) > 0):
            raise NbgpuError(f"max_grad_norm is {max_grad_norm!r}. Pass a positive number.")
        if optimizer is None:
            raise NbgpuError("max_grad_norm clips before the update. Pass optimizer= too.")
    if optimizer is not None:
        _check_optimizer(optimizer, training.model)


def _check_optimizer(optimizer: object, model: nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise NbgpuError(
            f"optimizer is a {type(optimizer).__name__}. Pass one that is built already, such as "
            "torch.optim.AdamW(model.parameters())."
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise NbgpuError(
            f"{type(optimizer).__name__} runs the model itself, through a closure. Leave "
            "optimizer= out, and call optimizer.step(lambda: step(batch))."
        )
    if not {*map(id, weights_of(optimizer))} & {*map(id, model.parameters())}:
        raise NbgpuError(
            "This optimizer holds none of this model's weights. Did you re-create the model? "
            "Build the optimizer again, from model.parameters()."
        )


def _epoch_steps(loader: Any) -> int:
    with suppress(NotImplementedError, TypeError):
        return len(loader)
    return _STREAM_STEPS

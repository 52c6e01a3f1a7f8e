"""`tune_step` for a `Learner`: trials run fastai's own `one_batch`, on a copy of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import AMPMode, MixedPrecision
from fastai.learner import CastToTensor
from fastcore.foundation import L

from nbgpu._fastai.foreach import is_adam
from nbgpu._fastai.steps import device_of, half_of, losses
from nbgpu._fastai.tuned_step import TunedStepCallback
from nbgpu._items.parts import shallow_copy
from nbgpu._machine import accelerator
from nbgpu._machine.uploads import to_device
from nbgpu._steps.arguments import Training
from nbgpu._steps.borrowing import Loan, borrowed
from nbgpu._steps.tuning import recipe as recipes
from nbgpu._steps.tuning.code import BatchCode
from nbgpu._steps.tuning.recipe import Recipe
from nbgpu._steps.tuning.subject import Step, Subject

_BY_HAND = {
    recipes.FOREACH: "# fastai's Adam with torch._foreach_ kernels. The nearest of torch's own is\n"
    "# opt_func=partial(OptimWrapper, opt=torch.optim.AdamW), which has other defaults.",
    recipes.CHANNELS_LAST: "learn.model.to(memory_format=torch.channels_last)",
    recipes.COMPILE: 'learn.model.compile(options={"fallback_random": True})',
    recipes.GRAPHS: "# CUDA graphs have no short form here: the callback captures forward and "
    "backward for each shape.",
}
_TRIMMING = """\
class TrimPadding(Callback):
    def before_batch(self):
        batch = [*self.xb, *self.yb]
        {lines}
        self.learn.xb, self.learn.yb = tuple(batch[: len(self.xb)]), tuple(batch[len(self.xb) :])

learn.add_cb(TrimPadding())"""


class LearnerSubject(Subject):
    """The step of a `Learner`."""

    def __init__(self, training: Training) -> None:
        self._learn, self._needs_callbacks = training.learner, False
        unfitted = shallow_copy(self._learn)
        if unfitted.opt is None:
            unfitted.create_opt()
        super().__init__(training, unfitted.opt, device_of(self._learn))
        self.half_in_use = half_of(self._learn)

    @contextmanager
    def borrowed(self, batch: Any) -> Iterator[Loan]:
        self.model.to(self.device)  # as `fit` does
        if hasattr(self.loss_fn, "to"):
            self.loss_fn.to(self.device)
        with borrowed(self.model, self.loss_fn, self.optimizer) as loan:
            # Callbacks log and save, so they run only if there is no loss without them.
            without_callbacks = losses(self._learn, self.model, self.loss_fn)[0]
            try:
                without_callbacks(self.model, to_device(batch, self.device))
            except Exception:
                self._needs_callbacks = True
            yield loan

    def trial_step(self, recipe: Recipe) -> Step:
        trial = shallow_copy(self._learn, cbs=L(), loss_func=self.loss_fn, training=True)
        # fastai zeroes the gradients after the update, which would leave none to compare.
        trial.opt = shallow_copy(self.optimizer, zero_grad=lambda: None)
        for callback in self._learn.cbs:
            if isinstance(callback, CastToTensor | MixedPrecision):
                trial.add_cb(shallow_copy(callback))
            elif self._needs_callbacks and not isinstance(callback, TunedStepCallback):
                trial.add_cb(_Shaping(shallow_copy(callback, learn=trial)))
        _give_callbacks(trial, recipe, is_trial=True)
        trial("before_fit")
        return _TrialStep(trial, self.optimizer)

    def why_not(self, option: str, recipe: Recipe) -> str | None:
        if option == recipes.FUSED:
            return "fastai's optimizers have no such option"
        if option == recipes.FOREACH and not is_adam(self.optimizer):
            return "nbgpu has it only for fastai's default Adam"
        if option == recipes.BENCHMARK:
            return "fastai sets it, unless you have turned it off"
        if option == recipes.MIXED and not accelerator.is_cuda(self.device):
            return "fastai has it only on a CUDA GPU"
        return None

    def tuned(self, recipe: Recipe, batch: Any) -> tuple[Any, str]:
        self.install(recipe)
        self._learn.remove_cb(TunedStepCallback)
        _give_callbacks(self._learn, recipe, is_trial=False)
        return self._learn, "\n".join(_by_hand(recipe, batch))


def _give_callbacks(learn: Any, recipe: Recipe, *, is_trial: bool) -> None:
    if recipes.MIXED in recipe:
        learn.add_cb(MixedPrecision(AMPMode.FP16 if recipe.scales_loss else AMPMode.BF16))
    if recipe.options or not is_trial:
        learn.add_cb(TunedStepCallback(recipe, is_trial=is_trial))


class _Shaping(Callback):  # type: ignore[misc]
    """The part of another callback that shapes the batch and the prediction."""

    def __init__(self, callback: Any) -> None:
        self.order, self._callback = callback.order, callback

    def before_batch(self) -> None:
        self._callback("before_batch")

    def after_pred(self) -> None:
        self._callback("after_pred")


class _TrialStep:
    """One training batch of a copy of the `Learner`."""

    def __init__(self, trial: Any, optimizer: Any) -> None:
        self._trial, self._optimizer = trial, optimizer
        self.was_replayed = False

    def __call__(self, batch: Any) -> torch.Tensor:
        trial, was_autocast = self._trial, torch.is_autocast_enabled()
        self._optimizer.zero_grad()
        if hasattr(trial.model, "reset"):  # a recurrent state would differ from trial to trial
            trial.model.reset()
        try:
            trial.one_batch(0, batch)
            loss: torch.Tensor = trial.loss.detach()
        finally:
            if torch.is_autocast_enabled() and not was_autocast:  # an error left it open
                trial.mixed_precision.autocast.__exit__(None, None, None)
            vars(trial).update(xb=(), yb=(), pred=None, loss=None, loss_grad=None)
        self.was_replayed = any(
            isinstance(cb, TunedStepCallback) and cb.was_replayed for cb in trial.cbs
        )
        return loss


def _by_hand(recipe: Recipe, batch: Any) -> Iterator[str]:
    for option in recipe.options:
        if option == recipes.TRIM:
            yield _TRIMMING.format(lines="\n        ".join(BatchCode(batch).trimming(recipe)))
        elif option == recipes.MIXED:
            yield "learn.to_fp16()" if recipe.scales_loss else "learn.to_bf16()"
        else:
            yield _BY_HAND[option]

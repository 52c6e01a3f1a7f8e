"""The callback that `tune_step` gives a `Learner`."""

from functools import partial
from typing import Any

import torch
from fastai.callback.core import Callback, CancelStepException

from nbgpu import _marks
from nbgpu._fastai.foreach import is_adam, step_adam
from nbgpu._steps.tuning import recipe as recipes
from nbgpu._steps.tuning.forward import TunedForward
from nbgpu._steps.tuning.recipe import Recipe


class TunedStepCallback(Callback):  # type: ignore[misc]
    """Runs each training batch by a recipe. Validation and prediction stay as they were."""

    order = 900  # after the callbacks that change the batch or the gradients, or skip the update
    run_valid = False

    def __init__(self, recipe: Recipe, *, is_trial: bool) -> None:
        self.options = recipe.options
        self._recipe, self._is_trial = recipe, is_trial
        self._forward: TunedForward | None = None

    def before_fit(self) -> None:
        self._forward = TunedForward(self.learn.model, self._recipe, is_trial=self._is_trial)

    def after_fit(self) -> None:
        self._forward = None  # and with it the graphs' memory

    def before_batch(self) -> None:
        learn, recipe = self.learn, self._recipe
        if recipes.TRIM in recipe:
            batch = recipe.trimmed((*learn.xb, *learn.yb))
            learn.xb, learn.yb = batch[: len(learn.xb)], batch[len(learn.xb) :]
        if recipes.CHANNELS_LAST in recipe:
            learn.xb = recipe.placed(learn.xb, next(learn.model.parameters()).device)
        if self._forward and self._forward.is_needed:
            # No event lies around the model's call, so its next call is taken over.
            own = vars(learn.model).get("forward")
            learn.model.forward = partial(_once, learn.model, own, self._forward)

    def before_step(self) -> None:
        if recipes.FOREACH in self._recipe and is_adam(self.learn.opt):
            step_adam(self.learn.opt)
            raise CancelStepException

    def after_batch(self) -> None:
        _marks.tuned_step_ran(self.options, False, None)

    @property
    def was_replayed(self) -> bool:
        return bool(self._forward and self._forward.was_replayed)

    def __reduce__(self) -> Any:
        """An exported learner gets a callback that does nothing, and so needs no nbgpu."""
        return Callback, ()


def _once(model: torch.nn.Module, own: object, forward: TunedForward, *inputs: Any) -> Any:
    if own is None:
        del model.forward
    else:
        vars(model)["forward"] = own
    return forward(*inputs)

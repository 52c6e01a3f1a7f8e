"""`find_batch_size` for a `Learner`, and gradient accumulation that ends with the epoch."""

from functools import partial
from typing import Any

import torch
from fastai.callback.core import CancelBatchException
from fastai.callback.fp16 import AMPMode, MixedPrecision
from fastai.callback.training import GradientAccumulation
from fastai.torch_core import default_device, find_bs, to_float

from nbgpu._fastai.tuned_step import TunedStepCallback
from nbgpu._items.parts import shallow_copy
from nbgpu._machine.accelerator import autocast
from nbgpu._machine.devices import resolve_device
from nbgpu._steps.losses import Guess, Way, returning_loss


class WholeAccumulation(GradientAccumulation):  # type: ignore[misc]
    """Accumulation that also updates on an epoch's short last group, which fastai's carries on."""

    count: int

    def before_step(self) -> None:
        self.count += find_bs(self.learn.yb)
        if self.count < self.n_acc and self.learn.iter + 1 < self.learn.n_iter:
            raise CancelBatchException
        if self.count != self.n_acc:  # each loss was weighed as a part of n_acc samples
            for weight in self.learn.model.parameters():
                if weight.grad is not None:
                    weight.grad.mul_(self.n_acc / self.count)
        self.count = 0


def device_of(learn: Any) -> torch.device:
    """Where `fit` will put the model."""
    device = getattr(learn.dls, "device", default_device())
    return next(learn.model.parameters()).device if device is None else resolve_device(device)


def half_of(learn: Any) -> torch.dtype | None:
    """The type of its mixed precision, if it has that."""
    modes = [cb.amp_mode for cb in learn.cbs if isinstance(cb, MixedPrecision)]
    return torch.bfloat16 if AMPMode.BF16 in modes else torch.float16 if modes else None


def losses(learn: Any, model: torch.nn.Module, loss_fn: Any) -> list[Guess]:
    """Moves a borrowed model as `fit` would, and gives the ways to get its loss.

    Callbacks log and save, so they run only if there is no loss without them, as for text models.
    """
    device = device_of(learn)
    model.to(device)
    if hasattr(loss_fn, "to"):
        loss_fn.to(device)
    left_out = MixedPrecision, TunedStepCallback
    others = [cb for cb in learn.cbs.sorted("order") if not isinstance(cb, left_out)]
    ways = (Way(partial(_loss, learn, loss_fn, callbacks), "") for callbacks in ([], others))
    return [*map(returning_loss, ways)]


def _loss(learn: Any, loss_fn: Any, callbacks: list[Any], model: Any, batch: Any) -> Any:
    half = half_of(learn)
    trial = shallow_copy(learn, model=model, training=True)
    callbacks = [shallow_copy(callback, learn=trial) for callback in callbacks]
    if hasattr(model, "reset"):  # a recurrent state has the last batch's size
        model.reset()
    trial._split(batch)
    with autocast(half or torch.float16, enabled=bool(half)):
        for callback in callbacks:
            callback("before_batch")
        trial.pred = model(*trial.xb)
        for callback in callbacks:
            callback("after_pred")
        return loss_fn(to_float(trial.pred) if half else trial.pred, *trial.yb)

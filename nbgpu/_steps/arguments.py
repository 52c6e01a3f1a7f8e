"""What `find_batch_size` and `tune_step` are given to train."""

from typing import Any, NamedTuple

from torch import nn

from nbgpu._adapters.registry import fastai, fastai_if_in_use
from nbgpu._errors import NbgpuError
from nbgpu._steps.batches import training_loader


class Training(NamedTuple):
    """A model with its batches and loss, and the fastai `Learner` that they are from, if any."""

    model: nn.Module
    loader: Any
    loss_fn: Any
    learner: Any

    @classmethod
    def checked(cls, model: Any, loader: Any, loss_fn: Any, caller: str) -> "Training":
        learner: Any = None
        if fastai_if_in_use() is not None and isinstance(model, fastai().learner_class):
            learner = model
            loader = learner.dls if loader is None else loader
            model, loss_fn = learner.model, learner.loss_func if loss_fn is None else loss_fn
        if not isinstance(model, nn.Module):
            kind = type(model).__name__
            raise NbgpuError(f"The first argument is a {kind}. Pass an nn.Module or a Learner.")
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise NbgpuError(
                f"{caller} would hang on a DistributedDataParallel model. Call it before you wrap "
                "the model, and use the same result in every process."
            )
        if not any(weight.requires_grad for weight in model.parameters()):
            raise NbgpuError(
                "This model has no weights to train. Unfreeze it: model.requires_grad_()."
            )
        if loader is None:
            raise NbgpuError(f"The loader is missing. Call {caller}(model, train_dl, loss_fn).")
        if not (loss_fn is None or callable(loss_fn)):
            raise NbgpuError(f"loss_fn is a {type(loss_fn).__name__}. Pass a function or a module.")
        return cls(model, training_loader(loader, caller), loss_fn, learner)

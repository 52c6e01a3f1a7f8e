"""Copying a fastai loader, and changing the copy without reaching the original."""

import copy
from typing import Any

import torch
from fasttransform import ItemTransform, Pipeline, Transform

from nbgpu._machine.devices import resolve_device
from nbgpu._stores.base import BatchTransform

_PIPELINES = ("after_item", "before_batch", "after_batch")
_LAST = 1000  # fastai sorts transforms by `order`; its Normalize has 99


def ordinary_class(kind: type) -> Any:
    """The class without the mixin of a fix."""
    return getattr(kind, "_ordinary", kind)


def ordinary_state(dl: Any) -> dict[str, object]:
    """A loader's attributes, without those of a fix."""
    return {name: value for name, value in vars(dl).items() if not name.startswith("_nbgpu")}


def ordinary_copy(dl: Any) -> Any:
    """A loader in the same state, without any fix. `new` would reseed it and drop options."""
    made: Any = object.__new__(ordinary_class(type(dl)))
    vars(made).update(ordinary_state(dl), rng=copy.copy(dl.rng), fake_l=copy.copy(dl.fake_l))
    made.fake_l.d = made.fake_l.default = made
    made.fake_l.dataset = made.fake_l
    vars(made.fake_l).pop("__stored_args__", None)  # with fastcore 1, these hold the original
    for name in _PIPELINES:  # a Learner adds to them, which should not reach the original
        if isinstance(pipeline := getattr(dl, name), Pipeline):
            setattr(made, name, copy.copy(pipeline))
            # A copy of fastcore 1's L would share its items.
            getattr(made, name).fs = type(pipeline.fs)([*pipeline.fs])
    return made


def move(dl: Any, device: torch.device) -> None:
    """Moves a copy. fastai moves batch transforms in place, so those it shares are copied first."""
    if isinstance(dl.after_batch, Pipeline) and resolve_device(dl.device or "cpu") != device:
        for place, step in enumerate(dl.after_batch.fs):
            if callable(getattr(step, "to", None)) or getattr(step, "parameters", None):
                dl.after_batch.fs[place] = copy.deepcopy(step)
    dl.to(device)


def set_batch_transform(dl: Any, function: BatchTransform, fix: str) -> None:
    """Makes it the last batch transform, so that `test_dl`, `predict` and `export` have it too."""
    step: Any = function
    if not isinstance(function, Transform):
        step = ItemTransform(lambda batch: function(tuple(batch)), order=_LAST)
    step.given_to = fix  # a cell that is run again replaces it
    steps = dl.after_batch.fs if isinstance(dl.after_batch, Pipeline) else [dl.after_batch]
    others = [other for other in steps if getattr(other, "given_to", None) != fix]
    dl.after_batch = Pipeline([*others, step])

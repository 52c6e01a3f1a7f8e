"""Reads the running step from the user's loop: who owns it, and what it is made of."""

import ast
import re
import sys
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbgpu._user_code.holders import attributes, namespaces, user_frames, value_of, variables_of
from nbgpu._user_code.source import own_statements, scope_at, source_of, spans

FASTAI, TRANSFORMERS, LIGHTNING, ACCELERATE = "fastai", "transformers", "lightning", "accelerate"
_OWNERS = {
    "fastai.learner": FASTAI,
    "transformers.trainer": TRANSFORMERS,
    "lightning.pytorch.trainer.trainer": LIGHTNING,
    "pytorch_lightning.trainer.trainer": LIGHTNING,
    "accelerate.accelerator": ACCELERATE,
}
_LOSS = r"(?i)loss|crit|entropy"
_RESHAPES = r"\.(view|reshape|\w*squeeze|flatten|float|long)\("  # which `tune_step` would not do


@dataclass
class StepCode:
    """What the user's code says of its step. The names are placeholders where none was found."""

    owner: str | None = None  # the library that runs the loop or the backward pass
    weights: str | None = None  # the dtype of most of them
    is_tunable: bool = False  # `tune_step` can stand in for it
    model: str = "model"  # or the Learner
    loss_fn: str | None = "loss_fn"  # None if the model returns its loss
    optimizer: str = "optimizer"
    step: str = "step"  # a name that the loop leaves free


def read_step_code() -> StepCode:
    """Describes the step on the stack. Only during its backward pass is all of it there."""
    code, learner = StepCode(), None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if owner := _OWNERS.get(frame.f_globals.get("__name__", "")):
            code.owner = owner
            learner = variables_of(frame).get("self", learner) if owner == FASTAI else None
    nodes, values = _running_loop()
    named = [*values.values()] if learner is None else [learner]
    models = _models_among(named) or _models_among([attributes(v).get("model") for v in named])
    code.weights = _usual_dtype(models)
    if learner is not None:
        callbacks = [type(each).__name__ for each in attributes(learner).get("cbs", ())]
        code.is_tunable = "GradientAccumulation" not in callbacks
        code.model = _name_of(learner, values) or "learn"
    elif not code.owner and len(models) < 2 and (optimizer := _sole_optimizer(nodes, values)):
        code.is_tunable = not any(
            isinstance(m, nn.parallel.DistributedDataParallel) for m in models
        )
        code.model = (_name_of(models[0], values) if models else None) or code.model
        code.optimizer = _name_of(values[optimizer], values) or optimizer
        code.loss_fn = _loss_function(nodes, values)
        code.step = "fast_step" if "step" in values else "step"
    return code


def _running_loop() -> tuple[list[ast.AST], dict[str, object]]:
    """The code of the innermost loop and of the calls under way in it, and its names' values."""
    nodes: list[ast.AST] = []
    values: dict[str, object] = {}
    for frame in reversed(user_frames()):
        line = frame.f_lineno or 0
        scope = scope_at(source_of(frame.f_code.co_filename), line)
        around = [each for each in own_statements(scope) if spans(each, line)]
        loops = [each for each in around if isinstance(each, ast.For | ast.While)]
        parts = loops[-1:] or (around[-1:] if isinstance(scope, ast.Module) else scope.body)
        own = [node for part in parts for node in ast.walk(part)]
        variables = frame.f_globals | variables_of(frame)
        names = (node for node in own if isinstance(node, ast.Name | ast.Attribute))
        values = {ast.unparse(node): value_of(node, variables) for node in names} | values
        nodes += own
        if loops:
            break
    return nodes, values


def _models_among(values: list[Any]) -> list[nn.Module]:
    modules = {id(each): each for each in values if issubclass(type(each), nn.Module)}
    return [each for each in modules.values() if next(each.parameters(), None) is not None]


def _usual_dtype(models: list[nn.Module]) -> str | None:
    sizes = Counter[torch.dtype]()
    for weight in (each for model in models for each in model.parameters()):
        if not isinstance(weight, nn.UninitializedParameter) and weight.dtype.is_floating_point:
            sizes[weight.dtype] += weight.numel()
    return str(sizes.most_common(1)[0][0]).removeprefix("torch.") if sizes else None


def _sole_optimizer(nodes: list[ast.AST], values: dict[str, object]) -> str | None:
    """The optimizer, if each backward pass has one update, on gradients that are not clipped."""
    found = {
        id(v): name for name, v in values.items() if issubclass(type(v), torch.optim.Optimizer)
    }
    calls = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    backwards = sum(call.endswith(".backward") for call in calls)
    if len(found) != 1 or backwards != 1 or any("clip_grad" in call for call in calls):
        return None
    (name,) = found.values()
    if isinstance(values[name], torch.optim.LBFGS):  # its step runs the passes, many times
        return None
    for branch in (ast.unparse(node) for node in nodes if isinstance(node, ast.If)):
        if (f"{name}.step(" in branch or f".step({name})" in branch) and ".backward(" not in branch:
            return None
    return name


def _loss_function(nodes: list[ast.AST], values: dict[str, object]) -> str | None:
    """The function that makes the whole loss from an output and a target."""
    results = [node.value for node in nodes if isinstance(node, ast.Assign | ast.Attribute)]
    calls = {ast.unparse(each.func): each for each in results if isinstance(each, ast.Call)}
    losses = [
        name
        for name, call in calls.items()
        if len(call.args) == 2 and re.search(_LOSS, f"{name} {type(values.get(name)).__name__}")
    ]
    stored = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    if stored.count("loss") < 2:  # or a penalty is added, which a name would seem to include
        match losses:
            case [name] if not (
                calls[name].keywords or re.search(_RESHAPES, ast.unparse(calls[name]))
            ):
                return name if values.get(name) is None else _name_of(values[name], values) or name
            case [] if any(getattr(each, "attr", None) == "loss" for each in results):
                return None
    return "your_loss_fn"


def _name_of(value: object, written: dict[str, object]) -> str | None:
    """Its outermost name, since a function that trains for one epoch is no place to tune in."""
    space = next(namespaces(lambda each: each is value), None)
    names = [holder.name for holder in space.holders] if space else []
    return min(names, key=lambda name: name not in written, default=None)

"""Reads the running step from the user's loop: who owns it, and what it is made of."""

import ast
import re
import sys
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn, optim

from nbgpu._user_code.holders import attributes, namespaces, user_frames, value_of, variables_of
from nbgpu._user_code.loss import written_loss
from nbgpu._user_code.source import own_statements, scope_at, source_of, spans

FASTAI, TRANSFORMERS, LIGHTNING, ACCELERATE = "fastai", "transformers", "lightning", "accelerate"
_OWNERS = {
    "fastai.learner": FASTAI,
    "transformers.trainer": TRANSFORMERS,
    "lightning.pytorch.trainer.trainer": LIGHTNING,
    "pytorch_lightning.trainer.trainer": LIGHTNING,
    "accelerate.accelerator": ACCELERATE,
}
_USUAL_LOSSES = (
    r"(?P<loss_fn>[\w.]+)\((?P<model>[\w.]+)\(batch\[0\]\), batch\[1\]\)",
    r"(?P<model>[\w.]+)\(\*\*batch\)\.loss",
)
OWN_LOSS = "lambda model, batch: ..."  # for the user to fill in


@dataclass
class StepCode:
    """What the user's code says of its step. The names are placeholders where none was found."""

    owner: str | None = None  # the library that runs the loop or the backward pass
    weights: str | None = None  # the dtype of most of them
    is_tunable: bool = False  # `tune_step` can stand in for it
    model: str = "model"  # or the Learner
    loss_fn: str | None = "loss_fn"  # None if the model returns its loss
    optimizer: str = "optimizer"
    max_grad_norm: str | None = None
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
        distributed = nn.parallel.DistributedDataParallel
        code.is_tunable = not any(isinstance(model, distributed) for model in models)
        code.model = (_name_of(models[0], values) if models else None) or code.model
        code.optimizer = _name_of(values[optimizer], values) or optimizer
        code.loss_fn = _loss_function(nodes, values)
        code.max_grad_norm = next(map(_clipping_norm, _clippings(nodes)), None)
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
    """The optimizer, if each backward pass has one update, on gradients clipped by norm at most."""
    found = {id(v): name for name, v in values.items() if issubclass(type(v), optim.Optimizer)}
    calls = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    backwards = sum(call.endswith(".backward") for call in calls)
    norms = [*map(_clipping_norm, _clippings(nodes))]
    if len(found) != 1 or backwards != 1 or len(norms) > 1 or None in norms:
        return None
    (name,) = found.values()
    if isinstance(values[name], optim.LBFGS):  # its step runs the passes, many times
        return None
    for branch in (ast.unparse(node) for node in nodes if isinstance(node, ast.If)):
        if (f"{name}.step(" in branch or f".step({name})" in branch) and ".backward(" not in branch:
            return None
    return name


def _clippings(nodes: list[ast.AST]) -> list[ast.Call]:
    return [n for n in nodes if isinstance(n, ast.Call) and "clip_grad" in ast.unparse(n.func)]


def _clipping_norm(call: ast.Call) -> str | None:
    """The limit's source, if the call is a plain `clip_grad_norm_(weights, limit)`."""
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    is_plain = "clip_grad_norm" in ast.unparse(call.func) and len(arguments) == 2
    return ast.unparse(arguments[1]) if is_plain else None


def _loss_function(nodes: list[ast.AST], values: dict[str, object]) -> str | None:
    """What to pass as `loss_fn`: a name or nothing, if `tune_step` then does as the loop does."""
    loop = next((node for node in nodes if isinstance(node, ast.For)), None)
    loss = written_loss(loop, values) if loop else ""
    for pattern in _USUAL_LOSSES:
        if (found := re.fullmatch(pattern, loss)) and _models_among([values.get(found["model"])]):
            if not (name := found.groupdict().get("loss_fn")):
                return None
            return name if values.get(name) is None else _name_of(values[name], values) or name
    return OWN_LOSS


def _name_of(value: object, written: dict[str, object]) -> str | None:
    """Its outermost name, since a function that trains for one epoch is no place to tune in."""
    space = next(namespaces(lambda each: each is value), None)
    names = [holder.name for holder in space.holders] if space else []
    return min(names, key=lambda name: name not in written, default=None)

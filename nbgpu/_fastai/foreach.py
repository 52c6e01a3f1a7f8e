"""fastai's Adam, updating many weights in each kernel in place of one."""

from collections import defaultdict
from typing import Any

import torch
from fastai import optimizer as fastais

_ADAM = [
    (fastais.weight_decay, {}),
    (fastais.average_grad, {"dampening": True}),
    (fastais.average_sqr_grad, {}),
    (fastais.step_stat, {}),
    (fastais.adam_step, {}),
]


def is_adam(optimizer: Any) -> bool:
    """Whether it is fastai's default optimizer, with its decoupled weight decay."""
    if type(optimizer) is not fastais.Optimizer:
        return False
    return [(getattr(cb, "func", cb), getattr(cb, "keywords", {})) for cb in optimizer.cbs] == _ADAM


@torch.no_grad()
def step_adam(optimizer: Any) -> None:
    """Does what `optimizer.step()` would, on the same state, so that checkpoints stay fastai's."""
    for weights, settings in zip(optimizer.param_lists, optimizer.hypers, strict=True):
        alike = defaultdict(list)
        for weight in weights:
            if weight.grad is not None:
                state = optimizer.state[weight]
                if "step" not in state:
                    zeros = {name: torch.zeros_like(weight) for name in ("grad_avg", "sqr_avg")}
                    state.update(zeros, step=0)
                state["step"] += 1
                key = state["step"], settings.get("do_wd", state.get("do_wd", True))
                alike[key].append((weight, weight.grad, state["grad_avg"], state["sqr_avg"]))
        for (step, decays), rows in alike.items():
            _update(rows, settings, step, decays)


def _update(rows: list[Any], settings: dict[str, float], step: int, decays: bool) -> None:
    weights, gradients, averages, squares = map(list, zip(*rows, strict=True))
    rate, momentum, square_momentum = (float(settings[key]) for key in ("lr", "mom", "sqr_mom"))
    if decays and settings["wd"]:
        torch._foreach_mul_(weights, 1 - rate * float(settings["wd"]))
    torch._foreach_lerp_(averages, gradients, 1 - momentum)
    torch._foreach_mul_(squares, square_momentum)
    torch._foreach_addcmul_(squares, gradients, gradients, 1 - square_momentum)
    spreads = torch._foreach_div(squares, 1 - square_momentum**step)
    torch._foreach_sqrt_(spreads)
    torch._foreach_add_(spreads, float(settings["eps"]))
    torch._foreach_addcdiv_(weights, averages, spreads, -rate / (1 - momentum**step))

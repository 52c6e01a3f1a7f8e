"""The optimizer's part of a step: its kernels, gradient scaling and clipping."""

from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from nbgpu._machine.graphs import Pool, Replay
from nbgpu._steps.borrowing import weights_of
from nbgpu._steps.tuning.recipe import FOREACH, FUSED, Recipe, lay_out_state
from nbgpu._steps.tuning.replays import Replays

_KNOWN = (optim.SGD, optim.Adam, optim.AdamW)  # whose insides nbgpu relies on, unlike a wrapper's


def kernels_of(optimizer: Any) -> list[dict[str, Any]]:
    """Each group's choice of kernels."""
    groups = optimizer.param_groups
    return [{key: group[key] for key in (FUSED, FOREACH) if key in group} for group in groups]


def set_kernels(optimizer: Any, recipe: Recipe, own: list[dict[str, Any]]) -> None:
    """Makes an optimizer as if it had been built with the recipe's `fused` or `foreach`."""
    for group, flags in zip(optimizer.param_groups, own, strict=True):
        if FUSED in recipe or FOREACH in recipe:
            flags = {key: True if key in recipe else None for key in flags}
        group.update(flags)
        if FUSED in group:  # whose kernels count the steps on the device
            is_on_device = group[FUSED] or group.get("capturable")
            for weight in group["params"]:
                state = optimizer.state.get(weight, {})
                if isinstance(state.get("step"), torch.Tensor):
                    state["step"] = state["step"].to(weight.device if is_on_device else "cpu")


class Update:
    """Clips the gradients and steps the optimizer.

    While no schedule changes its settings, torch's SGD or fused Adam may do so from a CUDA graph.
    """

    def __init__(
        self, optimizer: Any, scaler: torch.amp.GradScaler | None, max_grad_norm: float | None
    ) -> None:
        self._optimizer, self._scaler, self._max_grad_norm = optimizer, scaler, max_grad_norm
        self._state = optimizer.state

    def replays(self, device: torch.device, *, is_trial: bool) -> Replays[Replay] | None:
        """A keeper for the update's graph, if it can have one. The gradients must not move."""
        if self._scaler or type(self._optimizer) not in _KNOWN:
            return None
        # A schedule that acts at each step makes it give up, which costs too little for a warning.
        return Replays([self._optimizer], device, is_trial=is_trial, is_quiet=True)

    def __call__(self, replays: Replays[Replay] | None) -> bool:
        """Updates the weights, and tells whether a graph did it."""
        optimizer = self._optimizer
        if optimizer.state is not self._state:  # a checkpoint was loaded
            lay_out_state(optimizer)
            self._state = optimizer.state
        replay = replays.get((), self._capture) if replays and self._is_capturable() else None
        (replay or self._run)()
        return replay is not None

    def _run(self) -> None:
        optimizer, scaler = self._optimizer, self._scaler
        if type(optimizer) is optim.SGD:
            _start_momentum(optimizer)
        if scaler:
            scaler.unscale_(optimizer)
        if self._max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(weights_of(optimizer), self._max_grad_norm)
        if not scaler:
            optimizer.step()
            return
        if type(optimizer) in _KNOWN:  # as its constructor says it: the scaler need not wait
            optimizer._step_supports_amp_scaling = _is_fused(optimizer)
        scaler.step(optimizer)
        scaler.update()

    def _is_capturable(self) -> bool:
        optimizer = self._optimizer
        own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
        hooks = any(own) or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        if type(optimizer) is optim.SGD:  # which would wait to read a rate that is a tensor
            return not hooks and not any(torch.is_tensor(g["lr"]) for g in optimizer.param_groups)
        return not hooks and _is_fused(optimizer)

    def _capture(self, pool: Pool, guard: object) -> Replay:
        # Fused Adam is the same either way, but refuses to be captured without this flag.
        groups = [each for each in self._optimizer.param_groups if each.get("capturable") is False]
        try:
            _set_capturable(groups, True)
            return pool.capture(self._run)[0]
        finally:
            _set_capturable(groups, False)


def _set_capturable(groups: list[dict[str, Any]], value: bool) -> None:
    for group in groups:
        group["capturable"] = value


def _is_fused(optimizer: Any) -> bool:
    return all(group.get(FUSED) for group in optimizer.param_groups)


def _start_momentum(optimizer: optim.SGD) -> None:
    """Gives a momentum of zero to each weight that lacks one.

    Fused SGD mishandles a missing momentum: after an unfreezing, or a skipped first step.
    """
    for group in optimizer.param_groups:
        for weight in group["params"] if group[FUSED] and group["momentum"] else ():
            if weight.grad is not None and optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

"""CUDA graphs of a function, which are replayed only while they do what the function would."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch
from torch import nn

from nbgpu._engine.background import settle_all
from nbgpu._errors import NbgpuWarning
from nbgpu._items.rng import Generators
from nbgpu._machine.graphs import DryRun, Pool, forget_streams
from nbgpu._one_off import standalone
from nbgpu._steps.tuning.guard import Guard
from nbgpu._steps.tuning.trimming import MOST_WIDTHS
from nbgpu._tryout import first_line

Graph = TypeVar("Graph")

WARM_UP = 2  # plain runs before a capture, in which libraries set themselves up
_MOST_GRAPHS = MOST_WIDTHS + 1  # the last is for an epoch's short batch
_MOST_KEYS = 1000
_FREE_CHANGES, _REPLAYS_A_CHANGE = 8, 20  # beyond these, capturing anew costs more than it saves
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


class NotCapturable(Exception):
    """A graph would not do what the step does. The message says why."""


class Replays(Generic[Graph]):
    """A graph for each key, such as a batch's shapes, once that has come up often enough.

    When anything that `roots` lead to changes, the graphs are dropped and captured anew. If graphs
    cannot work, a trial raises `NotCapturable` and training warns, unless it `is_quiet`.
    """

    def __init__(
        self, roots: list[object], device: torch.device, *, is_trial: bool, is_quiet: bool = False
    ) -> None:
        self._roots, self._device = roots, device
        self._is_trial, self._is_quiet = is_trial, is_quiet
        self._changes = self._replays = 0
        self._has_captured = self._is_given_up = False
        self._forget()

    def get(self, key: Hashable, capture: Callable[[Pool, Guard], Graph]) -> Graph | None:
        """The graph to replay now, or None if the function must run as it is."""
        if self._is_given_up or key is None:
            return None
        if not (self._guard and self._guard.holds()) and not self._restart():
            return None
        if (graph := self._graphs.get(key)) is None and self._is_due(key):
            graph = self._captured(capture)
            if graph is not None:
                self._graphs[key] = graph
        self._replays += graph is not None
        return graph

    def _forget(self) -> None:
        self._guard: Guard | None = None
        self._graphs: dict[Hashable, Graph] = {}
        self._seen = Counter[Hashable]()
        self._pool = Pool(self._device)

    def _restart(self) -> bool:
        self._forget()
        self._changes += 1
        # A trial changes the layout and the optimizer itself, and sees whether replays come.
        if not self._is_trial and self._changes > _FREE_CHANGES + self._replays / _REPLAYS_A_CHANGE:
            self._give_up("an attribute or variable that the step reads keeps changing")
            return False
        self._guard = Guard([*self._roots, *_GLOBAL_HOOKS])
        return True

    def _is_due(self, key: Hashable) -> bool:
        if key in self._seen or len(self._seen) < _MOST_KEYS:
            self._seen[key] += 1
        return self._seen[key] > WARM_UP and len(self._graphs) < _MOST_GRAPHS

    def _captured(self, capture: Callable[[Pool, Guard], Graph]) -> Graph | None:
        assert self._guard
        settle_all()  # or the draws of a prefetching thread would pass for the step's
        generators = Generators(self._guard.parts, gpus=False)
        try:
            if any(_GLOBAL_HOOKS) or any(map(_has_hooks, self._guard.parts)):
                raise NotCapturable("a graph would skip the model's hooks")
            with standalone(), generators.preserved():
                before = generators.mark()
                if self._is_trial and not self._has_captured:
                    capture(DryRun(self._device), self._guard)
                graph = capture(self._pool, self._guard)
                if generators.mark() != before:
                    raise NotCapturable(
                        "the step draws random numbers on the CPU, which a graph cannot"
                    )
            self._has_captured = True
            return graph
        except Exception as error:  # if it is the model's own, the plain step raises it again
            reason = _reason(error)
        self._give_up(reason)
        return None

    def _give_up(self, reason: str) -> None:
        self._forget()
        self._is_given_up = True
        if self._is_quiet:
            return
        if self._is_trial:
            raise NotCapturable(reason)
        message = f"The step goes on without CUDA graphs: {reason}."
        warnings.warn(message, NbgpuWarning, stacklevel=5)


def _reason(error: Exception) -> str:
    if isinstance(error, NotCapturable):
        return str(error)
    if any(words in str(error) for words in ("synchronizing", "is capturing", "during CUDA graph")):
        return "the capture failed, since the step waits for the GPU, as .item() or x[mask] does"
    return f"the capture failed ({first_line(error)})"


def _has_hooks(part: object) -> bool:
    if isinstance(part, torch.Tensor):
        return bool(part._backward_hooks or part._post_accumulate_grad_hooks)
    return isinstance(part, nn.Module) and any(getattr(part, name, None) for name in _HOOKS)


def weights_to_capture(guard: Guard) -> list[torch.Tensor]:
    """The tensors that a backward pass may give gradients to, made ready for a capture."""
    weights = [tensor for tensor in guard.tensors if tensor.is_leaf and tensor.requires_grad]
    forget_streams(weights)
    return weights

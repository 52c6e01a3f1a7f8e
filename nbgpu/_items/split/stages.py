"""What is left to do to an image or a mask: calls of pipelines, and the operations after them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._batches import flatten, unflatten
from nbgpu._items import pipelines
from nbgpu._items.pipelines import Call, Pipeline
from nbgpu._items.source import Item
from nbgpu._items.split.deferring import Deferred

Key = int | str  # an argument's position or keyword
Values = dict[Key, Any]
MODULES = {"np": np, "torch": torch}

# The operations that can be recorded: methods by their names, and functions after their module's.
CASTS = {
    *("astype", "bool", "byte", "double", "float", "half", "int", "long", "to", "type"),
    *("clone", "contiguous", "copy", "detach", "numpy"),
    *("np.array", "np.asarray", "np.ascontiguousarray"),
    *("torch.as_tensor", "torch.from_numpy", "torch.tensor"),
}
VIEWS = {
    *("__getitem__", "flatten", "movedim", "permute", "reshape", "squeeze", "swapaxes"),
    *("expand", "transpose", "unsqueeze", "view"),
    *("np.expand_dims", "np.moveaxis", "np.squeeze", "np.swapaxes", "np.transpose"),
    *("torch.permute", "torch.squeeze", "torch.unsqueeze"),
}
IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "add_", "sub_", "mul_", "div_"}
ARITHMETIC = {
    *(f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv") for side in ("", "r")),
    *("__floordiv__", "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
    *("add", "sub", "mul", "div", "clamp", "clip", "np.clip", "torch.clamp", *IN_PLACE),
}
OPERATIONS = CASTS | VIEWS | ARITHMETIC | {"repeat"}


class Steps(NamedTuple):
    """A pipeline's steps from `start` on. With a `start` of 0 it may be a single step."""

    pipeline: Pipeline
    start: int

    def __call__(self, values: Values) -> Values:
        if named := {key: value for key, value in values.items() if isinstance(key, str)}:
            return dict(pipelines.run_from(*self, Call((), named)))
        result = pipelines.run_from(*self, Call(tuple(values[key] for key in sorted(values)), {}))
        return dict(enumerate(result if len(values) > 1 else [result]))

    def identity(self) -> object:
        return id(self.pipeline), self.start


class Operation(NamedTuple):
    """One of `OPERATIONS`, with the arguments that follow the image."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, values: Values) -> Values:
        module, _, name = self.name.rpartition(".")
        function = getattr(MODULES[module] if module else type(values[0]), name)
        return {0: function(values[0], *self.args, **self.kwargs)}

    def identity(self) -> object:
        constants = (*self.args, *self.kwargs.values())
        exact = [(each.dtype, each.tolist()) if is_array(each) else each for each in constants]
        return self.name, *self.kwargs, repr(exact)


class Stage(NamedTuple):
    """A value goes through the item's action of this `number`, as its argument `key`."""

    number: int
    key: Key
    action: Steps | Operation


class Traced(Deferred):
    """Stands for what `stages` make of `value`. An image and its mask share a stage's number."""

    __slots__ = ("stages",)

    def __init__(self, value: Any, stages: tuple[Stage, ...]) -> None:
        first = stages[0].action
        assert isinstance(first, Steps)
        super().__init__(first.pipeline, first.start, value)
        self.stages = stages


Performer = Callable[[Stage, Values], Values]


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor)


def identity(stages: Iterable[Stage]) -> tuple[object, ...]:
    """Equal for stages that do the same."""
    return tuple((stage.number, stage.key, stage.action.identity()) for stage in stages)


def as_written(stage: Stage, values: Values) -> Values:
    return stage.action(values)


def replay(
    chains: Mapping[int, Iterable[Stage]], leaves: list[Any], perform: Performer = as_written
) -> list[Any]:
    """Takes the leaves at some places through their stages. Each action runs once, in its turn."""
    turns: dict[int, dict[int, Stage]] = {}
    for place, stages in chains.items():
        for stage in stages:
            turns.setdefault(stage.number, {})[place] = stage
    for _, turn in sorted(turns.items()):
        values = {stage.key: leaves[place] for place, stage in turn.items()}
        results = perform(next(iter(turn.values())), values)
        for place, stage in turn.items():
            leaves[place] = results[stage.key]
    return leaves


def stages_of(leaf: Deferred, place: int) -> tuple[Stage, ...]:
    if isinstance(leaf, Traced):
        return leaf.stages
    key = "image" if pipelines.takes_keywords(leaf.pipeline) else 0
    return (Stage(place, key, Steps(leaf.pipeline, leaf.start)),)


def finished(fixed: Item) -> Item:
    """The item, with each `Traced` leaf worked out."""
    leaves, structure = flatten(fixed)
    chains = {n: leaf.stages for n, leaf in enumerate(leaves) if isinstance(leaf, Traced)}
    values = [leaf.value if isinstance(leaf, Traced) else leaf for leaf in leaves]
    return unflatten(structure, iter(replay(chains, values)))

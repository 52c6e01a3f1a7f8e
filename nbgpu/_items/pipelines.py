"""Lists of transforms: the `Compose` of torchvision and Albumentations, and fastai's `Pipeline`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbgpu._items.parts import package, shallow_copy

Pipeline = Any  # the libraries' classes share no base, and are not imported

# Matched by exact name: a subclass may call its steps differently, and nothing gets imported.
_ALBUMENTATIONS = "albumentations.core.composition.Compose"
_STEPS_ATTRIBUTE = {
    _ALBUMENTATIONS: "transforms",
    "torchvision.transforms.transforms.Compose": "transforms",
    "torchvision.transforms.v2._container.Compose": "transforms",
    "fasttransform.transform.Pipeline": "fs",
}


class Call(NamedTuple):
    """Arguments that wait for their function."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def is_pipeline(value: Any) -> bool:
    """Whether `value` always calls each of its steps in turn."""
    return type_name(value) in _STEPS_ATTRIBUTE and (not takes_keywords(value) or value.p >= 1)


def takes_keywords(pipeline: Pipeline) -> bool:
    return package(pipeline) == "albumentations"


def steps_attribute(pipeline: Pipeline) -> str:
    return _STEPS_ATTRIBUTE[type_name(pipeline)]


def steps(pipeline: Pipeline) -> list[Any]:
    """A pipeline's steps. Any other transform is its own one step."""
    return list(vars(pipeline)[steps_attribute(pipeline)]) if is_pipeline(pipeline) else [pipeline]


def run_before(pipeline: Pipeline, start: int, call: Call) -> Call:
    """Runs the steps before `start`, and gives the arguments for the rest."""
    if not start:
        return call
    first = with_steps(pipeline, steps(pipeline)[:start])
    if takes_keywords(pipeline):
        return Call((), first(**{**call.kwargs, "force_apply": True}))  # forced, so no draw
    result = first(*call.args)
    return Call(tuple(result) if len(call.args) > 1 else (result,), {})


def run_from(transform: Any, start: int, call: Call) -> Any:
    """Runs the steps from `start` on. With a `start` of 0, `transform` may be any callable."""
    if start:
        transform = with_steps(transform, list(vars(transform)[steps_attribute(transform)])[start:])
    return transform(*call.args, **call.kwargs)


def idle_generators(parts: Sequence[Any]) -> set[int]:
    """The ids of generators whose draws decide nothing.

    Albumentations' `Compose` tosses a coin on every call, even when its `p` is 1.
    """
    tossers = {id(part) for part in parts if takes_keywords(part) and is_pipeline(part)}
    coins: dict[bool, set[int]] = {True: set(), False: set()}
    for part in parts:
        if type_name(part).startswith("albumentations.") and hasattr(part, "py_random"):
            coins[id(part) in tossers].add(id(part.py_random))
    return coins[True] - coins[False]


def with_steps(pipeline: Pipeline, chosen: list[Any]) -> Pipeline:
    """A copy of a pipeline that runs these steps."""
    return shallow_copy(pipeline, **{steps_attribute(pipeline): chosen})

"""The batched version of a step such as `Lambda(lambda x: x * 2 - 1)`, from a trace of it."""

import dis
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch

from nbgpu._augment import operations
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step, library_of
from nbgpu._augment.values import Value, copy_of
from nbgpu._items.split.proxy import Proxy, Tape
from nbgpu._items.split.stages import Operation, Steps

_LOOKS_OUTSIDE = {"COPY_FREE_VARS", "IMPORT_NAME", "LOAD_GLOBAL", "MAKE_FUNCTION"}


class Operations(Step):
    """Runs the recorded operations of a user's function."""

    is_random, is_cheap = False, True

    def __init__(self, equals: list[operations.Batched]) -> None:
        self._equals = equals

    def __call__(self, images: Images) -> Images:
        pixels = images.pixels
        for equal in self._equals:
            pixels = equal(pixels)
        return images.with_pixels(pixels.contiguous())  # later steps write over an `expand`


def recognise(step: Any, value: Value) -> Step | None:
    """The batched version of a function of the tensor and of literals alone.

    Such a function can neither draw nor change.
    """
    is_lambda = library_of(step) in ("v1", "v2") and type(step).__name__ == "Lambda"
    function = step.lambd if is_lambda else step
    if not (isinstance(value, torch.Tensor) and _is_self_contained(function)):
        return None
    with suppress(Exception):  # it does something that cannot be recorded, or batched
        tape, equals = Tape({}), []
        result = function(tape.record(Steps(_unchanged, 0), {0: value})[0])
        assert type(result) is Proxy
        for stage in tape.fixed_part(result).stages[1:]:
            assert isinstance(stage.action, Operation)
            equals.append(operations.batched(stage.action, value))
            value = stage.action({0: copy_of(value)})[0]
        return Operations(equals)
    return None


def _is_self_contained(function: object) -> bool:
    if not isinstance(function, FunctionType) or function.__defaults__ or function.__kwdefaults__:
        return False
    return _LOOKS_OUTSIDE.isdisjoint(each.opname for each in dis.get_instructions(function))


def _unchanged(value: Value) -> Value:
    return value

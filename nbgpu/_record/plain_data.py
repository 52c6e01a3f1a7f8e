"""Rebuilds dataclasses from JSON, checking each value against its annotation."""

import dataclasses
import math
import types
import typing
from typing import Any


def rebuild(kind: Any, value: Any, where: str) -> Any:
    """`value` as a `kind`. The ValueError names the place that is wrong."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # only ever `something | None`
        return None if value is None else rebuild(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [rebuild(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: rebuild(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        # Fields that a file lacks take their defaults, and those from a later release are skipped.
        hints = typing.get_type_hints(kind)
        fields = {n: rebuild(hints[n], value[n], f"{where}.{n}") for n in hints if n in value}
        try:
            return kind(**fields)
        except TypeError:
            raise ValueError(f"{where} is incomplete") from None
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return value
    if kind is not float and type(value) is kind:
        return value
    raise ValueError(f"{where} holds {value!r:.40}")

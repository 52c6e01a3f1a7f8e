"""Reading and setting a value in any holder: an object, a class, a container or a closure."""

import types
from typing import Any

import numpy as np
import torch

from nbgpu._items.parts import held_by

Slot = tuple[object, object]  # an object, and the name, key or index of a value in it


def value_of(slot: Slot) -> Any:
    """What is in a slot, or None."""
    holder, key = slot
    return holder if key is ... else contents_of(holder).get(key)


def assign(slot: Slot, value: Any) -> None:
    """Puts a value into a slot, without running the holder's own `__setattr__`."""
    holder: Any = slot[0]
    key: Any = slot[1]
    if isinstance(holder, type | types.CellType):
        setattr(holder, key, value)
    elif isinstance(holder, dict | list | np.ndarray | torch.Tensor):
        holder[key] = value
    else:
        vars(holder)[key] = value


def contents_of(holder: object) -> dict[Any, object]:
    if isinstance(holder, types.CellType):
        return dict(zip(["cell_contents"], held_by(holder), strict=False))
    if isinstance(holder, list):
        return dict(enumerate(holder))
    return dict(holder if isinstance(holder, dict) else vars(holder))

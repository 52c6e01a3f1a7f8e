"""Shrinking the images in the fixed part of an item, wherever the split has left them."""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from nbgpu._batches import Structure, as_tensor, flatten, is_dense, unflatten
from nbgpu._errors import NbgpuError
from nbgpu._items.pipelines import type_name
from nbgpu._items.shrink.pictures import Size, pictures_in
from nbgpu._items.source import Item
from nbgpu._items.split.deferring import Deferred
from nbgpu._items.split.pausing import InFunction, InTransform

Leaves = list[tuple[str, Any]]  # each with the key or variable that it is under, or ""

_PLACES = re.compile("box|point|landmark|coord|size|shape|area|width|height|^[wh]$|^[xy](m..|[12])")
_NO_PLACES = re.compile("label|class|categor|token|(^|_)ids?$")
_NEAR_CORNER = 0.05  # of the shorter side: smaller numbers are taken for something else


class Mismatch(NbgpuError):
    """The refusal for an item in which something would not match its smaller image."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"shrink= cannot be used, since {what}. Resize the image in the dataset instead, right "
            "after reading it, and scale its boxes or points too. shrink= does work with "
            "coordinates from 0 to 1, and with torchvision's BoundingBoxes."
        )


def shrunk(kept: Item, side: int) -> Item:
    """The fixed part, with no image whose shorter side is over `side`."""
    leaves = leaves_of(kept)
    pictures, made = pictures_in(leaves), dict[int, Any]()
    for picture in pictures:
        if id(picture.value) not in made and min(picture.size) > side:
            is_mask = picture.is_called_mask if picture is pictures[0] else picture.may_be_mask
            made[id(picture.value)] = picture.resized(scaled(picture.size, side), is_mask=is_mask)
    for _, value in leaves if made else ():
        if has_canvas(value):
            resize = sys.modules["torchvision.transforms.v2.functional"].resize
            made[id(value)] = resize(value, list(scaled(value.canvas_size, side)))
    return mapped(lambda _, value: made.get(id(value), value), kept) if made else kept


def scaled(size: Size, side: int) -> Size:
    factor = min(1.0, side / min(size))
    return round(size[0] * factor), round(size[1] * factor)


def has_canvas(value: object) -> bool:
    """Whether it is torchvision's boxes or keypoints, which torchvision can scale."""
    is_typed = type_name(value).startswith("torchvision.") and hasattr(value, "canvas_size")
    return is_typed and "torchvision.transforms.v2.functional" in sys.modules


def ensure_nothing_is_in_pixels(item: Item, index: int, side: int) -> None:
    """Refuses what seems to be measured in the pixels of an image that is to be shrunk."""
    leaves = leaves_of(item)
    pictures, numbers = pictures_in(leaves), defaultdict[str, list[float]](list)
    if not any(min(picture.size) > side for picture in pictures):
        return
    if len({picture.size for picture in pictures}) > 1:
        raise Mismatch(f"item {index} has images of several sizes, which it would scale unequally")
    known, (short, long) = {id(each.value) for each in pictures}, sorted(pictures[0].size)
    for name, value in leaves:
        is_index = type(value) is int and value == index
        if not (id(value) in known or has_canvas(value) or is_index):
            numbers[name] += _numbers_in(value)
    for name, values in numbers.items():
        largest = max(values, default=0)
        is_inside = len(values) > 1 and largest <= long and not _NO_PLACES.search(name.lower())
        if largest > max(2, _NEAR_CORNER * short) and (is_inside or _PLACES.search(name.lower())):
            what = repr(name) if name else f"a number, {largest:g},"
            raise Mismatch(f"{what} in item {index} seems to be in pixels, and would not shrink")


def leaves_of(item: Item) -> Leaves:
    leaves: Leaves = []
    mapped(lambda name, value: leaves.append((name, value)) or value, item)  # type: ignore[func-returns-value]
    return leaves


def mapped(function: Callable[[str, Any], Any], item: Item, name: str = "") -> Item:
    """The item with `function(name, value)` for each value, even in what awaits random steps."""
    if isinstance(item, InFunction):
        pairs = item.pause.variables.items()
        variables = {k: v if k == "self" else mapped(function, v, k) for k, v in pairs}
        pause = item.pause._replace(variables=variables)
        return InFunction(item.number, pause, mapped(function, item.inner))
    if isinstance(item, InTransform):
        return item._replace(call=mapped(function, item.call))
    if isinstance(item, Deferred):
        made, stages = copy.copy(item), getattr(item, "stages", None)
        key = stages[0].key if stages else None
        made.value = mapped(function, item.value, key if isinstance(key, str) else name)
        return made
    leaves, structure = flatten(item)
    if structure is None:
        return function(name, item)
    named = zip(leaves, _names(structure, name), strict=True)
    return unflatten(structure, (mapped(function, *each) for each in named))


def _names(structure: Structure, name: str) -> Iterator[str]:
    if structure is None:
        yield name
        return
    for place, child in enumerate(structure.children):
        yield from _names(child, str(structure.keys[place]) if structure.keys else name)


def _numbers_in(value: object) -> list[float]:
    if isinstance(value, torch.Tensor) and is_dense(value) and not value.is_complex():
        value = as_tensor(value).cpu().double().numpy()
    array = np.ravel(value if isinstance(value, int | float | np.ndarray | np.number) else [])
    return array[np.isfinite(array)].tolist() if array.dtype.kind in "iuf" else []

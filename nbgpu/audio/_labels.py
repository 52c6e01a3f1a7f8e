"""Turning labels of any form, such as names or lists of them, into one tensor."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from nbgpu._errors import NbgpuError
from nbgpu.audio._checks import as_list

Classes = list[Any] | None
_SEVERAL = (list, tuple, set, frozenset, dict)


def encode_labels(labels: Any, classes: Classes, length: int) -> tuple[torch.Tensor, Classes]:
    """One row for each label, and the classes that its numbers or columns stand for."""
    entries = as_list("labels", labels, length)
    several = [_members(place, entry) for place, entry in enumerate(entries)]
    names = {name for members in several for name in members}
    is_single = not any(isinstance(entry, _SEVERAL) for entry in entries)
    if names and not any(isinstance(name, str) for name in names):
        if is_single and classes is None:
            is_whole = all(isinstance(entry, int) for entry in entries)
            dtype = torch.int64 if is_whole else torch.float32
            return torch.tensor(entries, dtype=dtype, device="cpu"), None
        if getattr(labels, "ndim", None) == 2 or _are_rows(entries, classes):
            return _table(labels, entries, classes)
    classes = _classes_of(names) if classes is None else classes
    numbers = _numbers(names, classes)
    if is_single:
        return torch.tensor([numbers[entry] for entry in entries], device="cpu"), classes
    hot = torch.zeros(length, len(classes), device="cpu")
    for row, members in zip(hot.numpy(), several, strict=True):
        row[[numbers[name] for name in members]] = list(members.values())
    return hot, classes


def _members(place: int, entry: Any) -> dict[Any, float]:
    """The classes in one label, each with its strength."""
    names = entry if isinstance(entry, _SEVERAL) else [entry]
    strengths = entry.values() if isinstance(entry, dict) else [1.0] * len(names)
    names = [name.item() if getattr(name, "ndim", None) == 0 else name for name in names]
    if isinstance(entry, str) and entry.startswith("[") and entry.endswith("]"):
        raise NbgpuError(
            f"Label {place} is the text {entry!r}, and not a list. "
            "Convert the column first: labels.map(ast.literal_eval)."
        )
    numbers = [*strengths, *(name for name in names if not isinstance(name, str))]
    if not all(map(_is_finite, numbers)):
        raise NbgpuError(
            f"Label {place} is {entry!r:.80}. Pass a number, a name, a list of them or a dict "
            "of names and strengths, with nothing missing."
        )
    return dict(zip(names, strengths, strict=True))


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError):
        return False


def _are_rows(entries: list[Any], classes: Classes) -> bool:
    """Whether lists of numbers are finished rows, and not the classes in each recording."""
    if not all(isinstance(entry, list | tuple) for entry in entries):
        return False
    return {len(entry) for entry in entries} == {len(entries[0] if classes is None else classes)}


def _table(labels: Any, rows: list[Any], classes: Classes) -> tuple[torch.Tensor, Classes]:
    if hasattr(labels, "columns"):
        classes = list(labels.columns) if classes is None else classes
        if absent := [name for name in classes if name not in labels.columns]:
            raise NbgpuError(f"labels has no column {absent[0]!r}. Name a column after each class.")
        rows = as_list("labels", labels[classes])
    if classes is not None and len(rows[0]) != len(classes):
        raise NbgpuError(
            f"labels has {len(rows[0])} columns, and there are {len(classes)} classes. "
            "Pass one column for each class."
        )
    return torch.tensor(rows, dtype=torch.float32, device="cpu"), classes


def _classes_of(names: set[Any]) -> list[Any]:
    if not names or not all(isinstance(name, str) for name in names):
        raise NbgpuError(
            "These labels do not say which classes there are. List them all in classes=, "
            "such as classes=range(10) for class numbers."
        )
    return sorted(names)


def _numbers(names: Iterable[Any], classes: list[Any]) -> dict[Any, int]:
    numbers = {name: number for number, name in enumerate(classes)}
    if len(numbers) < len(classes):
        raise NbgpuError("classes has the same class twice. List each class once.")
    if all(isinstance(name, str) for name in classes):  # labels may be positions in it already
        numbers |= {number: number for number in range(len(classes))}
    if unknown := sorted(repr(name) for name in names if name not in numbers):
        raise NbgpuError(
            f"These labels are not in classes: {', '.join(unknown[:5])}. "
            "Add them, or leave their recordings out."
        )
    return numbers

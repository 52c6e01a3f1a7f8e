"""Decides whether labels are classes or amounts, and numbers the classes."""

import re
from contextlib import suppress
from unicodedata import normalize

import numpy as np

from nbgpu._datasets.contents import Array, Contents, Request
from nbgpu._datasets.names import name_some, words
from nbgpu._errors import NbgpuError

_KEPT_BELOW = 1000  # whole numbers under this are taken to be class numbers as they stand
_FEW_CLASSES = 50
_PLAINLY_CLASSES = 20
_CLASS_WORDS = {"label", "labels", "class", "classes", "digit", "category", "species", "id"}
_CHOOSE = "Pass task='regression' for amounts, or task='classification' for classes."


def encode_labels(contents: Contents, request: Request) -> Contents:
    """Give every split's raw labels one numbering, so that `classes[label]` is the label."""
    labelled = [(s, s.labels) for s in contents.splits.values() if s.labels is not None]
    if not labelled:
        return contents
    values, contents.classes = _encode(np.concatenate([y for _, y in labelled]), contents, request)
    for split, raw in labelled:
        split.labels, values = values[: len(raw)], values[len(raw) :]
    # `cat` and `Cat.` may be slips. `a` and `A` may not be.
    groups: dict[str, list[str]] = {}
    for name in contents.classes or []:
        groups.setdefault(normalize("NFKC", name).casefold().strip(" ."), []).append(name)
    if alike := [" and ".join(map(repr, g)) for key, g in groups.items() if g[1:] and key[1:]]:
        contents.notes.append(f"These classes differ only in spelling: {name_some(alike)}.")
    return contents


def _encode(labels: Array, contents: Contents, request: Request) -> tuple[Array, list[str] | None]:
    """Class numbers and their names; or amounts to predict, and None."""
    if labels.dtype.kind in "biuf" and request.task == "regression":
        return labels.astype(np.float32), None
    if labels.ndim > 1:
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            return labels.argmax(1).astype(np.int64), [str(n) for n in range(labels.shape[1])]
        return labels.astype(np.int64 if labels.dtype.kind in "iu" else np.float32), None
    distinct, codes = np.unique(labels, return_inverse=True)
    if labels.dtype.kind not in "iuf":
        with suppress(ValueError):
            if np.isfinite(numbers := distinct.astype(np.float64)).all():
                return _encode(numbers[codes], contents, request)
        names, merged = np.unique([normalize("NFC", n) for n in distinct], return_inverse=True)
        return merged[codes].astype(np.int64), names.tolist()
    if whole := (distinct == distinct.round()).all():
        low, high = int(distinct[0]), int(distinct[-1])
        if low >= 0 and high < max(_KEPT_BELOW, 2 * len(distinct)):
            if request.task is None:
                _doubt_classes(distinct, len(labels), contents, request)
            return labels.astype(np.int64), [str(number) for number in range(high + 1)]
    if request.task or (whole and len(distinct) <= max(2, min(_FEW_CLASSES, len(labels) // 2))):
        return codes.astype(np.int64), [str(int(n) if whole else n) for n in distinct]
    if whole and _named_as_classes(contents):
        contents.notes.append(f"The labels of {request.source} were taken as amounts. {_CHOOSE}")
    return labels.astype(np.float32), None


def _doubt_classes(distinct: Array, count: int, contents: Contents, request: Request) -> None:
    """Speak up unless the numbers are few, or run from 0 or 1 as class numbers do."""
    low, high = int(distinct[0]), int(distinct[-1])
    gaps = len(distinct) < 0.9 * (high - low + 1)
    if len(distinct) <= _PLAINLY_CLASSES or (low <= 1 and not gaps):
        return
    doubt = (
        f"The labels of {request.source} are {len(distinct):,} different whole numbers from "
        f"{low} to {high}, which could be amounts or classes."
    )
    if low > 1 and (gaps or count < 3 * len(distinct)) and not _named_as_classes(contents):
        raise NbgpuError(f"{doubt} {_CHOOSE}")
    contents.notes.append(f"{doubt} They were taken as {high + 1:,} classes. {_CHOOSE}")


def _named_as_classes(contents: Contents) -> bool:
    return not _CLASS_WORDS.isdisjoint(words(re.split(", | of ", contents.roles["label"])[0]))

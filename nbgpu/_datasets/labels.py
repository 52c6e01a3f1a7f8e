"""Which column holds the labels, and turning labels into class numbers."""

from collections.abc import Sequence
from unicodedata import normalize

import numpy as np

from nbgpu._datasets.contents import Array, Contents, Split
from nbgpu._datasets.files import name_some, words
from nbgpu._errors import NbgpuError

# Names that say "label", the plainest first.
LABEL_NAMES = (
    {"label", "labels"},
    {"target", "targets"},
    {"class", "classes", "classname", "classlabel", "labelname"},
    {"classid", "labelid"},
    {"species", "breed", "digit", "outcome", "diagnosis", "category", "variety"},
    {"y"},
)
_KEPT_BELOW = 1000  # whole numbers under this are taken to be class numbers as they stand
_FEW_CLASSES = 50


def simplify(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return "".join(words(name)) or name


def label_column(
    names: Sequence[str], label: str | int | None, source: object, ignore: int | None = None
) -> int | None:
    """The column asked for, or else the one whose name says that it is the label."""
    if isinstance(label, int):
        return label % len(names) if -len(names) <= label < len(names) else None
    plains = ["" if index == ignore else simplify(name) for index, name in enumerate(names)]
    if label is not None:
        found = [index for index, name in enumerate(names) if name == label]
        found = found or [index for index, name in enumerate(plains) if name == simplify(label)]
    else:
        # `label` and `target` side by side is a question; `label` beside `y` is not.
        strong = set().union(*LABEL_NAMES[:3])
        tiers = [strong, *LABEL_NAMES[3 : -1 if "z" in plains else None]]
        matches = ([index for index, name in enumerate(plains) if name in tier] for tier in tiers)
        found = next(filter(None, matches), [])
    if len(found) > 1:
        raise NbgpuError(
            f"{source} has several columns that could be the label: "
            f"{name_some(repr(names[index]) for index in found)}. "
            f"Choose one by name or position, such as label={found[0]}."
        )
    return found[0] if found else None


def no_such_column(source: object, label: object, names: Sequence[str]) -> NbgpuError:
    return NbgpuError(
        f"{source} has no column {label!r}. Pass as label= a position from 0 to {len(names) - 1}, "
        f"or one of: {name_some(map(repr, names), 12)}."
    )


def encode_labels(splits: dict[str, Split], notes: list[str]) -> Contents:
    """Give every split's raw labels one numbering, so that `classes[label]` is the label."""
    raw = [split.labels for split in splits.values() if split.labels is not None]
    if not raw:
        return Contents(splits, None, notes)
    values, classes = _encode(np.concatenate(raw))
    for split in splits.values():
        if split.labels is not None:
            split.labels, values = values[: len(split.labels)], values[len(split.labels) :]
    return Contents(splits, classes, notes + _look_alikes(classes or []))


def _look_alikes(classes: list[str]) -> list[str]:
    """`cat`, `Cat` and `cat.` may be slips. `a` and `A` may well be two letters."""
    groups: dict[str, list[str]] = {}
    for name in classes:
        groups.setdefault(normalize("NFKC", name).casefold().strip(" ."), []).append(name)
    alike = [" and ".join(map(repr, g)) for key, g in groups.items() if len(g) > 1 and len(key) > 1]
    return (
        [f"Classes that differ only in how they are written: {name_some(alike)}."] if alike else []
    )


def _encode(labels: Array) -> tuple[Array, list[str] | None]:
    if labels.ndim > 1:
        one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
        if one_hot:
            return labels.argmax(1).astype(np.int64), [str(n) for n in range(labels.shape[1])]
        return labels.astype(np.int64 if labels.dtype.kind in "iu" else np.float32), None
    distinct, codes = np.unique(labels, return_inverse=True)
    if labels.dtype.kind not in "iuf":
        try:
            numbers = distinct.astype(np.float64)
        except ValueError:
            numbers = np.array([np.nan])
        if not np.isfinite(numbers).all():
            names, merged = np.unique([normalize("NFC", n) for n in distinct], return_inverse=True)
            return merged[codes].astype(np.int64), names.tolist()
        return _encode(numbers[codes])
    if (distinct == distinct.round()).all():
        low, high = int(distinct[0]), int(distinct[-1])
        if low >= 0 and high < max(_KEPT_BELOW, 2 * len(distinct)):
            return labels.astype(np.int64), [str(number) for number in range(high + 1)]
        if len(distinct) <= max(2, min(_FEW_CLASSES, len(labels) // 2)):
            return codes.astype(np.int64), [str(int(number)) for number in distinct]
    return labels.astype(np.float32), None  # amounts to predict, not classes

"""The operations that do the same to every item: slicing, arranging, converting and counting."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nbgpu._items.parts import SHORT
from nbgpu._items.snapshots import is_table
from nbgpu._stores.preload.table import Numbers
from nbgpu._stores.preload.windows.cuts import Arithmetic, Cut, Series, Unproved, dtype_of

INDEXERS = {"iloc", "iat", "loc", "at"}
CASTS = {
    *("array", "asarray", "ascontiguousarray", "astype", "numpy", "to_numpy", "values", "item"),
    *("tensor", "as_tensor", "from_numpy", "to", "type", "Tensor", "FloatTensor", "LongTensor"),
    *("float", "double", "half", "int", "long", "bool", "float32", "float64", "int32", "int64"),
}
_LAYOUTS = {
    *("T", "t", "transpose", "permute", "swapaxes", "moveaxis", "movedim", "flip", "drop"),
    *("squeeze", "unsqueeze", "expand_dims", "reshape", "view", "flatten", "ravel"),
    *("copy", "clone", "contiguous", "detach"),
}
_FACTS = {"shape", "size", "ndim", "dim", "dtype", "device", "columns"}
_SCALINGS = {"add", "sub", "mul", "truediv"}
_COMPARISONS = {"lt", "le", "eq", "ne", "ge", "gt"}
_COUNTING = {"add", "sub", "mul", "floordiv", "mod", "iadd", "isub", "imul", "searchsorted"}
_ROWS_PER_BRANCH = 16  # with fewer, reading them is quicker than tracing


class Branch:
    """The rows that take the same way through the user's code as one of them, the example.

    Of `count` rows, it sheds groups into `others` as it goes. It `is_proved` while the rules have
    covered every step that depends on the index.
    """

    def __init__(self, count: int) -> None:
        self.example, self.kept = count // 2, np.ones(count, bool)
        self.others: list[Numbers] = []
        self.is_proved, self._size, self._is_scattered = True, count, False

    def settle(self, cut: Cut) -> None:
        """Keeps the rows that have the example's value, which the code is about to act on."""
        if self._size > 1 and not self._is_scattered and cut.offsets.size == 1:
            self._is_scattered = not self.keep_equal(cut.numbers().ravel())
        self.is_proved &= cut.offsets.size == 1 and not self._is_scattered

    def keep_equal(self, values: Numbers) -> bool:
        """Keeps the rows with the example's value. False if that leaves too many branches."""
        differs = self.kept & (values != values[self.example])
        rows = np.flatnonzero(differs)
        rows = rows[np.argsort(values[rows], kind="stable")]
        bounds = np.flatnonzero(values[rows[1:]] != values[rows[:-1]]) + 1
        if differs[self.example] or len(bounds) > len(values) // _ROWS_PER_BRANCH:
            return False
        self.others += np.split(rows, bounds) if len(rows) else []
        self.kept, self._size = self.kept & ~differs, self._size - len(rows)
        return True


class Operand:
    """A stand-in, as the rules see it. Its names are private, to hide none of the value's own."""

    _example: Any
    _cut: Cut  # only if it depends on the index
    _branch: Branch

    def _series(self, axis: int) -> Series:
        raise Unproved


def real(value: Any, traced: list[Operand]) -> Any:
    """The value with examples for stand-ins. Adds those that depend on the index to `traced`."""
    if isinstance(value, Operand):
        traced += [value] * _varies(value)
        return value._example
    if isinstance(value, slice):
        return slice(*real((value.start, value.stop, value.step), traced))
    if type(value) is dict:
        return {key: real(each, traced) for key, each in value.items()}
    if type(value) in (list, tuple) and len(value) <= SHORT:
        return type(value)(real(each, traced) for each in value)
    return value


def is_fact(name: str, example: Any) -> bool:
    """Whether it asks for something that is the same for every row."""
    is_record = isinstance(example, tuple)  # whose fields may have any name
    return name in ("isinstance", "is_tensor") or (name in _FACTS and not is_record)


def follow(name: str, function: Callable[..., Any], args: Any, options: Any, result: Any) -> Cut:
    """The cut of an operation's result. Any exception means that no rule covers it."""
    first, traced = args[0], list[Operand]()
    rest, options = real((args[1:], options), traced)
    if name in {"getitem", *INDEXERS} and traced:
        cut = _sliced(name, function, first, args[1])
    elif name in _COUNTING | _COMPARISONS and np.ndim(result) == 0 and _is_whole(result):
        cut = _counted(name, function, args, options)
    elif name in CASTS and not traced and {*options} <= {"dtype", "copy", "device"}:
        _require(dtype_of(result) is not None)
        is_list = isinstance(first, list)  # as in torch.tensor([label])
        (first,) = first if is_list else [first]
        cut = replace(first._cut, offsets=first._cut.offsets[None if is_list else ...])
    elif name in _SCALINGS and not traced:
        cut = _scaled(name, first._cut.then(dtype_of(result)), rest[0], result)
    else:
        _require(not traced and _arranges(name, first._example, rest, options, result))
        places = function(_like(first._example, first._cut.offsets), *rest, **options)
        cut = replace(first._cut, offsets=np.array(places, np.int64))
    _require(cut.offsets.shape == np.shape(result) and cut.offsets.size)
    if is_table(cut.series.values) and not is_table(result):
        _require(cut.series.is_numeric(np.unique(cut.offsets % cut.series.width)))
    return cut


def _sliced(name: str, function: Callable[..., Any], whole: Any, key: Any) -> Cut:
    """`whole[key]`, where parts of the key move with the index."""
    example, parts = whole._example, list(key if type(key) is tuple else [key])
    ndim = example.ndim if hasattr(example, "ndim") else 1
    is_lookup = name == "getitem" and not isinstance(key, slice)
    by_label = is_table(example) and (name in ("loc", "at") or is_lookup)
    moves, axis = {}, 0
    for place, part in enumerate(parts):
        if real(part, traced := list[Operand]()) is ...:
            axis += ndim - sum(each is not None for each in parts) + 1
            continue
        if traced:
            length = example.shape[axis] if axis else len(example)
            moves[axis] = _bounds(part, length, traced[0]._branch, includes_stop=by_label)
            parts[place] = slice(None) if isinstance(part, slice) else 0
        axis += part is not None
    if is_table(example):  # only its rows may move, and labels must be their positions
        labels = example.index
        _require([*moves] == [0] and not (_varies(whole) and by_label))
        _require(not (is_lookup and ndim == 2) and (name[0] == "i" or labels.dtype.kind != "f"))
        _require(not by_label or labels.equals(type(labels)(range(len(labels)))))
    cut = _within(whole._cut, moves) if _varies(whole) else _from(whole, moves)
    moved = real(tuple(parts) if type(key) is tuple else parts[0], [])
    return replace(cut, offsets=np.array(function(_like(example, cut.offsets), moved), np.int64))


def _bounds(part: Any, length: int, branch: Branch, *, includes_stop: bool) -> tuple[Numbers, Any]:
    """Each row's first position along an axis, and the example's positions from its first."""
    step, first, stop = 1, part, None
    if isinstance(part, slice):
        step, first = operator.index(part.step or 1), 0 if part.start is None else part.start
        stop = length if part.stop is None else _integers(part.stop) + includes_stop
    firsts = np.broadcast_to(_integers(first), branch.kept.shape)
    sizes = np.broadcast_to(1 if stop is None else stop - firsts, firsts.shape)
    is_inside = (firsts >= 0) & (firsts + sizes <= length)
    branch.keep_equal(is_inside)
    size = sizes[branch.example]
    _require(is_inside[branch.example] and step > 0 and (sizes[branch.kept] == size).all())
    return np.where(branch.kept, firsts, firsts[branch.example]), np.arange(0, size, step)


def _from(whole: Operand, moves: dict[int, tuple[Numbers, Numbers]]) -> Cut:
    """The block of a series that the moving parts select, with its other axes whole."""
    along = min(moves)
    series = whole._series(along)  # time comes first, so series of any length have one layout
    axes = [*range(len(series.shape))]
    axes[0], axes[along] = along, 0
    starts, spans = np.array(0), []
    for axis, place in enumerate(axes):
        stride = math.prod(series.shape[place + 1 :])
        firsts, span = moves.get(axis) or (0, np.arange(series.shape[place]))
        starts = starts + firsts * stride
        spans.append(span * stride)
    return Cut(series, starts, np.asarray(sum(np.ix_(*spans))))


def _within(cut: Cut, moves: dict[int, tuple[Numbers, Numbers]]) -> Cut:
    """The same, of something that was cut already."""
    for axis, (firsts, span) in moves.items():
        (stride,) = np.unique(np.diff(cut.offsets, axis=axis))
        cut = replace(
            cut, starts=cut.starts + firsts * stride, offsets=cut.offsets.take(span, axis)
        )
    return cut


def _counted(name: str, function: Callable[..., Any], args: Any, options: Any) -> Cut:
    """Arithmetic on the index, and comparisons, for all rows at once."""
    operands = [x._cut.numbers() if _varies(x) else real(x, []) for x in args]
    operands = [x.numpy() if isinstance(x, torch.Tensor) else x for x in operands]
    if name != "searchsorted":
        kinds = {np.asarray(each).dtype.kind for each in operands}
        _require(kinds <= {"i", "u", "b"} or (kinds == {"U"} and name in _COMPARISONS))
        operands = [np.asarray(x, str if kinds == {"U"} else np.int64) for x in operands]
    with np.errstate(all="raise"):
        return Cut.of_each(function(*operands, **options))


def _scaled(name: str, cut: Cut, operand: Any, result: Any) -> Cut:
    """A normalization, whose operand may differ by column but not along the series."""
    _require(str(dtype_of(result)).endswith(("float32", "float64")))
    operands = np.array(operand.cpu() if isinstance(operand, torch.Tensor) else operand, float)
    if operands.size > 1:
        columns, by_column = cut.offsets % cut.series.width, np.ones(cut.series.width)
        by_column[columns] = operands
        _require(cut.keeps_columns and (by_column[columns] == operands).all())
        operands = by_column
    return cut.then(Arithmetic(name, tuple(operands.flat)))


def _arranges(name: str, example: Any, rest: Any, options: Any, result: Any) -> bool:
    """Whether it picks and moves values by their places. The labels of a table's rows vary."""
    if not is_table(example):
        is_kept = not hasattr(example, "dtype") or result.dtype == example.dtype
        return name in {"getitem", *_LAYOUTS} and is_kept
    if name == "getitem":
        names = (rest[0].start, rest[0].stop) if isinstance(rest[0], slice) else np.ravel(rest[0])
        kinds = (int, type(None)) if isinstance(rest[0], slice) else str
        return all(isinstance(each, kinds) for each in names)
    drops_columns = "columns" in options or options.get("axis") == 1
    return name in {"iloc", "iat", *_LAYOUTS} and (name != "drop" or drops_columns)


def _like(example: Any, offsets: Numbers) -> Any:
    """The offsets in the example's kind of array, so that its own library arranges them."""
    if isinstance(example, torch.Tensor):
        return torch.from_numpy(offsets.copy())
    if not is_table(example):
        return offsets.copy()
    if example.ndim == 2:
        return type(example)(offsets, columns=example.columns)
    return type(example)(offsets, index=example.index if len(example) == len(offsets) else None)


def _integers(value: Any) -> Any:
    return value._cut.numbers().astype(np.int64) if _varies(value) else operator.index(value)


def _is_whole(value: Any) -> bool:
    return "float" not in str(dtype_of(value) or "float")


def _varies(value: object) -> bool:
    return isinstance(value, Operand) and "_cut" in vars(value)


def _require(condition: object) -> None:
    if not condition:
        raise Unproved

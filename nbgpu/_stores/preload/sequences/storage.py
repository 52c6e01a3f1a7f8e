"""Items that hold sequences of any length, as one flat array of a narrow dtype per field."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._batches import Node, same, unflatten
from nbgpu._items.packing import Packer, decoded
from nbgpu._items.source import Item
from nbgpu._stores.budget import CPU
from nbgpu._stores.preload.packed import ensure_rest_fits
from nbgpu._stores.preload.table import Irregular, Numbers

Values = np.ndarray[Any, Any]
Container = tuple[type, Any, Any] | None  # a `Node`'s parts, which are quicker to make
_PYTHON = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}
_TORCH = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_TORCH |= {torch.float16, torch.float32, torch.float64}
_NARROW = [np.iinfo(name) for name in ("uint8", "int8", "int16", "uint16", "int32")]


class Form(NamedTuple):
    """What the values of a field are. With no `dtype` they are no numbers, and are pickled."""

    kind: type = object
    dtype: np.dtype[Any] | None = None
    ndim: int = 1

    @classmethod
    def of(cls, value: Any) -> "Form":
        kind = type(value)
        if kind in _PYTHON:
            return cls(kind, _PYTHON[kind], 0)
        if kind is list and {*map(type, value)} <= _PYTHON.keys():
            return cls(list, _PYTHON[type(value[0]) if value else int])
        if kind is torch.Tensor and value.dtype in _TORCH and _is_plain(value):
            value = value.numpy()
        elif kind is not np.ndarray and not isinstance(value, np.generic):
            return cls()
        is_numeric = value.dtype.kind in "bif" or value.dtype in (np.uint8, np.uint16, np.uint32)
        is_flat = is_numeric and value.dtype.isnative and value.ndim <= 1
        return cls(kind, value.dtype, value.ndim) if is_flat else cls()

    def copy(self, value: Any) -> Any:
        """Its numbers, which the next reading may write to. It must have this form."""
        if type(value) is not self.kind:
            raise Irregular
        if self.kind in _PYTHON:
            return value
        value = value.numpy() if isinstance(value, torch.Tensor) else value
        if self.kind is not list and (value.dtype != self.dtype or value.ndim != self.ndim):
            raise Irregular
        return value.copy()

    def join(self, values: Sequence[Any]) -> tuple[Values, Numbers]:
        """What `copy` gave, end to end, and how many numbers each value has."""
        lengths = np.array([*map(len, values)] if self.ndim else [1] * len(values))
        if self.kind is list:
            values = [*itertools.chain.from_iterable(values)]
            if any(_PYTHON.get(kind, object) != self.dtype for kind in {*map(type, values)}):
                raise Irregular
        elif self.kind not in _PYTHON:
            return np.concatenate(values, axis=None), lengths
        try:
            return np.fromiter(values, self.dtype, len(values)), lengths
        except OverflowError as error:
            raise Irregular from error

    def restore(self, numbers: Values) -> Any:
        """One value, from its numbers."""
        if self.kind is list or self.kind in _PYTHON:
            return numbers.tolist() if self.ndim else numbers.item()
        array = (numbers if self.ndim else numbers.reshape(())).astype(self.dtype)
        if self.kind is torch.Tensor:
            return torch.from_numpy(array)
        return array if self.kind is np.ndarray else array[()]


@dataclass(eq=False)
class FlatColumn:
    """One field of every item, end to end. Fields whose lengths are equal share `offsets`."""

    form: Form
    values: Values
    offsets: Numbers

    @property
    def is_constant(self) -> bool:
        """Whether one number stands for all, as in an attention mask."""
        return self.values.strides == (0,)

    def numbers(self, row: int) -> Values:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def lengths(self, rows: Numbers) -> Numbers:
        return self.offsets[rows + 1] - self.offsets[rows]

    def __reduce__(self) -> tuple[Any, ...]:
        values = self.values[:1] if self.is_constant else self.values
        return _column, (self.form, [values], self.offsets)


class Sequences:
    """Storage on the host, where any loader can read it. `padding` gathers batches from it."""

    device = CPU
    tensors: tuple[torch.Tensor, ...] = ()

    def __init__(self, columns: list[FlatColumn], container: Container, packer: Packer) -> None:
        self.columns, self._container, self._packer = columns, container, packer
        # These go when the data is released, and are not pickled.
        self.paddings: dict[tuple[int, int], Any] = {}  # by function and batch size
        self.uploads: dict[tuple[int, torch.device], torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self.columns[0].offsets) - 1

    def item(self, row: int) -> Item:
        return _item_of(self._container, [self.value(column, row) for column in self.columns])

    def value(self, column: FlatColumn, row: int) -> Any:
        if column.form.dtype is None:
            return self._packer.loads(column.numbers(row).data)
        return column.form.restore(column.numbers(row))

    def holds(self, row: int, fixed: Item) -> bool:
        return same(self.item(row), fixed)

    def with_columns(self, columns: list[FlatColumn]) -> "Sequences":
        return Sequences(columns, self._container, self._packer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sequences, (self.columns, self._container, self._packer)


class SequenceWriter:
    """Sizes ragged storage from a sample, and fills it a run of items at a time."""

    device = CPU

    def __init__(self, sample: list[Item], packer: Packer, length: int) -> None:
        fields, self._container = _fields_of(sample[0])
        self._forms, self._packer = [*map(Form.of, fields)], packer
        self._copiers = [self._pickled if f.dtype is None else f.copy for f in self._forms]
        self._packs: list[list[tuple[Values, Numbers]]] = []
        if not any(form.ndim and form.dtype is not None for form in self._forms):
            raise Irregular
        try:
            is_same = same(_item_of(self._container, fields), sample[0])
        except Exception:  # a container that is made in a way of its own
            is_same = False
        if not is_same:
            raise Irregular
        sampled = _bytes_in(self.pack([*map(self.prepare, sample)]))
        self._allowed = self.nbytes = sampled * length // len(sample)
        self.written = 0

    def prepare(self, item: Item) -> list[Any] | None:
        """Copies of an item's fields.

        None for an item unlike the sample's: an error here would be blamed on the dataset.
        """
        fields, container = _fields_of(item)
        try:
            is_alike = container == self._container
            return [*map(operator.call, self._copiers, fields)] if is_alike else None
        except Exception:  # packed storage serves, or says what cannot be copied
            return None

    def pack(self, items: list[Any]) -> list[tuple[Values, Numbers]]:
        """The part of writing that a worker can do: each field's values and lengths."""
        if None in items:
            raise Irregular
        forms = (_PICKLED if form.dtype is None else form for form in self._forms)
        joined = map(Form.join, forms, zip(*items, strict=True))
        return [(_narrowed(values), _narrowed(lengths)) for values, lengths in joined]

    def write(self, start: int, pack: list[tuple[Values, Numbers]]) -> None:
        self.written += _bytes_in(pack)
        if self.written > self._allowed:  # the items are larger than the sample's
            more = max(_bytes_in(pack), self.nbytes // 20)
            ensure_rest_fits(more, start)
            self._allowed = self.written + more
        self._packs.append(pack)

    def finish(self) -> Sequences:
        columns: list[FlatColumn] = []
        for form in self._forms:  # one at a time, so that only one is ever held twice
            values, lengths = zip(*(pack.pop(0) for pack in self._packs), strict=True)
            offsets = np.concatenate([[0], *lengths]).cumsum(dtype=np.int64)
            shared = (c.offsets for c in columns if np.array_equal(c.offsets, offsets))
            columns.append(_column(form, values, next(shared, offsets)))
        return Sequences(columns, self._container, self._packer)

    def discard(self) -> None:
        self._packs.clear()

    def _pickled(self, field: Any) -> Values:
        return np.frombuffer(self._packer.dumps(decoded(field)), np.uint8)


_PICKLED = Form(np.ndarray, np.dtype(np.uint8))


def _fields_of(item: Item) -> tuple[list[Any], Container]:
    """An item's fields, and its container.

    Only the outer container is opened, and not even that if it lists numbers. The container's own
    attributes come last, such as those behind a tokenizer's `word_ids()`.
    """
    own, kind = getattr(item, "__dict__", None), type(item)
    extra = [] if own is None else [{name: v for name, v in own.items() if name != "data"}]
    is_numbers = kind is list and {*map(type, item)} <= _PYTHON.keys()
    if isinstance(item, (tuple, list)) and not is_numbers:
        return [*item, *extra], (kind, None, (None,) * len(item))
    if isinstance(item, Mapping):
        return [*item.values(), *extra], (kind, tuple(item), (None,) * len(item))
    return [item], None


def _item_of(container: Container, fields: list[Any]) -> Item:
    item = unflatten(container and Node(*container), rest := iter(fields))
    for attributes in rest:
        vars(item).update(attributes)
    return item


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and not (tensor.requires_grad or vars(tensor))


def _narrowed(values: Values) -> Values:
    """Whole numbers, in the smallest dtype that holds them."""
    if values.dtype.kind not in "iu":
        return values
    low, high = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    fitting = (info.dtype for info in _NARROW if info.min <= low and high <= info.max)
    return values.astype(next(fitting, np.dtype(np.int64)), copy=False)


def _column(form: Form, parts: Sequence[Values], offsets: Numbers) -> FlatColumn:
    values = _narrowed(np.concatenate(parts))
    may_be_constant = form.dtype is not None and values.dtype.kind != "f"
    if may_be_constant and len(values) and values.min() == values.max():
        values = np.broadcast_to(values[:1].copy(), offsets[-1])
    if len(values) <= 1:  # a gather needs a place to read its padding from
        values = np.resize(values, 1 + offsets[-1])
    return FlatColumn(form, values, offsets)


def _bytes_in(pack: list[tuple[Values, Numbers]]) -> int:
    return sum(values.nbytes + 8 * len(lengths) for values, lengths in pack)

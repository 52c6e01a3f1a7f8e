"""Items that hold sequences of any length, as one flat array of a narrow dtype per field."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._batches import Node, Structure, same, unflatten
from nbgpu._items.packing import Packer, decoded
from nbgpu._items.source import Item
from nbgpu._stores.budget import CPU, ensure_fits
from nbgpu._stores.preload.table import Irregular, Numbers

Values = np.ndarray[Any, Any]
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

    def join(self, values: Sequence[Any]) -> tuple[Values, Numbers]:
        """The numbers end to end, and how many each value has. They must have this form."""
        if {*map(type, values)} != {self.kind}:
            raise Irregular
        lengths = np.ones(len(values), np.int64)
        try:
            if self.kind is list:
                lengths[:], entries = [*map(len, values)], [*itertools.chain.from_iterable(values)]
                if any(_PYTHON[kind] != self.dtype for kind in {*map(type, entries)}):
                    raise Irregular
                return np.fromiter(entries, self.dtype, len(entries)), lengths
            if self.kind in _PYTHON:
                return np.array(values, self.dtype), lengths
            arrays = [*map(torch.Tensor.numpy, values)] if self.kind is torch.Tensor else values
        except (KeyError, OverflowError, RuntimeError, TypeError) as error:
            raise Irregular from error
        if {(array.dtype, array.ndim) for array in arrays} != {(self.dtype, self.ndim)}:
            raise Irregular
        lengths[:] = [array.size for array in arrays]
        return np.concatenate(arrays, axis=None), lengths

    def restore(self, numbers: Values) -> Any:
        """One value, from its numbers."""
        if self.kind is list or self.kind in _PYTHON:
            return numbers.tolist() if self.ndim else numbers.item()
        array = (numbers if self.ndim else numbers.reshape(())).astype(self.dtype)
        if self.kind is torch.Tensor:
            return torch.from_numpy(array)
        return array if self.kind is np.ndarray else array[()]


@dataclass(eq=False)
class Strand:
    """One field of every item, end to end. Fields whose lengths are equal share `offsets`."""

    form: Form
    values: Values
    offsets: Numbers

    @property
    def is_constant(self) -> bool:
        """Whether one number stands for all, as in an attention mask."""
        return self.values.strides == (0,)

    def cut(self, row: int) -> Values:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def lengths(self, rows: Numbers) -> Numbers:
        return self.offsets[rows + 1] - self.offsets[rows]

    def __reduce__(self) -> tuple[Any, ...]:
        values = self.values[:1] if self.is_constant else self.values
        return _strand, (self.form, [values], self.offsets)


class Sequences:
    """Storage on the host, where any loader can read it. `padding` gathers batches from it."""

    device = CPU
    tensors: tuple[torch.Tensor, ...] = ()

    def __init__(self, strands: list[Strand], structure: Structure, packer: Packer) -> None:
        self.strands, self._structure, self._packer = strands, structure, packer
        # These go when the data is released, and are not pickled.
        self.paddings: list[Any] = []
        self.uploads: dict[tuple[int, torch.device], torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self.strands[0].offsets) - 1

    def item(self, row: int) -> Item:
        return _closed(self._structure, [self.value(strand, row) for strand in self.strands])

    def value(self, strand: Strand, row: int) -> Any:
        if strand.form.dtype is None:
            return self._packer.loads(strand.cut(row).data)
        return strand.form.restore(strand.cut(row))

    def holds(self, row: int, fixed: Item) -> bool:
        return same(self.item(row), fixed)

    def like(self, strands: list[Strand]) -> "Sequences":
        return Sequences(strands, self._structure, self._packer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sequences, (self.strands, self._structure, self._packer)


class SequenceWriter:
    """Sizes ragged storage from a sample, and fills it a run of items at a time."""

    device = CPU

    def __init__(self, sample: list[Item], packer: Packer, length: int) -> None:
        leaves, self._structure = _opened(sample[0])
        self._forms, self._packer = [*map(Form.of, leaves)], packer
        self._packs: list[list[tuple[Values, Numbers]]] = []
        if not any(form.ndim and form.dtype is not None for form in self._forms):
            raise Irregular
        try:
            is_same = same(_closed(self._structure, leaves), sample[0])
        except Exception:  # a container that is made in a way of its own
            is_same = False
        if not is_same:
            raise Irregular
        self._allowed = self.nbytes = _bytes_in(self.pack(sample)) * length // len(sample)
        self.written = 0

    def prepare(self, item: Item) -> Item:
        """A copy, since the next reading may write to the same memory."""
        leaves, structure = _opened(item)
        if structure != self._structure:
            raise Irregular
        return _Leaves(map(self._kept, self._forms, leaves))

    def pack(self, items: list[Item]) -> list[tuple[Values, Numbers]]:
        """The part of writing that a worker can do: each field's values and lengths."""
        rows = (item if type(item) is _Leaves else self.prepare(item) for item in items)
        forms = (_PICKLED if form.dtype is None else form for form in self._forms)
        joined = map(Form.join, forms, zip(*rows, strict=True))
        return [(_narrowed(values), _narrowed(lengths)) for values, lengths in joined]

    def write(self, start: int, pack: list[tuple[Values, Numbers]]) -> None:
        self.written += _bytes_in(pack)
        if self.written > self._allowed:  # the items are larger than the sample's
            more = max(_bytes_in(pack), self.nbytes // 20)
            way_out = f"Items grow larger than those sampled. Use the first {start:,} only."
            ensure_fits(more, CPU, "the rest of this data", way_out)
            self._allowed = self.written + more
        self._packs.append(pack)

    def finish(self) -> Sequences:
        strands: list[Strand] = []
        for form in self._forms:  # one at a time, so that only one is ever held twice
            values, lengths = zip(*(pack.pop(0) for pack in self._packs), strict=True)
            offsets = np.concatenate([[0], *lengths]).cumsum(dtype=np.int64)
            shared = (s.offsets for s in strands if np.array_equal(s.offsets, offsets))
            strands.append(_strand(form, values, next(shared, offsets)))
        return Sequences(strands, self._structure, self._packer)

    def discard(self) -> None:
        self._packs.clear()

    def _kept(self, form: Form, leaf: Any) -> Any:
        if form.dtype is None:
            try:
                return np.frombuffer(self._packer.dumps(decoded(leaf)), np.uint8)
            except Exception as error:  # packed storage says what cannot be copied
                raise Irregular from error
        if type(leaf) is torch.Tensor:
            return leaf.clone()
        return leaf.copy() if type(leaf) in (list, np.ndarray) else leaf


class _Leaves(list[Any]):
    """An item that is prepared."""


_PICKLED = Form(np.ndarray, np.dtype(np.uint8))


def _opened(item: Item) -> tuple[list[Any], Structure]:
    """Its fields. Only the outer container is opened, and not even that if it lists numbers.

    The container's own attributes come last, such as those behind a tokenizer's `word_ids()`.
    """
    own = getattr(item, "__dict__", None)
    extra = [] if own is None else [{name: v for name, v in own.items() if name != "data"}]
    is_numbers = type(item) is list and {*map(type, item)} <= _PYTHON.keys()
    if isinstance(item, tuple | list) and not is_numbers:
        return [*item, *extra], Node(type(item), None, (None,) * len(item))
    if isinstance(item, Mapping):
        return [*item.values(), *extra], Node(type(item), tuple(item), (None,) * len(item))
    return [item], None


def _closed(structure: Structure, fields: list[Any]) -> Item:
    item = unflatten(structure, rest := iter(fields))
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


def _strand(form: Form, parts: Sequence[Values], offsets: Numbers) -> Strand:
    values = _narrowed(np.concatenate(parts))
    may_be_constant = form.dtype is not None and values.dtype.kind != "f"
    if may_be_constant and len(values) and values.min() == values.max():
        values = np.broadcast_to(values[:1].copy(), offsets[-1])
    return Strand(form, values if len(values) > 1 else np.resize(values, 1 + offsets[-1]), offsets)


def _bytes_in(pack: list[tuple[Values, Numbers]]) -> int:
    return sum(values.nbytes + 8 * len(lengths) for values, lengths in pack)

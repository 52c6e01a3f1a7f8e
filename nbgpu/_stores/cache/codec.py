"""Items as records: a tree in JSON, then the arrays' bytes.

Decoding imports nothing and calls nothing that a record names. It only fills in instances of
classes that are loaded already. What that cannot express is pickled, and stays in RAM.
"""

import json
import pickle
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from nbgpu._batches import is_dense
from nbgpu._compact import Bytes, axis_order, inverse, raw_bytes
from nbgpu._items.file_tracking import Stamps
from nbgpu._items.stored_names import FIRST_HOMES, class_name
from nbgpu._stores.cache import objects

_HOMES_NOW = {first: now for now, first in FIRST_HOMES.items() if now.startswith("nbgpu")}
_ALIGN = 16
_HEAD = 2048  # bytes read at once, which for a small item is all of it
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_TEXTS = {kind.__name__: kind for kind in (complex, torch.device, type(Path()))}


class Readable(Protocol):
    """What a `Decoder` needs of a record."""

    @property
    def size(self) -> int: ...

    @property
    def is_on_disk(self) -> bool: ...

    def read(self, start: int, size: int) -> Bytes: ...


class _InMemory:
    is_on_disk = False

    def __init__(self, whole: Bytes) -> None:
        self._whole, self.size = whole, len(whole)

    def read(self, start: int, size: int) -> Bytes:
        return self._whole[start : start + size]


class Names:
    """What a record may refer to: classes by name, and a dataset's own parts by number."""

    def __init__(self, classes: Sequence[type], parts: Sequence[Any] = ()) -> None:
        self.classes, self.parts = {class_name(kind): kind for kind in classes[::-1]}, parts
        self.numbers = {id(part): number for number, part in enumerate(parts)}

    def alias(self, originals: Mapping[int, object], keep: object) -> None:
        """Gives the parts of a replica, which `keep` holds, the numbers of their originals."""
        own = {id(part): number for number, part in enumerate(self.parts)}
        self.numbers = own | {
            key: own[id(part)] for key, part in originals.items() if id(part) in own
        }
        self._kept = keep

    def find(self, name: str) -> Any:
        """The class of this name, if it is loaded."""
        module, _, path = name.partition(":")
        found: Any = sys.modules.get(_HOMES_NOW.get(module, module))
        for step in path.split("."):
            found = getattr(found, "__dict__", {}).get(step)
        found = self.classes.get(name, found)
        return found if isinstance(found, type) else None


class Encoder:
    """Turns an item into the `parts` of its record."""

    def __init__(self, item: Any, stamps: Stamps, names: Names) -> None:
        self._names, self._arrays, self._size = names, list[bytes | Bytes](), 0
        self.pickled: str | None = None  # the name of a type that had to be
        header = json.dumps([stamps, self._tree(item)], separators=(",", ":")).encode()
        header += b" " * (-(len(header) + 8) % _ALIGN)
        self.parts = [len(header).to_bytes(8, "little") + header, *self._arrays]

    def record(self) -> Readable:
        return _InMemory(np.concatenate([np.frombuffer(part, np.uint8) for part in self.parts]))

    def _tree(self, value: Any) -> Any:
        kind = type(value)
        if kind in (int, float, bool, str, type(None)):
            return value
        if kind in _SEQUENCES.values():
            return [kind.__name__, *map(self._tree, value)]
        if kind is dict:
            return ["dict", *(self._tree(part) for pair in value.items() for part in pair)]
        if kind in _TEXTS.values():
            return [kind.__name__, str(value)]
        if kind in (bytes, bytearray):
            return [kind.__name__, *self._place(np.frombuffer(value, np.uint8))]
        if (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and _is_flat(value):
            array = np.asarray(value)
            order = axis_order(array.strides)
            raw = raw_bytes(array.transpose(order))
            tag = "scalar" if isinstance(value, np.generic) else "array"
            return [tag, array.dtype.str, array.shape, order, *self._place(raw)]
        if kind is np.ndarray and value.dtype == object:
            return ["objects", value.shape, *map(self._tree, value.flat)]
        if objects.is_simple_table(value):
            return [kind.__name__, *map(self._tree, objects.table_parts(value))]
        if kind is torch.Tensor and is_dense(value) and not vars(value):
            return self._tensor(value)
        if id(value) in self._names.numbers:
            return ["part", self._names.numbers[id(value)]]
        if isinstance(value, type) and self._names.find(class_name(value)) is value:
            return ["class", class_name(value)]
        if self._names.find(class_name(kind)) is kind and (state := objects.state(value)):
            return ["object", class_name(kind), *map(self._tree, state)]
        self.pickled = kind.__name__
        return ["pickle", *self._place(np.frombuffer(pickle.dumps(value), np.uint8))]

    def _tensor(self, value: torch.Tensor) -> Any:
        order = axis_order(value.stride())
        raw = raw_bytes(value.permute(order))
        dtype = str(value.dtype).removeprefix("torch.")
        return ["tensor", dtype, tuple(value.shape), order, *self._place(raw), str(value.device)]

    def _place(self, raw: Bytes) -> tuple[int, int]:
        if padding := -self._size % _ALIGN:
            self._arrays.append(bytes(padding))
        self._arrays.append(raw)
        self._size += padding + len(raw)
        return self._size - len(raw), len(raw)


class Decoder:
    """Gives a new copy of a record's item each time. Raises if the record is damaged."""

    def __init__(self, record: Readable, names: Names) -> None:
        self._record, self._names = record, names
        self._head = record.read(0, min(record.size, _HEAD))
        length = int.from_bytes(self._head[:8].tobytes(), "little")
        self.stamps, self._root = json.loads(self._read(8, length).tobytes())
        self._start = 8 + length

    def item(self) -> Any:
        return self._value(self._root)

    def rows(self, rows: slice) -> Any:
        """`item()[rows]`, reading no more than those rows where they lie together."""
        match self._root:
            case ["array" | "tensor" as tag, dtype, [count, *shape], [0, *_] as order, *rest]:
                chosen = range(count)[rows]
                if chosen and chosen.step == 1:
                    start, width = rest[0], rest[1] // count
                    place = start + chosen.start * width, len(chosen) * width
                    return self._value(
                        [tag, dtype, [len(chosen), *shape], order, *place, *rest[2:]]
                    )
        return self.item()[rows]

    def _value(self, tree: Any) -> Any:
        if not isinstance(tree, list):
            return tree
        match tree:
            case ["array" | "scalar" as tag, dtype, shape, order, start, size]:
                flat = self._read(self._start + start, size).view(dtype)
                array = flat.reshape([shape[axis] for axis in order]).transpose(inverse(order))
                return array if tag == "array" else array[()]
            case ["tensor", dtype, shape, order, start, size, device]:
                raw = torch.from_numpy(self._read(self._start + start, size))
                values = (raw if size else torch.empty(0, device="cpu")).view(getattr(torch, dtype))
                return values.view([shape[a] for a in order]).permute(inverse(order)).to(device)
            case ["objects", shape, *parts]:
                return np.fromiter(map(self._value, parts), object, len(parts)).reshape(shape)
            case ["Series" | "DataFrame" as tag, *parts]:
                return objects.table(tag, [*map(self._value, parts)])
            case ["dict", *parts]:
                contents = map(self._value, parts)
                return dict(zip(contents, contents, strict=True))
            case ["bytes" | "bytearray" as tag, start, size]:
                return (bytes if tag == "bytes" else bytearray)(self._bytes(start, size))
            case ["part", number]:
                return self._names.parts[number]
            case ["class", name] if kind := self._names.find(name):
                return kind
            case ["object", name, content, attributes]:
                return objects.built(
                    self._names.find(name), self._value(content), self._value(attributes)
                )
            case ["pickle", start, size] if not self._record.is_on_disk:
                return pickle.loads(self._bytes(start, size))
            case [tag, text] if tag in _TEXTS:
                return _TEXTS[tag](text)
        return _SEQUENCES[tree[0]](map(self._value, tree[1:]))

    def _bytes(self, start: int, size: int) -> memoryview:
        return self._read(self._start + start, size).data

    def _read(self, start: int, size: int) -> Bytes:
        if start + size <= len(self._head):
            return self._head[start : start + size].copy()
        return self._record.read(start, size)


def _is_flat(value: Any) -> bool:
    return value.dtype.kind not in "OVT" and value.dtype.itemsize > 0

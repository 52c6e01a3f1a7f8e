"""Items as bytes, for RAM and for pipes."""

import io
import os
import pickle
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from PIL import Image

from nbgpu._batches import as_tensor, flatten, is_dense
from nbgpu._compact import Scaled, as_subclass, axis_order, inverse, raw_bytes
from nbgpu._items.parts import Internal
from nbgpu._items.source import Item
from nbgpu._items.split.deferring import Deferred

_IMAGE = Scaled(torch.float32, 255)
_IMAGE_VALUES = 256  # smaller tensors are not worth the attempt


class Packer(Internal):
    """Turns items into bytes and back, for this process and its forks; never for a file.

    Objects in `shared` (by id), classes and functions are referred to and not copied. That also
    covers the classes that pickle cannot name: local ones, and those of a cell that was run again.
    """

    def __init__(self, shared: Mapping[int, Any] | None = None) -> None:
        self._shared = dict(shared or {})
        self._process = os.getpid()

    def dumps(
        self, item: Item, aside: Callable[[pickle.PickleBuffer], bool] | None = None
    ) -> bytes:
        """An item as bytes.

        `aside` is pickle's `buffer_callback`, which may take arrays as they are.
        """
        file = io.BytesIO()
        pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=aside)
        pickler.reference, pickler.is_compact = self._reference, aside is None
        pickler.dump(item)
        return file.getvalue()

    def loads(self, packed: bytes | memoryview, aside: Iterable[memoryview] | None = None) -> Item:
        unpickler = _Unpickler(io.BytesIO(packed), buffers=aside)
        unpickler.shared = self._shared
        return unpickler.load()

    def share(self, shared: Mapping[int, object]) -> None:
        self._shared.update(shared)

    def copy(self, item: Item) -> Item:
        """A copy in which each part is the version that `shared` gives."""
        return self.loads(self.dumps(item))

    def _reference(self, value: Any) -> int | None:
        # What a fork added, its parent would not know.
        if isinstance(value, type | types.FunctionType) and os.getpid() == self._process:
            self._shared.setdefault(id(value), value)
        return id(value) if id(value) in self._shared else None


def decoded(item: Item) -> Item:
    """The item, with its images decoded: that closes their files, and blames the right item."""
    for leaf in flatten(item)[0]:
        image = leaf.value if isinstance(leaf, Deferred) else leaf
        if isinstance(image, Image.Image):
            image.load()
    return item


class _Pickler(pickle.Pickler):
    reference: Any
    is_compact: bool

    def persistent_id(self, value: Any) -> Any:
        return self.reference(value)

    def reducer_override(self, value: Any) -> Any:
        # torch's own way is slow, and writes the whole of the tensor that a row is a view of.
        if not is_dense(value):
            return NotImplemented
        plain = as_tensor(value).cpu()
        order = axis_order(plain.stride())
        plain = plain.permute(order).contiguous()
        is_large = plain.dtype == torch.float32 and plain.numel() >= _IMAGE_VALUES
        codes = _IMAGE.encode(plain) if is_large and self.is_compact else None
        raw = pickle.PickleBuffer(raw_bytes(plain if codes is None else codes).data)
        dtype = plain.dtype if codes is None else None
        recipe = raw, dtype, tuple(plain.shape), order, type(value), vars(value)
        # Under `torch.set_default_device`, the steps that follow make their own tensors there.
        goes_back = not value.is_cpu and value.device == torch.get_default_device()
        return _tensor, (*recipe, value.device) if goes_back else recipe


class _Unpickler(pickle.Unpickler):
    shared: dict[int, Any]

    def persistent_load(self, key: Any) -> Any:
        return self.shared[key]


def _tensor(
    raw: bytearray | memoryview,
    dtype: torch.dtype | None,
    shape: tuple[int, ...],
    order: list[int],
    kind: type[torch.Tensor],
    attributes: dict[str, Any],
    device: torch.device | None = None,
) -> torch.Tensor:
    if dtype is None:
        values = _IMAGE.decode(torch.frombuffer(raw, dtype=torch.uint8))
    elif raw:
        values = torch.frombuffer(raw, dtype=dtype)
        values = values if isinstance(raw, memoryview) else values.clone()
    else:
        values = torch.empty(0, dtype=dtype, device="cpu")
    values = values.view(shape).permute(inverse(order))
    values = values if device is None else values.to(device)
    return (
        values if kind is torch.Tensor and not attributes else as_subclass(kind, attributes, values)
    )

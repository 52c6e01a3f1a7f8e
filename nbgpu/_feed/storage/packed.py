"""Items of any shape and type, as bytes in RAM.

Forked workers share these bytes, whereas reference counts would make each copy a list of objects.
"""

import io
import os
import pickle
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nbgpu._batches import as_tensor, is_dense
from nbgpu._errors import NbgpuError
from nbgpu._feed.budget import ensure_fits
from nbgpu._feed.storage.compact import Scaled
from nbgpu._feed.storage.raw import as_subclass, axis_order, inverse, raw_bytes

_IMAGE = Scaled(torch.float32, 255)
_IMAGE_VALUES = 256  # smaller tensors are not worth the attempt


class Packer:
    """Turns items into bytes and back, for this process and its forks; never for a file.

    Objects in `shared` (by id), classes and functions are referred to and not copied. That also
    covers the classes that pickle cannot name: local ones, and those of a cell that was run again.
    """

    def __init__(self, shared: Mapping[int, Any] | None = None) -> None:
        self._shared = dict(shared or {})
        self._process = os.getpid()

    def dumps(self, item: Any) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.reference = self._reference
        pickler.dump(item)
        return file.getvalue()

    def loads(self, packed: bytes | memoryview) -> Any:
        unpickler = _Unpickler(io.BytesIO(packed))
        unpickler.shared = self._shared
        return unpickler.load()

    def _reference(self, value: Any) -> int | None:
        # What a fork added, its parent would not know.
        if isinstance(value, type | types.FunctionType) and os.getpid() == self._process:
            self._shared[id(value)] = value
        return id(value) if id(value) in self._shared else None


class Packed:
    """A store on the host: blocks of bytes, and each item's block, start and stop."""

    device = torch.device("cpu")
    tensors: tuple[torch.Tensor, ...] = ()

    def __init__(self, blocks: list[bytes], places: np.ndarray[Any, Any], packer: Packer) -> None:
        self._blocks, self._places, self._packer = blocks, places, packer

    def __len__(self) -> int:
        return len(self._places)

    def item(self, row: int) -> Any:
        block, start, stop = self._places[row].tolist()
        return self._packer.loads(memoryview(self._blocks[block])[start:stop])


class PackedWriter:
    """Sizes a packed store from a sample, and fills it a run of items at a time."""

    device = Packed.device

    def __init__(self, sample: list[Any], packer: Packer, length: int) -> None:
        self._packer = packer
        self._blocks: list[bytes] = []
        self._places: list[np.ndarray[Any, Any]] = []
        sampled = sum(len(self.prepare(item)) for item in sample)
        self._allowed = self.nbytes = sampled * length // max(1, len(sample))

    def prepare(self, item: Any) -> bytes:
        try:
            return self._packer.dumps(item)
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise NbgpuError(
                f"An item holds something that cannot be copied ({error}). Return the data "
                "itself from the dataset, and not a handle or a generator."
            ) from error

    def pack(self, items: list[bytes]) -> tuple[bytes, list[int]]:
        return b"".join(items), [len(item) for item in items]

    def write(self, start: int, pack: tuple[bytes, list[int]]) -> None:
        block, sizes = pack
        self._allowed -= len(block)
        if self._allowed < 0:  # the items are larger than the sample's
            self._allowed = max(len(block), self.nbytes // 20)
            way_out = (
                f"Items grow larger than the first ones sampled. Use the first {start:,} only."
            )
            ensure_fits(self._allowed, self.device, "the rest of this data", way_out)
        stops = np.cumsum(sizes)
        self._places.append(
            np.stack([np.full_like(stops, len(self._blocks)), stops - sizes, stops], 1)
        )
        self._blocks.append(block)

    def finish(self) -> Packed:
        places = np.concatenate([np.empty((0, 3), np.int64), *self._places])
        return Packed(self._blocks, places, self._packer)

    def discard(self) -> None:
        self._blocks.clear()
        self._places.clear()


class _Pickler(pickle.Pickler):
    reference: Any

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
        codes = _IMAGE.encode(plain) if is_large else None
        raw = bytearray(raw_bytes(plain if codes is None else codes).data)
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
    raw: bytearray,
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
        values = torch.frombuffer(raw, dtype=dtype).clone()
    else:
        values = torch.empty(0, dtype=dtype, device="cpu")
    values = values.view(shape).permute(inverse(order))
    values = values if device is None else values.to(device)
    return (
        values if kind is torch.Tensor and not attributes else as_subclass(kind, attributes, values)
    )

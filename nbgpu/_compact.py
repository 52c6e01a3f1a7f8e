"""Tensors as bytes, and back, bit for bit. Images that arrive as wider numbers take one a value."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from nbgpu._batches import as_tensor

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
MIN_VALUES = 16  # per item; labels and short rows are not worth converting every batch
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Codec(Protocol):
    """Turns values into one byte each, and back."""

    def encode(self, values: torch.Tensor) -> torch.Tensor | None:
        """uint8 codes, or None unless they decode to exactly these values."""

    def decode(self, codes: torch.Tensor) -> torch.Tensor: ...


class Scaled:
    """Whole numbers from 0 to 255, or those over 255."""

    def __init__(self, dtype: torch.dtype, divisor: int) -> None:
        self._dtype, self._divisor = dtype, divisor
        self._on_device = OnDevice(torch.tensor(divisor, dtype=dtype, device="cpu"))

    def encode(self, values: torch.Tensor) -> torch.Tensor | None:
        whole = values if self._divisor == 1 else (values * self._divisor).round_()
        codes = whole.to(torch.uint8)
        return codes if _identical(self.decode(codes), values) else None

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        values = codes.to(self._dtype)
        # CUDA divides by a host number through its reciprocal, which is not exact.
        return values if self._divisor == 1 else values.div_(self._on_device(codes.device))


class Palette:
    """Up to 256 evenly spaced values per channel: an image after any normalization.

    A value's code is its place on the grid, modulo 256, so the grid's ends need not be known.
    The exact value of each code is learnt as it turns up.
    """

    def __init__(self, origins: torch.Tensor, steps: torch.Tensor, dtype: torch.dtype) -> None:
        self._origins, self._steps = origins, steps
        channels = torch.arange(origins.numel(), dtype=torch.int32, device="cpu").view_as(origins)
        self._offsets = OnDevice(channels * 256)
        unknown = torch.full((origins.numel() * 256,), torch.nan, dtype=dtype, device="cpu")
        self._values = OnDevice(unknown)

    @classmethod
    def fit(cls, sample: torch.Tensor, axis: int | None) -> "Palette | None":
        origins, steps = [], []
        for channel in [sample] if axis is None else sample.unbind(axis):
            if channel.flatten()[:4096].unique().numel() > 256:
                return None
            levels = channel.unique().double()
            if not 2 <= len(levels) <= 256 or not levels.isfinite().all():
                return None
            span = levels[-1] - levels[0]
            origins.append(levels[0])
            steps.append(span / (span / levels.diff().min()).round())
        shape = [len(origins) if dim == axis else 1 for dim in range(sample.ndim)]
        origin, step = (torch.stack(part).float().view(shape) for part in (origins, steps))
        return cls(origin, step, sample.dtype)

    def encode(self, values: torch.Tensor) -> torch.Tensor | None:
        places = (values.float() - self._origins).div_(self._steps).round_()
        codes = places.to(torch.int16).to(torch.uint8)
        if _identical(self.decode(codes), values):
            return codes
        known = self._values.host
        slots = (codes + self._offsets.host).flatten().long()
        learnt = torch.where(known.isnan(), known.scatter(0, slots, values.flatten()), known)
        self._values = OnDevice(learnt)
        return codes if _identical(self.decode(codes), values) else None

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        slots = codes.int().add_(self._offsets(codes.device)).flatten()
        return self._values(codes.device).index_select(0, slots).view(codes.shape)


class OnDevice:
    """A small constant, copied to each device once."""

    def __init__(self, host: torch.Tensor) -> None:
        self.host = host
        self._copies = {host.device: host}

    def __call__(self, device: torch.device) -> torch.Tensor:
        if device not in self._copies:
            self._copies[device] = self.host.to(device)
        return self._copies[device]

    def __reduce__(self) -> tuple[type, tuple[torch.Tensor]]:
        """Pickles it without the copies: `map_location` would move them away from their keys."""
        return OnDevice, (self.host,)


def find_codec(sample: torch.Tensor) -> Codec | None:
    """A codec that holds these rows exactly, if there is one. Later rows may still defeat it."""
    floating = sample.dtype in (torch.float16, torch.float32, torch.float64)
    if not (floating or sample.dtype in _BITS.values()) or sample[:1].numel() < MIN_VALUES:
        return None
    for divisor in (1, 255) if floating else (1,):
        if (scaled := Scaled(sample.dtype, divisor)).encode(sample) is not None:
            return scaled
    channel_axes = [axis for axis in (1, sample.ndim - 1) if sample.shape[axis] <= 4]
    for axis in [*channel_axes, None] if floating else []:
        palette = Palette.fit(sample, axis)
        if palette and palette.encode(sample) is not None:
            return palette
    return None


def _identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    bits = _BITS[a.element_size()]  # as numbers, -0.0 would equal 0.0
    return torch.equal(a.view(bits), b.view(bits))


def axis_order(strides: Sequence[int]) -> list[int]:
    """The axes, from outermost in memory. Kernels round differently for channels-last data."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def raw_bytes(array: Any) -> Bytes:
    """Its values, with the last axis innermost. A view of them where that is possible."""
    if not isinstance(array, torch.Tensor):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    plain = as_tensor(array).cpu().to_dense()
    flat = plain.resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def as_subclass(kind: type[torch.Tensor], attributes: dict[str, Any], values: Any) -> Any:
    """A plain tensor as the kind that it was, such as a box with its canvas."""
    values = values.as_subclass(kind)
    vars(values).update(attributes)
    return values

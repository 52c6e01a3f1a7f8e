"""Images as windows on flat memory, which are cropped and flipped without moving a pixel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from nbgpu._augment.draws import Array
from nbgpu._augment.tensors import all_beside, beside, suits_numpy

Size = tuple[int, int]
Mode = Literal["constant", "edge", "reflect", "symmetric"]  # as in `numpy.pad`
Interpolation = Literal["nearest", "bilinear", "bicubic"]
_SMALL = 64 * 64  # pixels: up to here, a Python loop over the images costs more than copying them
_MANY = 8  # images


class Border(NamedTuple):
    """What lies beyond an image's edges."""

    mode: Mode = "constant"
    fill: tuple[float, ...] = (0,)  # one value, or one for each channel

    def colour(self, like: Tensor) -> Tensor:
        """The fill as (C, 1, 1), with the dtype and on the device of `like`."""
        fill = np.clip(self.fill, 0, 255) if like.dtype == torch.uint8 else np.array(self.fill)
        return beside(like, fill.reshape(-1, 1, 1), like.dtype)


@dataclass(frozen=True)
class Windows:
    """Where each image lies in `memory`, which is only ever read. The arrays are on the host."""

    memory: Tensor
    starts: Array  # of each top left pixel
    sizes: Array  # height and width
    strides: Array  # down and across, negative after a flip
    channels: int
    channel_stride: int = 1

    @staticmethod
    def of(batch: Tensor, sizes: Array | None = None) -> "Windows":
        """The images of a (B, C, H, W) tensor, or their top left parts of these sizes."""
        count, strides = len(batch), batch.stride()
        span = 1 + sum((n - 1) * stride for n, stride in zip(batch.shape, strides, strict=True))
        return Windows(
            batch.as_strided((span,), (1,)),
            np.arange(count) * strides[0],
            np.full((count, 2), batch.shape[2:]) if sizes is None else sizes,
            np.full((count, 2), strides[2:]),
            batch.shape[1],
            strides[1],
        )

    @staticmethod
    def packed(memory: Tensor, starts: Array, sizes: Array, channels: int) -> "Windows":
        starts, sizes = np.asarray(starts, np.int64), np.asarray(sizes, np.int64)
        strides = np.column_stack([sizes[:, 1], np.ones_like(starts)]) * channels
        return Windows(memory, starts, sizes, strides, channels)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Array | slice) -> "Windows":
        starts, sizes, strides = self.starts[rows], self.sizes[rows], self.strides[rows]
        return replace(self, starts=starts, sizes=sizes, strides=strides)

    @property
    def largest(self) -> Size:
        return largest(self.sizes)

    @property
    def is_even(self) -> bool:
        return bool((self.sizes == self.sizes[0]).all())

    def cropped(self, corners: Array, sizes: Array) -> "Windows":
        return replace(self, starts=self.starts + (corners * self.strides).sum(1), sizes=sizes)

    def flipped(self, flips: Array) -> "Windows":
        """The windows, each upside down or mirrored as its pair in `flips` says."""
        moved = self.cropped(flips * (self.sizes - 1), self.sizes)
        return replace(moved, strides=np.where(flips, -self.strides, self.strides))

    def transposed(self, is_chosen: Array) -> "Windows":
        sizes, strides = (
            np.where(is_chosen[:, None], pair[:, ::-1], pair) for pair in (self.sizes, self.strides)
        )
        return replace(self, sizes=sizes, strides=strides)

    def read(self, size: Size | None = None, border: Border | None = None) -> Tensor:
        """A new (B, C, H, W) tensor. Beyond a smaller image lies the border, or else anything."""
        height, width = size = size or self.largest
        is_full = (self.sizes == size).all()
        if border and not is_full:
            places = torch.arange(max(size), device=self.memory.device)
            return self.pick(places[:height, None], places[:width], border)
        if suits_numpy(self.memory):
            batch = self.memory.new_empty(len(self), self.channels, height, width)
            self._copy_to(batch.numpy())
            return batch
        terms = np.stack([np.outer((1, 0), self.starts), self.strides.T, self.sizes.T - 1])
        (starts, strides, last), places = all_beside(
            self.memory, torch.int64, terms[..., None], np.arange(max(size))
        )
        rows, columns = starts.addcmul(places if is_full else places.minimum(last), strides)
        return self._at(rows[:, :height, None] + columns[:, None, :width])

    def pick(self, ys: Tensor, xs: Tensor, border: Border | None = None) -> Tensor:
        """The pixels at whole coordinates, which broadcast to (B, H, W)."""
        layout = np.vstack([self.starts, self.strides.T, self.sizes.T - 1, 0 * self.starts])
        starts, down, across, bottom, right, zero = beside(self.memory, layout[..., None, None])
        y, x = ys, xs
        if border:
            y, x = _fold(ys, zero, bottom, border.mode), _fold(xs, zero, right, border.mode)
        batch = self._at(starts.addcmul(y, down).addcmul(x, across))
        if border and border.mode == "constant":
            return batch.where(((y == ys) & (x == xs)).unsqueeze(1), border.colour(batch))
        return batch

    def arrays(self) -> Iterator[Array]:
        """Views of the host's memory, as (C, H, W). Unlike torch, NumPy has negative strides."""
        memory = self.memory.numpy()
        places = np.column_stack([self.starts, self.strides]) * memory.itemsize
        for (start, *strides), size in zip(places.tolist(), self.sizes.tolist(), strict=True):
            strides = [self.channel_stride * memory.itemsize, *strides]
            yield np.ndarray((self.channels, *size), memory.dtype, memory, start, strides)

    def _at(self, places: Tensor) -> Tensor:
        reach = len(self.memory) - (self.channels - 1) * self.channel_stride
        shape = len(self), self.channels, reach
        planes = self.memory.as_strided(shape, (0, self.channel_stride, 1))
        batch = planes.gather(2, places.flatten(1).unsqueeze(1).expand(-1, self.channels, -1))
        return batch.view(*shape[:2], *places.shape[1:])

    def _copy_to(self, batch: Array) -> None:
        memory, count = self.memory.numpy(), len(self)
        is_left = np.ones(count, bool)
        if batch[0, 0].size <= _SMALL:  # those with equal strides go together, at the batch's size
            reach = self.strides * np.subtract(batch.shape[2:], 1)
            ends = self.starts + reach.clip(0).sum(1) + (self.channels - 1) * self.channel_stride
            is_safe = (self.starts + reach.clip(max=0).sum(1) >= 0) & (ends < len(memory))
            layouts = self.strides @ (1 << 32, 1)
            kinds, counts = np.unique(layouts[is_safe], return_counts=True)
            for layout in kinds[counts >= _MANY]:
                rows = np.flatnonzero(is_safe & (layouts == layout))
                strides = memory.itemsize * np.r_[1, self.channel_stride, self.strides[rows[0]]]
                from_anywhere = as_strided(memory, (len(memory), *batch.shape[1:]), strides)
                batch[rows], is_left[rows] = from_anywhere[self.starts[rows]], False
        for row, image in zip(np.flatnonzero(is_left), self[is_left].arrays(), strict=True):
            batch[row, :, : image.shape[1], : image.shape[2]] = image


def largest(sizes: Array) -> Size:
    height, width = sizes.max(0).tolist()
    return height, width


def _fold(places: Tensor, zero: Tensor, last: Tensor, mode: Mode) -> Tensor:
    """The pixel that each place shows, in an image that is padded in this way."""
    if mode in ("constant", "edge"):
        return places.clamp(zero, last)
    mirror = 2 * last + (mode == "symmetric")
    places = places % (mirror + 1 if mode == "symmetric" else mirror.clamp(min=1))
    return torch.minimum(places, mirror - places)

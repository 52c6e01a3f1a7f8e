"""Images as windows on flat memory. Cropping or flipping them moves no pixel until they are read."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbgpu._augment.draws import Array
from nbgpu._machine.uploads import upload

Size = tuple[int, int]
Mode = Literal["constant", "edge", "reflect", "symmetric"]  # as in `numpy.pad`


class Border(NamedTuple):
    """What lies beyond an image's edges."""

    mode: Mode = "constant"
    fill: tuple[float, ...] = (0,)  # one value, or one for each channel

    def colour(self, like: Tensor) -> Tensor:
        """The fill as (C, 1, 1), or as a scalar, which needs no upload."""
        values = torch.tensor(self.fill, dtype=torch.float64, device="cpu").to(like.dtype)
        return values[0] if len(set(self.fill)) == 1 else upload(values.view(-1, 1, 1), like.device)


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
        return Windows(
            memory, starts, sizes, (sizes[:, ::-1] * (1, 0) + (0, 1)) * channels, channels
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Array | slice) -> "Windows":
        starts, sizes, strides = self.starts[rows], self.sizes[rows], self.strides[rows]
        return replace(self, starts=starts, sizes=sizes, strides=strides)

    @property
    def largest(self) -> Size:
        height, width = self.sizes.max(0).tolist()
        return height, width

    @property
    def is_even(self) -> bool:
        return bool((self.sizes == self.sizes[0]).all())

    def cropped(self, corners: Array, sizes: Array) -> "Windows":
        return replace(self, starts=self.starts + (corners * self.strides).sum(1), sizes=sizes)

    def flipped(self, flips: Array) -> "Windows":
        """`flips` says of each image whether to turn it upside down, and whether to mirror it."""
        moved = self.cropped(flips * (self.sizes - 1), self.sizes)
        return replace(moved, strides=np.where(flips, -self.strides, self.strides))

    def transposed(self, is_chosen: Array) -> "Windows":
        sizes, strides = (
            np.where(is_chosen[:, None], pair[:, ::-1], pair) for pair in (self.sizes, self.strides)
        )
        return replace(self, sizes=sizes, strides=strides)

    def read(self, size: Size | None = None) -> Tensor:
        """A new (B, C, H, W) tensor. Beyond a smaller image's own size, its values mean nothing."""
        height, width = size or self.largest
        if self.memory.is_cpu and self.memory.dtype != torch.bfloat16:
            batch = self.memory.new_empty(len(self), self.channels, height, width)
            for row, (target, (h, w)) in enumerate(
                zip(batch.numpy(), self.sizes.tolist(), strict=True)
            ):
                target[:, :h, :w] = self.view(row)
            return batch
        places = torch.arange(max(height, width), device=self.memory.device)
        is_inside = (self.sizes == (height, width)).all()
        return self.pick(
            places[:height, None], places[:width], None if is_inside else Border("edge")
        )

    def view(self, row: int) -> Array:
        """One image in the host's memory, as (C, H, W). NumPy allows negative strides."""
        memory = self.memory.numpy()
        strides = [n * memory.itemsize for n in (self.channel_stride, *self.strides[row].tolist())]
        shape = self.channels, *self.sizes[row].tolist()
        return np.ndarray(shape, memory.dtype, memory, self.starts[row] * memory.itemsize, strides)

    def pick(self, ys: Tensor, xs: Tensor, border: Border | None = None) -> Tensor:
        """The pixels at whole coordinates, which broadcast to (B, H, W). With no border, all are inside."""
        layout = np.vstack([self.starts, self.strides.T, self.sizes.T - 1, 0 * self.starts])
        starts, down, across, bottom, right, zero = beside(self.memory, layout[..., None, None])
        y, x = ys, xs
        if border:
            y, x = fold(ys, zero, bottom, border.mode), fold(xs, zero, right, border.mode)
        span = len(self.memory) - (self.channels - 1) * self.channel_stride
        pixels = self.memory.as_strided((span, self.channels), (1, self.channel_stride))
        batch = pixels[starts.addcmul(y, down).addcmul(x, across)].permute(0, 3, 1, 2)
        if border and border.mode == "constant":
            return batch.where(((y == ys) & (x == xs)).unsqueeze(1), border.colour(batch))
        return batch


def fold(places: Tensor, zero: Tensor, last: Tensor, mode: Mode) -> Tensor:
    """The pixel that each place shows, in an image that is padded in this way."""
    if mode in ("constant", "edge"):
        return places.clamp(zero, last)
    mirror = 2 * last + (mode == "symmetric")
    places = places % (mirror + 1 if mode == "symmetric" else mirror.clamp(min=1))
    return torch.minimum(places, mirror - places)


def beside(batch: Tensor, values: Array, dtype: torch.dtype | None = None) -> Tensor:
    """Parameters, on a batch's device."""
    return upload(torch.from_numpy(np.ascontiguousarray(values)).to(dtype=dtype), batch.device)

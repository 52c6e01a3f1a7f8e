"""A batch of images on its way through the steps, with the masks that follow them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.windows import Size, Windows, largest
from nbgpu._augment.tensors import beside, suits_numpy

Layer = torch.Tensor | Windows


class Images:
    """A batch of images and their masks.

    `pixels` and each mask are (B, C, H, W), in any memory format. A mask has its image's size.
    Until they are asked for, they may be windows on other memory, and differ in size.
    """

    def __init__(self, pixels: Layer, masks: Sequence[Layer] = ()) -> None:
        self.layers = [pixels, *masks]

    @staticmethod
    def packed(sizes: Array, layers: Sequence[tuple[torch.Tensor, Array, int]]) -> "Images":
        """Stored images of these heights and widths, each contiguous as (H, W, C).

        The pixels, and then each mask, are a flat tensor, each image's start in it, and C.
        """
        pixels, *masks = (Windows.packed(flat, starts, sizes, c) for flat, starts, c in layers)
        return Images(pixels, masks)

    def __len__(self) -> int:
        return len(self.layers[0])

    @property
    def pixels(self) -> torch.Tensor:
        return self._read(0)

    @property
    def masks(self) -> tuple[torch.Tensor, ...]:
        return tuple(map(self._read, range(1, len(self.layers))))

    @property
    def windows(self) -> list[Windows]:
        """Windows on the pixels, and then on each mask."""
        return [windows_on(layer) for layer in self.layers]

    @property
    def device(self) -> torch.device:
        return _tensor(self.layers[0]).device

    @property
    def sizes(self) -> Array:
        """Each image's height and width."""
        return windows_on(self.layers[0]).sizes

    def with_pixels(self, pixels: torch.Tensor) -> "Images":
        return Images(pixels, self.layers[1:])

    def select(self, rows: Array) -> "Images":
        pixels, *masks = (_selected(layer, rows) for layer in self.layers)
        return Images(pixels, masks)

    def replaced(self, rows: Array, others: "Images") -> "Images":
        """These images, with `others` in these rows. It may write in place."""
        pairs = zip(self.layers, others.layers, strict=True)
        pixels, *masks = (_replaced(own, rows, other) for own, other in pairs)
        return Images(pixels, masks)

    def _read(self, index: int) -> torch.Tensor:
        layer = self.layers[index]
        if isinstance(layer, Windows):
            if not layer.is_even:
                raise ValueError("Images of differing sizes are not one tensor.")
            layer = self.layers[index] = layer.read()
        return layer


def layer_of(batch: torch.Tensor, sizes: Array) -> Layer:
    """Images of these sizes, which lie in the top left corners of a batch."""
    return batch if (sizes == batch.shape[2:]).all() else Windows.of(batch, sizes)


def windows_on(layer: Layer) -> Windows:
    return layer if isinstance(layer, Windows) else Windows.of(layer)


def _tensor(layer: Layer) -> torch.Tensor:
    return layer.memory if isinstance(layer, Windows) else layer


def _selected(layer: Layer, rows: Array) -> Layer:
    if isinstance(layer, Windows):
        return layer[rows]
    if suits_numpy(layer):
        return torch.from_numpy(layer.numpy()[rows])
    return layer.index_select(0, beside(layer, rows))


def _written(batch: torch.Tensor, rows: Array, others: torch.Tensor) -> torch.Tensor:
    if not suits_numpy(batch):
        return batch.index_copy_(0, beside(batch, rows), others)
    batch.numpy()[rows] = others.numpy()
    return batch


def _replaced(own: Layer, rows: Array, other: Layer) -> Layer:
    old, new = windows_on(own), windows_on(other)

    def merged(ours: Array, theirs: Array) -> Array:
        ours = ours.copy()
        ours[rows] = theirs
        return ours

    sizes = merged(old.sizes, new.sizes)
    if old.memory is new.memory:
        starts, strides = merged(old.starts, new.starts), merged(old.strides, new.strides)
        return replace(old, starts=starts, sizes=sizes, strides=strides)
    size = largest(sizes)
    kept = own if old.largest == size else replace(old, sizes=np.minimum(old.sizes, size))
    return layer_of(_written(_at_size(kept, size), rows, _at_size(other, size)), sizes)


def _at_size(layer: Layer, size: Size) -> torch.Tensor:
    is_ready = isinstance(layer, torch.Tensor) and layer.shape[2:] == size
    return _tensor(layer) if is_ready else windows_on(layer).read(size)

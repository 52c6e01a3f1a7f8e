"""A batch of images on its way through the steps, with the masks that follow them."""

from collections.abc import Sequence

import numpy as np
import torch

from nbgpu._augment.draws import Array
from nbgpu._machine.uploads import upload


class Images:
    """`pixels` and each mask are (B, C, H, W), in any memory format."""

    def __init__(self, pixels: torch.Tensor, masks: Sequence[torch.Tensor] = ()) -> None:
        self.pixels, self.masks = pixels, tuple(masks)

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def device(self) -> torch.device:
        return self.pixels.device

    @property
    def sizes(self) -> Array:
        """Each image's height and width."""
        return np.tile(self.pixels.shape[2:], (len(self), 1))

    def with_pixels(self, pixels: torch.Tensor) -> "Images":
        return Images(pixels, self.masks)

    def select(self, rows: Array) -> "Images":
        index = self.beside(rows)
        return Images(self.pixels[index], [mask[index] for mask in self.masks])

    def replaced(self, rows: Array, others: "Images") -> "Images":
        """These images, with `others` in these rows. It may write in place."""
        index = self.beside(rows)
        self.pixels.index_copy_(0, index, others.pixels)
        for own, other in zip(self.masks, others.masks, strict=True):
            own.index_copy_(0, index, other)
        return self

    def beside(self, values: Array, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Parameters, on the images' device."""
        return upload(torch.from_numpy(np.ascontiguousarray(values)).to(dtype=dtype), self.device)

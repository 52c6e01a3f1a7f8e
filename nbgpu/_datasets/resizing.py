"""Resizes images that came as arrays."""

import numpy as np
import torch
from torch.nn.functional import interpolate

from nbgpu._datasets.contents import Contents, Request, row_chunks
from nbgpu._errors import NbgpuError


def resize(contents: Contents, request: Request) -> None:
    """Apply `image_size` in place. Files have been resized as they were decoded."""
    size = request.image_size
    if size is None:
        return
    if not all(split.holds_images for split in contents.splits.values()):
        raise NbgpuError(f"{request.source} holds no images to resize. Leave image_size= out.")
    todo = [split for split in contents.splits.values() if split.x.shape[2:] != (size, size)]
    if todo:
        request.ensure_room(sum(split.x[:, :, 0, 0].nbytes for split in todo) * size * size)
    for split in todo:
        count, channels, height, width = split.x.shape
        side = min(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        squares = torch.from_numpy(split.x)[:, :, top : top + side, left : left + side]
        split.x = np.empty((count, channels, size, size), split.x.dtype)
        for rows in row_chunks(count, 4 * channels * max(side, size) ** 2):
            chunk = interpolate(squares[rows].float(), size, mode="bilinear", antialias=True)
            split.x[rows] = (chunk.round_() if split.x.dtype == np.uint8 else chunk).numpy()

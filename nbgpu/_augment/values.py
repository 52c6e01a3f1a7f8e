"""Images as the libraries pass them, and as planes: tensors of (..., C, H, W)."""

from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from nbgpu._batches import as_tensor

Value = Any  # a PIL image, an array of (H, W) or (H, W, C), or a tensor of (C, H, W)
# torch can do next to nothing with the wider unsigned types.
_DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"}


def kind_of(value: Value) -> Literal["pil", "array", "tensor"] | None:
    """How an image is held.

    None for what is no image, or one that a library would treat in some other way.
    """
    if isinstance(value, Image.Image):
        return "pil" if value.mode in ("L", "RGB") else None
    if isinstance(value, np.ndarray):
        return "array" if value.ndim in (2, 3) and value.dtype.name in _DTYPES else None
    is_image = isinstance(value, torch.Tensor) and type(value).__name__ in ("Tensor", "Image")
    return "tensor" if is_image and value.ndim == 3 else None


def described(value: Value) -> str:
    if isinstance(value, Image.Image):
        return f"a PIL image of mode {value.mode}"
    if isinstance(value, np.ndarray | torch.Tensor):
        return f"{value.dtype} values of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def as_planes(value: Value) -> torch.Tensor:
    """An image as a tensor of (C, H, W), which may share its memory."""
    if isinstance(value, torch.Tensor):
        return as_tensor(value)
    pixels = np.require(value, requirements=["C", "W"])
    return torch.from_numpy(pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1))


def arranged_like(planes: torch.Tensor, value: Value) -> torch.Tensor:
    """The planes, with the channels where the value has them."""
    if isinstance(value, torch.Tensor):
        return planes
    is_flat = value.mode == "L" if isinstance(value, Image.Image) else value.ndim == 2
    return planes.squeeze(-3) if is_flat else planes.movedim(-3, -1)


def value_like(planes: torch.Tensor, value: Value) -> Value:
    """The inverse of `as_planes`, on the host."""
    pixels = arranged_like(planes, value).contiguous().cpu()
    if isinstance(value, torch.Tensor):
        return pixels.as_subclass(type(value))
    return Image.fromarray(pixels.numpy()) if isinstance(value, Image.Image) else pixels.numpy()


def copy_of(value: Value) -> Value:
    """A copy, for steps that work in place."""
    return value.clone() if isinstance(value, torch.Tensor) else value.copy()

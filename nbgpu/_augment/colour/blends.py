"""Brightness, contrast and saturation: blends with black, with the mean grey, and with grey.

Each library rounds in its own way, and an error of one level grows through the later steps, so
the rounding is reproduced. `pixels` are (B, 1 or 3, H, W), as bytes or as floats from 0 to 1, and
may be written over. `factors` are float32, (B, 1, 1, 1), on the same device.
"""

from typing import Literal

import torch

Arithmetic = Literal["pil", "v1", "v2"]  # the last two are torchvision's, for tensors


def grey(pixels: torch.Tensor, arithmetic: Arithmetic) -> torch.Tensor:
    """(B, 1, H, W), in the same dtype."""
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.float().split(1, dim=1)
    if arithmetic == "pil":
        luma = (red * 19595 + green * 38470 + blue * 7471 + 32768) / 65536
    elif arithmetic == "v1":
        luma = 0.2989 * red + 0.587 * green + 0.114 * blue
    else:
        luma = red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    return luma.to(pixels.dtype)


def blend(
    pixels: torch.Tensor, base: torch.Tensor, factors: torch.Tensor, arithmetic: Arithmetic
) -> torch.Tensor:
    """`base` where a factor is 0, and `pixels` where it is 1."""
    base = base.float()
    if arithmetic == "pil":
        mixed = (pixels - base).mul_(factors).add_(base)
    else:
        mixed = (pixels * factors).add_(base * (1 - factors))
    return mixed.clamp_(0, 1 if pixels.is_floating_point() else 255).to(pixels.dtype)


def brightness(pixels: torch.Tensor, factors: torch.Tensor, arithmetic: Arithmetic) -> torch.Tensor:
    return blend(pixels, torch.zeros_like(factors), factors, arithmetic)


def contrast(pixels: torch.Tensor, factors: torch.Tensor, arithmetic: Arithmetic) -> torch.Tensor:
    mean = grey(pixels, arithmetic).float().mean((1, 2, 3), keepdim=True)
    return blend(pixels, (mean + 0.5).floor() if arithmetic == "pil" else mean, factors, arithmetic)


def saturation(pixels: torch.Tensor, factors: torch.Tensor, arithmetic: Arithmetic) -> torch.Tensor:
    if pixels.shape[1] == 1:
        return pixels
    return blend(pixels, grey(pixels, arithmetic), factors, arithmetic)

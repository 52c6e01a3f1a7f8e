"""Brightness, contrast and saturation: blends with black, with the mean grey, and with grey.

Each library rounds in its own way, and an error of one level grows through the later steps, so
the rounding is reproduced. Pixels are (B, 1 or 3, H, W), as bytes or as floats from 0 to 1.
"""

from collections.abc import Callable
from typing import Literal

import torch

from nbgpu._augment.colour.planes import WeightedSum

Arithmetic = Literal["pil", "v1", "v2", "opencv"]  # torchvision's two are for tensors
Factors = torch.Tensor | float  # float32 of (B, 1, 1, 1), or one for all
GRID = 2**15  # float32 blends bytes without rounding, if the factor is a multiple of 1 / GRID

_TORCHVISION_GREY = WeightedSum([0.2989, 0.587, 0.114])
LUMAS: dict[Arithmetic, Callable[[torch.Tensor], torch.Tensor]] = {
    "pil": WeightedSum([19595 / 65536, 38470 / 65536, 7471 / 65536], offset=0.5),
    "opencv": WeightedSum([9798 / 32768, 19235 / 32768, 3735 / 32768], offset=0.5),
    "v1": _TORCHVISION_GREY.summed,
    "v2": _TORCHVISION_GREY.chained,
}


class Blender:
    """One library's blends, in place, on float32 `values` that stand for pixels of this dtype."""

    def __init__(self, arithmetic: Arithmetic, dtype: torch.dtype) -> None:
        self.arithmetic, self.is_bytes = arithmetic, dtype == torch.uint8

    def brightness(self, values: torch.Tensor, factors: Factors) -> torch.Tensor:
        return self.quantize(values.mul_(factors), factors)

    def contrast(self, values: torch.Tensor, factors: Factors) -> torch.Tensor:
        mean = self.grey(values).mean((1, 2, 3), keepdim=True)
        base = mean.add_(0.5).floor_() if self.arithmetic == "pil" else mean
        return self.quantize(self.mix(values, base, factors), factors)

    def saturation(self, values: torch.Tensor, factors: Factors) -> torch.Tensor:
        self.mix(values, self.grey(values), factors)
        return self.quantize(values.round_() if self.arithmetic == "opencv" else values, factors)

    def grey(self, values: torch.Tensor) -> torch.Tensor:
        if values.shape[1] == 1:
            return values
        luma = LUMAS[self.arithmetic](values)
        return luma.floor_() if self.is_bytes else luma

    def mix(self, values: torch.Tensor, base: torch.Tensor, factors: Factors) -> torch.Tensor:
        """`base` where a factor is 0, and `values` where it is 1."""
        if self.arithmetic == "pil":
            if isinstance(factors, float) and (factors * GRID).is_integer():
                return torch.lerp(base, values, factors, out=values)
            return values.sub_(base).mul_(factors).add_(base)
        if self.arithmetic == "v1":
            return values.mul_(factors).add_(base * (1 - factors))
        if self.arithmetic == "v2":
            return _add_product(values.mul_(factors), base, 1 - factors, out=values)
        return _add_product(base * (1 - factors), values, factors, out=values)

    def quantize(self, values: torch.Tensor, factors: Factors) -> torch.Tensor:
        """Makes a blend's values those that a pixel can have."""
        if not self.is_bytes:
            return values.clamp_(0, 1)
        is_within = isinstance(factors, float) and factors <= 1
        return (values if is_within else values.clamp_(0, 255)).floor_()


def _add_product(a: torch.Tensor, b: torch.Tensor, c: Factors, out: torch.Tensor) -> torch.Tensor:
    """a + b * c, rounded once."""
    if isinstance(c, torch.Tensor):
        return torch.addcmul(a, b, c, out=out)
    return torch.add(a, b, alpha=c, out=out)

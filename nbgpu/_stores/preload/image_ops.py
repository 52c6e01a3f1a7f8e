"""Operations on a batch of images, (B, C, H, W). None of them waits for the device."""

import math
from collections.abc import Sequence

import torch

from nbgpu._compact import OnDevice, Scaled

_ERASE_ATTEMPTS = 10  # as in torchvision
_BYTES_TO_UNIT = Scaled(torch.float32, 255)


def to_unit_range(images: torch.Tensor) -> torch.Tensor:
    return _BYTES_TO_UNIT.decode(images) if images.dtype == torch.uint8 else images


def per_channel(values: float | Sequence[float]) -> OnDevice:
    return OnDevice(torch.as_tensor(values, dtype=torch.float32, device="cpu").reshape(-1, 1, 1))


def normalize(images: torch.Tensor, mean: OnDevice, std: OnDevice) -> torch.Tensor:
    return (images - mean(images.device)).div_(std(images.device))


def flip(images: torch.Tensor, dim: int, p: float) -> torch.Tensor:
    return torch.where(_chance(images, p), images.flip(dim), images)


def crop(
    images: torch.Tensor, size: Sequence[int], padding: Sequence[int], mode: str, fill: OnDevice
) -> torch.Tensor:
    """A random window on each image, as if it were padded (left, top, right, bottom) first."""
    left, top, right, bottom = padding
    for dim, length, before, after in ((2, size[0], top, bottom), (3, size[1], left, right)):
        extent, device = images.shape[dim], images.device
        starts = torch.randint(
            -before, extent + after - length + 1, (len(images), 1), device=device
        )
        wanted = (starts + torch.arange(length, device=device)).unsqueeze(1).unsqueeze(5 - dim)
        inside = _fold(wanted, extent, mode)
        shape = [length if d == dim else n for d, n in enumerate(images.shape)]
        images = images.gather(dim, inside.expand(shape))
        if mode == "constant" and (before or after):
            images = torch.where(inside == wanted, images, fill(device).to(images.dtype))
    return images


def erase(
    images: torch.Tensor,
    p: float,
    scale: Sequence[float],
    ratio: Sequence[float],
    value: OnDevice | None,
) -> torch.Tensor:
    """Covers a random rectangle with `value`, or with noise: the first of ten tries that fits."""
    device, extents = images.device, images.shape[2:]
    tries = torch.empty(2, len(images), _ERASE_ATTEMPTS, device=device)
    area = tries[0].uniform_(*scale) * math.prod(extents)
    aspect = tries[1].uniform_(math.log(ratio[0]), math.log(ratio[1])).exp()
    sides = (area * aspect).sqrt().round(), (area / aspect).sqrt().round()
    fits = (sides[0] < extents[0]) & (sides[1] < extents[1])
    first = fits & (fits.cumsum(1) == 1)  # where none fits, the rectangle is empty
    covered = _chance(images, p)
    for dim, side, extent in zip((2, 3), sides, extents, strict=True):
        length = (side * first).sum(1, keepdim=True)
        start = (torch.rand_like(length) * (extent - length + 1)).floor()
        place = torch.arange(extent, device=device)
        within = (place >= start) & (place < start + length)
        covered = covered & within.unsqueeze(1).unsqueeze(5 - dim)
    cover = torch.randn(images.shape, device=device) if value is None else value(device)
    return torch.where(covered, cover.to(images.dtype), images)


def _chance(images: torch.Tensor, p: float) -> torch.Tensor:
    return torch.rand(len(images), 1, 1, 1, device=images.device) < p


def _fold(places: torch.Tensor, extent: int, mode: str) -> torch.Tensor:
    """The pixel that each place shows, in an image that is padded in this way."""
    if mode not in ("reflect", "symmetric"):
        return places.clamp(0, extent - 1)
    repeats_edge = int(mode == "symmetric")
    period = max(1, 2 * (extent - 1 + repeats_edge))
    places = places % period
    return torch.minimum(places, period - repeats_edge - places)

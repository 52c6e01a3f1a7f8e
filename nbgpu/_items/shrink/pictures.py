"""Images and masks, as PIL images, arrays or tensors: telling them apart, and resizing them."""

import re
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile
from torch.nn.functional import interpolate

from nbgpu._batches import as_tensor, is_dense
from nbgpu._compact import as_subclass

Size = tuple[int, int]  # height and width

_MOST_CHANNELS, _LEAST_SIDE = 4, 8
_PIXELS = re.compile("uint8|u?int16|float")
_MASK = re.compile("mask|label|seg", re.IGNORECASE)
_IMAGE = re.compile("im(ag|g)", re.IGNORECASE)
_MOST_CLASSES, _FLAT = 64, 0.8  # a mask has few values, or most pixels equal their neighbour


class Picture(NamedTuple):
    """An image or a mask. `axis` is that of its rows, and `name` its key or variable, if any."""

    value: Any
    axis: int
    name: str

    @property
    def size(self) -> Size:
        height, width = _shape(self.value)[self.axis :][:2]
        return height, width

    @property
    def channels(self) -> int:
        return int(np.prod(_shape(self.value)) // np.prod(self.size))

    @property
    def is_called_mask(self) -> bool:
        is_indexed = isinstance(self.value, Image.Image) and self.value.mode in ("P", "1")
        return is_indexed or bool(_MASK.search(self.name + type(self.value).__name__))

    @property
    def may_be_mask(self) -> bool:
        """Whether, beside an image, it seems to hold classes, which must not be blended."""
        if self.is_called_mask or _IMAGE.search(self.name):
            return self.is_called_mask
        rows = self._planes()[:, :: max(1, self.size[0] // 32)]
        if len(rows) == 1 and (rows.dtype != torch.uint8 or len(rows.unique()) <= _MOST_CLASSES):
            return True
        return bool((rows[..., 1:] == rows[..., :-1]).all(0).float().mean() > _FLAT)

    def resized(self, size: Size, *, is_mask: bool) -> Any:
        """A new value of the same type, dtype and layout."""
        value = self.value
        if isinstance(value, Image.Image):
            return self._resized_pil(size, is_mask)
        pixels = self._picked(size) if is_mask else self._blended(size)
        if isinstance(value, torch.Tensor):
            return as_subclass(type(value), vars(value), pixels.contiguous())
        return np.ascontiguousarray(pixels, value.dtype)

    def _resized_pil(self, size: Size, is_mask: bool) -> Image.Image:
        image: Image.Image = self.value
        if is_mask or image.mode not in ("L", "RGB"):
            way = Image.Resampling.NEAREST if is_mask else Image.Resampling.BILINEAR
            made = image.resize(size[::-1], way)
        else:  # torch is several times quicker
            made = Image.fromarray(self._blended(size).contiguous().numpy())
            made.info = image.info.copy()
        if not isinstance(image, ImageFile.ImageFile):  # fastai tells its images by their class
            made.__class__ = type(image)
        return made

    def _picked(self, size: Size) -> Any:
        """The nearest pixels."""
        values = as_tensor(self.value) if isinstance(self.value, torch.Tensor) else self.value
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(self.size, size, strict=True)
        )
        return values[(slice(None),) * self.axis + (rows[:, None], columns)]

    def _blended(self, size: Size) -> torch.Tensor:
        planes = self._planes()
        is_direct = planes.dtype == torch.uint8 and planes.is_cpu
        wide = planes if is_direct else planes.float()
        made = interpolate(wide[None], size, mode="bilinear", antialias=True)[0]
        made = (made if is_direct or planes.is_floating_point() else made.round()).to(planes.dtype)
        return made[0] if len(_shape(self.value)) == 2 else made.movedim(0, 0 if self.axis else 2)

    def _planes(self) -> torch.Tensor:
        """As (C, H, W), in the same memory where that is possible."""
        value = self.value
        if not isinstance(value, torch.Tensor):
            array = np.asarray(value)
            value = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        value = as_tensor(value)
        return value[None] if value.ndim == 2 else value.movedim(0 if self.axis else 2, 0)


def pictures_in(leaves: list[tuple[str, Any]]) -> list[Picture]:
    """The images among named values, and all that has their size. The main image comes first."""
    found = [Picture(v, axis, name) for name, v in leaves if (axis := _image_axis(v)) is not None]
    found.sort(key=lambda picture: (picture.is_called_mask, picture.channels == 1))
    sizes, known = {picture.size for picture in found}, {id(each.value) for each in found}
    for name, value in leaves:
        shape = () if id(value) in known else _shape(value)
        axes = [axis for axis in range(len(shape)) if shape[axis : axis + 2] in sizes]
        found += [Picture(value, axis, f"{name} mask") for axis in axes[-1:]]
    return found


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, Image.Image):
        bands = len(value.getbands())
        return (value.height, value.width, bands)[: 2 + (bands > 1)]
    return tuple(value.shape) if isinstance(value, np.ndarray) or is_dense(value) else ()


def _image_axis(value: Any) -> int | None:
    """That of an image's rows. A lone plane of floats is more often a series or a table."""
    if isinstance(value, Image.Image):
        return 0
    shape = _shape(value)
    if len(shape) not in (2, 3) or not _PIXELS.search(dtype := str(value.dtype)):
        return None
    sides = [axis for axis, side in enumerate(shape) if side > _MOST_CHANNELS]
    is_image = sides in ([0, 1], [1, 2]) and min(shape[axis] for axis in sides) >= _LEAST_SIDE
    return sides[0] if is_image and (len(shape) == 3 or "uint" in dtype) else None

"""Where each library puts the rectangles that it erases.

Each function gives (B, K, 4) whole numbers: top, left, height and width. A hole may be empty.
"""

import numpy as np

from nbgpu._augment import draws
from nbgpu._augment.draws import Array, Range

_ATTEMPTS = 10  # as in torchvision and timm


def first_that_fit(n: int, size: Array, scale: Range, log_ratio: Range, counts: Range) -> Array:
    """Holes as torchvision and timm draw them. Those of one image share the area between them."""
    count, exists = _counted(n, counts)
    tries = (*exists.shape, _ATTEMPTS)
    area = draws.uniform(*scale, tries) * size.prod() / np.maximum(count, 1)[..., None]
    aspect = np.exp(draws.uniform(*log_ratio, tries))
    height, width = np.sqrt([area * aspect, area / aspect]).round()
    fits = (height < size[0]) & (width < size[1])
    first = fits & (fits.cumsum(2) == 1) & exists[..., None]
    return _placed((height * first).sum(2), (width * first).sum(2), size)


def made_to_fit(n: int, size: Array, scale: Range, ratio: Range) -> Array:
    """Albumentations' `Erasing`, which narrows its ranges so that one attempt is enough."""
    tall, wide = np.square(size)
    least = scale[0] * size.prod()
    most = min(scale[1] * size.prod(), ratio[0] * tall, wide / ratio[1])
    area = draws.uniform(least, most, (n, 1))
    low, high = np.maximum(ratio[0], area / tall), np.minimum(ratio[1], wide / area)
    aspect = draws.uniform(low, high, (n, 1))
    exists = (least <= most) & (low <= high)
    height, width = np.sqrt([area / aspect, area * aspect]).round() * exists
    return _placed(height, width, size)


def coarse(n: int, size: Array, heights: Range, widths: Range, counts: Range) -> Array:
    """Albumentations' `CoarseDropout`. Sides are in pixels, or in fractions of the image's."""
    _, exists = _counted(n, counts)
    height, width = (
        draws.integers(int(low), int(min(high, extent) + 1), exists.shape)
        if heights[1] >= 1
        else np.floor(extent * draws.uniform(low, high, exists.shape))
        for (low, high), extent in zip((heights, widths), size, strict=True)
    )
    return _placed(height * exists, width * exists, size)


def _counted(n: int, counts: Range) -> tuple[Array, Array]:
    """How many holes each image has, and which of its K places they take."""
    count = draws.integers(counts[0], counts[1] + 1, (n, 1))
    return count, np.arange(counts[1]) < count


def _placed(height: Array, width: Array, size: Array) -> Array:
    sides = np.stack([height, width], axis=2)
    corners = np.floor(draws.uniform(0, size - sides + 1, sides.shape))
    return np.concatenate([corners, sides], axis=2).astype(np.int64)

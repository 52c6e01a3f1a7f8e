"""Trying `shrink=` on a sample, to see that the rest of an item's reading still suits it."""

import bisect
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbgpu._batches import flatten, same
from nbgpu._errors import NbgpuError, is_count
from nbgpu._items import pipelines
from nbgpu._items.packing import Packer
from nbgpu._items.probe import Probe
from nbgpu._items.shrink.pictures import Size, pictures_in
from nbgpu._items.shrink.scaling import (
    Mismatch,
    ensure_nothing_is_in_pixels,
    has_canvas,
    leaves_of,
    mapped,
    scaled,
    shrunk,
)
from nbgpu._items.source import Item
from nbgpu._items.split.base import Split
from nbgpu._items.split.deferring import Deferred
from nbgpu._items.split.pausing import InFunction, InTransform

_TRIED_ITEMS = 3
_CROP_SHARE = 224 / 256  # as is usual with ImageNet
_FAR_LARGER = 1.5
_ROUNDING = 0.05  # by which a size or a coordinate from 0 to 1 may be off
_LEAST_LENGTH = 8  # smaller numbers are no lengths worth scaling
_RESCALES = re.compile("Resize|Size|Scale|^Pad")  # after such a step, a crop fits as it did


class Shrinker:
    """Shrinks the fixed parts of `split`, or refuses to. Make it inside `probe.quietly()`."""

    def __init__(self, side: int, probe: Probe, split: Split) -> None:
        if not is_count(side):
            raise NbgpuError(
                f"shrink= is the most pixels on an image's shorter side, such as 256, not {side!r}."
            )
        self.side = side = int(side)
        if probe.kept and not any(map(sizes_in, probe.kept.values())):
            raise NbgpuError(
                f"This {probe.source.name} has no images to shrink before its random steps: no PIL "
                "images, and no arrays or tensors of (H, W, C) or (C, H, W) with up to 4 channels. "
                "Leave out shrink=."
            )
        sides = {i: max(map(min, sizes_in(kept)), default=0) for i, kept in probe.kept.items()}
        largest = sorted(sides, key=sides.__getitem__)[-_TRIED_ITEMS:]
        trials = [_Trial(probe, split, i) for i in largest if sides[i]]
        # Where a pipeline alone gives the image a size of its own, nothing else can tell.
        self._shows = any(trial.shows_scale() for trial in trials)
        self._is_felt = self._shows or any(map(_is_paused, probe.kept.values()))
        for index, kept in probe.kept.items() if self._is_felt else ():
            ensure_nothing_is_in_pixels(kept, index, side)
        if not all(trial.fits(side) for trial in trials):
            sizes = range(side, max(sides.values()))
            least = side + bisect.bisect(sizes, 0, key=lambda n: all(t.fits(n) for t in trials))
            if least > sizes[-1]:
                raise Mismatch("the random steps need the image at its full size")
            raise NbgpuError(
                f"With shrink={side}, the images are too small for a crop that comes later. Pass "
                f"shrink={least} or more, or make the crop smaller."
            )
        for trial in trials if self._is_felt else ():
            trial.ensure_all_follows(side)

    def __call__(self, kept: Item, index: int) -> Item:
        if self._is_felt:
            ensure_nothing_is_in_pixels(kept, index, self.side)
        return shrunk(kept, self.side)

    def as_served(self, item: Item) -> Item:
        """An item that was read whole, at the size that a shrunk one has."""
        return shrunk(item, self.side) if self._shows else item


class _Trial:
    """One item, finished under equal seeds from its full images and from smaller ones."""

    def __init__(self, probe: Probe, split: Split, index: int) -> None:
        self._probe, self._split, self._index, self._kept = probe, split, index, probe.kept[index]
        self._packer, self._size = Packer(probe.replica.to_copies), sizes_in(self._kept)[0]
        self._full = self._finished(self._kept)

    def fits(self, side: int) -> bool:
        """Whether each image comes out as large as before, or else smaller in proportion."""
        height, width = scaled(self._size, side)
        if (height, width) == self._size:
            return True
        if any(rows > height or columns > width for rows, columns in _crops_ahead(self._kept)):
            return False  # some would pad the image, and say nothing
        try:
            sizes = sizes_in(self._small(side))
        except Exception:
            return False
        before = sizes_in(self._full)
        return len(set(sizes)) <= len(set(before)) and all(
            new == old or np.allclose(new, np.multiply(old, height / self._size[0]), _ROUNDING, 1)
            for new, old in zip(sizes, before, strict=False)
        )

    def shows_scale(self) -> bool:
        """Whether a smaller image makes a smaller item."""
        side = min(self._size) - 1
        return self.fits(side) and sizes_in(self._full) != sizes_in(self._small(side))

    def ensure_all_follows(self, side: int) -> None:
        """Refuses lengths and places that are measured before the shrinking, or read after it."""
        if min(self._size) <= side:
            return
        small = self._small(side)
        if not same(_all_but_pictures(self._full), _all_but_pictures(small), tolerance=_ROUNDING):
            raise Mismatch(f"it would change other values of item {self._index} too")
        if not any(has_canvas(value) for _, value in leaves_of(self._kept)):
            ensure_nothing_is_in_pixels(self._full, self._index, side)
        for name, value in leaves_of(self._kept) if _is_paused(self._kept) else ():
            is_length = type(value) in (int, float) and abs(value) >= _LEAST_LENGTH
            if is_length and value != self._index and self._steers_pixels(value):
                raise Mismatch(f"{name or value} seems to be a length in the full image's pixels")

    def _steers_pixels(self, number: float) -> bool:
        halved = mapped(lambda _, value: value // 2 if value is number else value, self._kept)
        try:
            items = self._finished(halved), self._full
        except Exception:
            return True
        return not same(*([p.value for p in pictures_in(leaves_of(item))] for item in items))

    def _small(self, side: int) -> Item:
        return self._finished(shrunk(self._kept, side))

    def _finished(self, kept: Item) -> Item:
        self._probe.generators.seed(self._index)
        return self._split.rest(self._packer.copy(kept))


def useful_side(probe: Probe) -> int | None:
    """A `shrink=` that leaves enough pixels, if random steps scale far larger images down."""
    kept = [sizes_in(part) for part in probe.kept.values()]
    if not (kept and all(kept)) or any(_crops_ahead(probe.kept[probe.sample[0]])):
        return None
    served = sizes_in(probe.first_reading(probe.sample[0]))
    side = round(max(map(max, served), default=0) / _CROP_SHARE)
    return side if 0 < _FAR_LARGER * side <= max(min(sizes[0]) for sizes in kept) else None


def sizes_in(item: Item) -> list[Size]:
    return [picture.size for picture in pictures_in(leaves_of(item))]


def _is_paused(kept: Item) -> bool:
    return isinstance(kept, InFunction | InTransform)


def _all_but_pictures(item: Item) -> list[Any]:
    leaves = leaves_of(item)
    known = {id(picture.value) for picture in pictures_in(leaves)}
    others = (value for _, value in leaves if not (id(value) in known or has_canvas(value)))
    return [np.array(value) if isinstance(value, float) else value for value in others]


def _crops_ahead(kept: Item) -> Iterator[Size]:
    """The least sizes that libraries' crops need of the images as they are kept."""
    while isinstance(kept, InFunction):
        kept = kept.inner
    deferred = (leaf for leaf in flatten(kept)[0] if isinstance(leaf, Deferred))
    waiting = (
        [kept[:2]] if isinstance(kept, InTransform) else [(d.pipeline, d.start) for d in deferred]
    )
    for transform, start in waiting:
        steps = pipelines.steps(transform) if pipelines.is_pipeline(transform) else [transform]
        for step in steps[start:]:
            if _RESCALES.search(name := type(step).__name__):
                break
            own = getattr(step, "__dict__", {})
            size = np.asarray(own.get("size") or (own.get("height"), own.get("width")))
            if "Crop" in name and size.dtype.kind == "i":
                height, width = np.broadcast_to(size, 2).tolist()
                is_fastai = pipelines.type_name(step).startswith("fastai.")
                yield (width, height) if is_fastai else (height, width)

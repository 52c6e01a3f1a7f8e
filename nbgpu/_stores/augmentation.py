"""Finishing the fixed parts of a whole batch at once, where only pipelines are left to run."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from nbgpu._augment.images import Images
from nbgpu._augment.pipeline import Augmentation, NotBatched
from nbgpu._augment.recognising import Example
from nbgpu._augment.values import as_planes, kind_of, value_like
from nbgpu._batches import as_tensor, flatten, unflatten
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.rng import Generators
from nbgpu._items.source import Item
from nbgpu._items.split.deferring import Deferred
from nbgpu._machine.host import usable_cores
from nbgpu._stores.preload.ragged import Pieces
from nbgpu._stores.preload.table import Irregular

_TRIAL_VALUES, _TRIAL_IMAGES = 2_000_000, 64
# Roughly what fetching, collating and handing over add to an item that is finished by itself.
_ITEM_SECONDS, _ITEM_SECONDS_PER_BYTE = 5e-5, 5e-10


class BatchedRest:
    """The rest of the reading of items whose fixed parts are like those in `sample`.

    Raises `NotBatched`. `sizes_differ` says that the images do, even if the sample's do not.
    """

    def __init__(self, sample: Sequence[Item], *, sizes_differ: bool = False) -> None:
        rows = [flatten(item)[0] for item in sample]
        self._examples = {n: leaf for n, leaf in enumerate(rows[0]) if isinstance(leaf, Deferred)}
        if not self._examples or not all(kind_of(e.value) for e in self._examples.values()):
            raise NotBatched("they do not get a grey or RGB image")
        try:
            planes = [flatten(self.inputs(item))[0] for item in sample]
        except Irregular:
            raise NotBatched("the items are not all read in the same way") from None
        self._uneven = {
            place: sizes_differ or len({leaves[place].shape for leaves in planes}) > 1
            for place in self._examples
        }
        self._take_steps()

    def __getstate__(self) -> dict[str, object]:
        return {"_examples": self._examples, "_uneven": self._uneven}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The steps are found again, so that saved data depends on none of their classes."""
        vars(self).update(state)
        self._take_steps()

    @property
    def is_cheap(self) -> bool:
        return all(each.is_cheap for each in self._augmentations.values())

    def sizes_differ(self, place: int) -> bool:
        """Whether this field has images that may differ in size."""
        return self._uneven.get(place, False)

    def inputs(self, fixed: Item) -> Item:
        """A fixed part, with each image as a tensor of (C, H, W). Raises `Irregular`."""
        leaves, structure = flatten(fixed)
        for place, example in self._examples.items():
            if place >= len(leaves) or _origin(leaves[place]) != _origin(example):
                raise Irregular
            leaves[place] = as_planes(leaves[place].value)
        return unflatten(structure, iter(leaves))

    def finish(self, fields: list[Any]) -> list[Any]:
        """The fields of a batch, from those of its `inputs`, which it may write over."""
        for place, augmentation in self._augmentations.items():
            fields[place] = augmentation.arranged(augmentation(_images(fields[place])))
        return fields

    def finish_one(self, leaves: list[Any]) -> list[Any]:
        """With the user's own steps, so that an item equals the original under equal seeds."""
        for place, example in self._examples.items():
            value, device = value_like(leaves[place], example.value), leaves[place].device
            result = Deferred(example.pipeline, example.start, value).finish()
            leaves[place] = as_tensor(result).to(device)
        return leaves

    def follow_steps(self) -> bool:
        """Takes up a new `p`, `size` or the like. False if a step has no batched equal any more."""
        if self._changes.quick():
            try:
                self._take_steps()
            except NotBatched:
                return False
        return True

    def ensure_quicker(self, device: torch.device, workers: int) -> None:
        """Raises `NotBatched` unless it beats the user's own steps, run in so many workers."""
        if self.is_cheap or device.type == "cuda":
            return
        if device.type != "cpu":
            raise NotBatched(f"batched steps have not been tried on {device.type}")
        ours = theirs = 0.0
        for place, augmentation in self._augmentations.items():
            ours += _batched_seconds(augmentation, as_planes(self._examples[place].value))
            handling = (
                _ITEM_SECONDS + as_planes(augmentation.result).nbytes * _ITEM_SECONDS_PER_BYTE
            )
            theirs += (augmentation.own_seconds() + handling) / min(max(1, workers), usable_cores())
        if theirs < ours:
            raise NotBatched("that measures quicker here than batches do")

    def _take_steps(self) -> None:
        """Copies the settings of the user's steps, and watches them."""
        self._augmentations = {
            place: Augmentation(e.pipeline, e.start, Example(e.value, self._uneven[place]))
            for place, e in self._examples.items()
        }
        fingerprint = Fingerprint(hashing=False)
        for example in self._examples.values():
            fingerprint.add(example.pipeline)
        self._changes = fingerprint.watched()


def _origin(leaf: Any) -> tuple[object, ...] | None:
    if not isinstance(leaf, Deferred):
        return None
    value = leaf.value
    layout = value.mode if isinstance(value, Image.Image) else getattr(value, "ndim", None)
    return id(leaf.pipeline), leaf.start, kind_of(value), layout


def _images(field: torch.Tensor | Pieces) -> Images:
    if isinstance(field, Pieces):
        return Images.packed(
            field.shapes[:, :2], [(field.values, field.starts, field.shapes[0, 2])]
        )
    return Images(field)


def _batched_seconds(augmentation: Augmentation, planes: torch.Tensor) -> float:
    """For an image, in the quicker of two batches."""
    count = max(2, min(_TRIAL_IMAGES, _TRIAL_VALUES // as_planes(augmentation.result).numel()))
    if augmentation.sizes_differ:
        pixels = planes.permute(1, 2, 0).contiguous()
        field = Pieces(
            pixels.view(-1), np.zeros(count, np.int64), np.tile(pixels.shape, (count, 1))
        )
    seconds = []
    with Generators(gpus=False).preserved():
        for _ in range(2):
            started = time.perf_counter()
            batch = field if augmentation.sizes_differ else planes.repeat(count, 1, 1, 1)
            augmentation.arranged(augmentation(_images(batch)))
            seconds.append(time.perf_counter() - started)
    return min(seconds) / count

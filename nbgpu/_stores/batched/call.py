"""One call of a pipeline, with an image and its masks, for whole batches."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from nbgpu._augment.declining import NotBatched
from nbgpu._augment.images import Images
from nbgpu._augment.pipeline import Augmentation
from nbgpu._augment.recognising import Example
from nbgpu._augment.values import Value, as_planes, copy_of, kind_of
from nbgpu._batches import as_tensor
from nbgpu._items import pipelines
from nbgpu._items.rng import Generators
from nbgpu._items.split.stages import Key, Steps, Values
from nbgpu._stores.preload.ragged import Pieces

_TRIAL_VALUES, _TRIAL_IMAGES = 2_000_000, 64


class BatchedCall:
    """Takes batches of planes by the keys of `examples`, and gives them with the results' axes.

    Raises `NotBatched`. It runs the steps, and so draws random numbers.
    """

    def __init__(self, steps: Steps, examples: Values, *, sizes_differ: bool) -> None:
        self._masks = [key for key, value in examples.items() if is_mask(key, value)]
        images = [key for key in examples if key not in self._masks]
        if len(images) != 1 or not kind_of(examples[images[0]]):
            raise NotBatched("they do not get one grey or RGB image")
        self._image, self._example = images[0], examples[images[0]]
        example = Example(self._example, sizes_differ, has_masks=bool(self._masks))
        self.augmentation = Augmentation(steps.pipeline, steps.start, example)
        self.results = steps({key: copy_of(value) for key, value in examples.items()})
        # Albumentations' ToTensorV2 leaves a mask's channels last, unless it is told otherwise.
        self._has_channels_first = not pipelines.takes_keywords(steps.pipeline) or any(
            getattr(step, "transpose_mask", False) for step in pipelines.steps(steps.pipeline)
        )
        if self._masks and not self._gives_alike(examples):
            raise NotBatched("their masks would come out with another shape or dtype")

    def __call__(self, batches: Values) -> Values:
        images = self.augmentation(_images([batches[key] for key in (self._image, *self._masks)]))
        results: Values = {self._image: self.augmentation.arranged(images)}
        for key, masks in zip(self._masks, images.masks, strict=True):
            if self.results[key].ndim == 2:
                results[key] = masks.squeeze(1)
            else:
                results[key] = masks if self._has_channels_first else masks.movedim(1, -1)
        return results

    def seconds(self) -> float:
        """The time for an image, in the quicker of two batches."""
        augmentation, planes = self.augmentation, as_planes(self._example)
        values = max(as_planes(augmentation.result).numel(), planes.numel() // 8)
        count = max(2, min(_TRIAL_IMAGES, _TRIAL_VALUES // values))
        pixels = planes.permute(1, 2, 0).contiguous()
        field = Pieces(
            pixels.view(-1), np.zeros(count, np.int64), np.tile(pixels.shape, (count, 1))
        )
        seconds = []
        with Generators(gpus=False).preserved():
            for _ in range(2):
                started = time.perf_counter()
                batch = field if augmentation.sizes_differ else planes.repeat(count, 1, 1, 1)
                augmentation.arranged(augmentation(_images([batch])))
                seconds.append(time.perf_counter() - started)
        return min(seconds) / count

    def _gives_alike(self, examples: Values) -> bool:
        ours = self({key: planes_of(value)[None].clone() for key, value in examples.items()})
        pairs = ((ours[key][0], as_tensor(self.results[key])) for key in self._masks)
        return all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)


def is_mask(key: Key, value: Value) -> bool:
    is_named = key == "mask" and isinstance(value, np.ndarray)
    is_typed = pipelines.type_name(value) == "torchvision.tv_tensors._mask.Mask"
    return (is_named or is_typed) and value.ndim in (2, 3)


def planes_of(value: Value) -> torch.Tensor:
    """An image or a mask as (C, H, W). A mask may be a tensor with no channels."""
    planes = as_planes(value)
    return planes if planes.ndim == 3 else planes[None]


def planes_in(batch: torch.Tensor, example: Value) -> torch.Tensor:
    """A batch that has the example's axes, as (B, C, H, W)."""
    if batch.ndim == 3:
        return batch.unsqueeze(1)
    return batch if isinstance(example, torch.Tensor) else batch.movedim(-1, 1)


def _images(fields: Sequence[torch.Tensor | Pieces]) -> Images:
    if pieces := [field for field in fields if isinstance(field, Pieces)]:
        layers = [(each.values, each.starts, each.shapes[0, 2]) for each in pieces]
        return Images.packed(pieces[0].shapes[:, :2], layers)
    pixels, *masks = (field for field in fields if isinstance(field, torch.Tensor))
    return Images(pixels, masks)

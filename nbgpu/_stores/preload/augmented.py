"""A table's field of images that still have their random steps ahead of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from nbgpu._batches import as_tensor
from nbgpu._items import pipelines
from nbgpu._items.changes import Changes
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.pipelines import Pipeline
from nbgpu._items.replica import Replica
from nbgpu._items.rng import Generators
from nbgpu._items.split.deferring import Deferred
from nbgpu._stores.preload.batched_steps import Batched, batched
from nbgpu._stores.preload.table import Column, Irregular, Rows
from nbgpu._stores.preload.table_writer import Field


class AugmentedField(Field):
    """Stores images channels first. Raises `Irregular` unless every step has a batched equal."""

    _changes: Changes | None = None

    def __init__(self, example: Deferred) -> None:
        self._example, self._image = example, Field(_pixels(example.value))
        self._take_steps()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_changes": None}

    def follow_steps(self) -> bool:
        """Takes up a new `p`, `size` or the like. False if a step has no batched equal any more."""
        if self._changes and self._changes.quick():
            try:
                self._take_steps()
            except Irregular:
                return False
        return True

    def stack(self, values: Sequence[Any]) -> torch.Tensor:
        if any(_origin(value) != _origin(self._example) for value in values):
            raise Irregular
        images = self._image.stack([_pixels(value.value) for value in values])
        assert isinstance(images, torch.Tensor)
        return _channels_first(images, self._example.value).contiguous()

    def column(self, stored: Column) -> Column:
        return _AugmentedColumn(stored, self)

    def augment(self, images: torch.Tensor) -> torch.Tensor:
        for step in self._batched:
            images = step.apply(images)
        return _arranged_like(images, self._result).contiguous()

    def augment_one(self, image: torch.Tensor) -> torch.Tensor:
        """With the user's own steps, so that an item equals the original under equal seeds."""
        example = self._example
        value: Any = _arranged_like(image[None], example.value)[0].contiguous().cpu()
        if isinstance(example.value, torch.Tensor):
            value = value.as_subclass(type(example.value))
        else:
            is_pil = isinstance(example.value, Image.Image)
            value = Image.fromarray(value.numpy()) if is_pil else value.numpy()
        return as_tensor(Deferred(example.pipeline, example.start, value).finish()).to(image.device)

    def _take_steps(self) -> None:
        """Copies the settings of the user's steps, and watches them."""
        pipeline, start = Replica(self._example.pipeline).root, self._example.start
        found = [batched(step) for step in pipelines.steps(pipeline)[start:]]
        self._batched: list[Batched] = [step for step in found if step]
        if len(self._batched) < len(found):
            raise Irregular
        with Generators().preserved():
            self._result = Deferred(pipeline, start, self._value()).finish()
            self._check(pipeline)
        fingerprint = Fingerprint(hashing=False)
        fingerprint.add(self._example.pipeline)
        self._changes = fingerprint.watched()

    def _value(self) -> Any:
        value = self._example.value  # steps may work in place
        return value.clone() if isinstance(value, torch.Tensor) else value.copy()

    def _check(self, pipeline: Pipeline) -> None:
        """Batched draws differ from the library's, so values are compared without those steps."""
        images, value = self.stack([self._example]), self._value()
        augmented, result = self.augment(images)[0], as_tensor(self._result)
        by_name, steps = pipelines.takes_keywords(pipeline), pipelines.steps(pipeline)
        for step, equal in zip(steps[self._example.start :], self._batched, strict=True):
            if not equal.is_random:
                value = step(image=value)["image"] if by_name else step(value)
                images = equal.apply(images)
        ours, theirs = _arranged_like(images, value)[0], as_tensor(value)
        alike = (augmented.shape, augmented.dtype) == (result.shape, result.dtype)
        if not (alike and ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-5)):
            raise Irregular


class _AugmentedColumn(Column):
    def __init__(self, stored: Column, field: AugmentedField) -> None:
        super().__init__(stored.data, stored.codec)
        self._field = field

    def take(self, rows: Rows) -> torch.Tensor:
        return self._field.augment(super().take(rows))

    def one(self, row: int) -> torch.Tensor:
        return self._field.augment_one(super().one(row))

    def holds(self, row: int, value: Any) -> bool:
        return super().holds(row, self._field.stack([value])[0])

    def follow_steps(self) -> bool:
        return self._field.follow_steps()


def _origin(value: Any) -> tuple[int, int, bool] | None:
    if not isinstance(value, Deferred):
        return None
    return id(value.pipeline), value.start, isinstance(value.value, Image.Image)


def _pixels(image: Any) -> Any:
    if isinstance(image, Image.Image) and image.mode in ("L", "RGB"):
        return np.asarray(image)
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        return image
    # torchvision treats its masks and boxes differently from images.
    if type(image).__name__ in ("Tensor", "Image") and getattr(image, "ndim", None) == 3:
        return image
    raise Irregular


def _channels_first(images: torch.Tensor, like: Any) -> torch.Tensor:
    if isinstance(like, torch.Tensor):
        return images
    return images.unsqueeze(1) if images.ndim == 3 else images.permute(0, 3, 1, 2)


def _arranged_like(images: torch.Tensor, like: Any) -> torch.Tensor:
    """The inverse of `_channels_first`."""
    if isinstance(like, torch.Tensor):
        return images
    return images[:, 0] if np.ndim(like) == 2 else images.permute(0, 2, 3, 1)

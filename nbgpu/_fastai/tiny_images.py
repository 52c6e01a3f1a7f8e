"""A run of tiny PNGs and their labels, read at once: fastai takes far longer over each item."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fastai.data.core import Datasets, TfmdLists
from fastai.data.transforms import Categorize

from nbgpu._compact import as_subclass
from nbgpu._datasets.tiny_pngs import decode_tiny_pngs
from nbgpu._items import pipelines
from nbgpu._items.parts import shallow_copy
from nbgpu._items.source import Item


def read_tiny_images(dataset: Any, indices: range, first: Item) -> list[Item] | None:
    """The items after `ToTensor`, of which `first` is one. None unless all are plain."""
    if type(dataset) is not Datasets or [*map(type, dataset.tls)] != [TfmdLists] * 2:
        return None
    (path_of, create), (label_of, categorize) = map(_before_last_step, dataset.tls)
    if getattr(create, "name", None) != "PILBase.create" or type(categorize) is not Categorize:
        return None
    paths, image = [*map(path_of, indices)], first[0]
    if image.ndim != 3 or not all(isinstance(path, str | os.PathLike) for path in paths):
        return None
    channels, height, width = image.shape
    for stored in {channels, 1}:  # a grey file may be opened as RGB
        if (planes := decode_tiny_pngs(paths, stored, height, width)) is not None:
            pixels = np.repeat(planes.transpose(0, 2, 3, 1), channels // stored, axis=3)
            rows = torch.from_numpy(pixels).permute(0, 3, 1, 2)
            images = (as_subclass(type(image), {}, row) for row in rows)
            labels = map(functools.cache(categorize), map(label_of, indices))
            return [*zip(images, labels, strict=True)]
    return None


def _before_last_step(items: TfmdLists) -> tuple[Callable[[int], Any], Any]:
    """What gives the input of the list's last transform, and that transform."""
    *getters, last = pipelines.steps(items.tfms) or [None]
    return shallow_copy(items, tfms=pipelines.with_steps(items.tfms, getters)).__getitem__, last

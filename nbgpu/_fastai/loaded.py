"""`load(...).dls()`: ordinary fastai `DataLoaders`, whose batches come from resident tensors.

Only training and validation bypass the item pipelines. `predict`, `test_dl`, `show_batch` and
`export` go through them, so they are real, and hold no data.
"""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fastai.data.core import DataLoaders, Datasets
from fastai.data.transforms import Categorize, IntToFloatTensor, RegressionSetup, ToTensor
from fastai.torch_core import TensorImage
from fastai.vision.augment import RandomCrop, RandomResizedCrop, Resize
from fastai.vision.core import PILImage, PILImageBW
from fastcore.foundation import L
from fasttransform import Transform
from PIL import Image

from nbgpu._adapters.datasets import PreloadedDataset
from nbgpu._batches import as_tensor
from nbgpu._datasets import image_file
from nbgpu._engine.view import Feed
from nbgpu._errors import NbgpuError
from nbgpu._fastai.adapter import FastaiView
from nbgpu._fixes.preload import preload
from nbgpu._stores.preload.store import Preloaded, PreloadedData
from nbgpu._stores.preload.table import Column, Layout, Table

Tensors = tuple[torch.Tensor, ...]


class Row:
    """A dataset's item: where one sample is."""

    __slots__ = ("index", "tensors")

    def __init__(self, tensors: Tensors, index: int) -> None:
        self.tensors, self.index = tensors, index

    def __repr__(self) -> str:
        return f"Row({self.index})"


class GetInput(Transform):  # type: ignore[misc]
    """A row's input, or what `predict` was given, made like the training inputs."""

    input_types = object  # or `predict` would accept nothing but rows

    def __init__(self, like: torch.Tensor) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(like.shape[1:]), like.dtype

    def encodes(self, item):  # type: ignore[no-untyped-def] # an annotation would dispatch on it
        if isinstance(item, Row):
            x = item.tensors[0][item.index].to("cpu", copy=True)
        elif isinstance(item, str | os.PathLike | bytes | Image.Image) and len(self.shape) == 3:
            x = self._from_picture(item)
        else:
            x = self._from_numbers(item)
        if len(self.shape) != 3:
            return x
        if self.dtype != torch.uint8 or len(x) not in (1, 3):
            return TensorImage(x)
        kind = PILImageBW if len(x) == 1 else PILImage  # fastai's crops act only on these
        return kind(Image.fromarray(x.permute(1, 2, 0).squeeze(2).numpy()))

    def _from_picture(self, picture: Any) -> torch.Tensor:
        channels, height, width = self.shape
        if isinstance(picture, bytes):
            picture = Image.open(io.BytesIO(picture))
        if isinstance(picture, Image.Image):
            image, _ = image_file.plain(picture.copy())
        else:
            image = image_file.decode(os.fspath(picture), height if height == width else None, {})
        mode = {1: "L", 4: "RGBA"}.get(channels, "RGB")
        image = image_file.fit(image, (width, height)).convert(mode)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
        return pixels if self.dtype == torch.uint8 else pixels / 255

    def _from_numbers(self, numbers: Any) -> torch.Tensor:
        x = as_tensor(numbers).cpu()
        if self.dtype == torch.uint8:
            scale = 255 if x.is_floating_point() and x.max() <= 1 else 1
            x = (x * scale).round().clamp(0, 255).to(torch.uint8)
        if x.shape == self.shape:
            return x.to(self.dtype)
        picture = x.ndim == 2 or (x.ndim == 3 and x.shape[2] in (3, 4))
        if len(self.shape) == 3 and x.dtype == torch.uint8 and picture:
            return self._from_picture(Image.fromarray(x.numpy()))
        raise NbgpuError(f"This sample has shape {tuple(x.shape)}. Pass one of shape {self.shape}.")


@dataclass(eq=False)
class GetLabel:
    """A row's label as fastai expects it: a class's name, or an amount."""

    classes: Sequence[str] | None

    def __call__(self, row: Row) -> Any:
        if not isinstance(row, Row) or len(row.tensors) < 2:
            raise NbgpuError(f"The label of {row!r} is not known. Leave with_labels=True out.")
        label = row.tensors[1][row.index].cpu()
        return label if self.classes is None else self.classes[int(label)]


class LoadedDataLoaders(DataLoaders):  # type: ignore[misc]
    """Also takes a whole split, such as `data.test`, as the items of `test_dl`."""

    def test_dl(self, test_items: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(test_items, PreloadedDataset):
            return super().test_dl(test_items, *arguments, **options)
        tensors = test_items.tensors
        rows = [Row(tensors, index) for index in range(len(test_items))]
        dl = super().test_dl(rows, *arguments, **options)
        if any(map(_is_crop, dl.after_item.fs)):
            return dl
        return _served(dl, *tensors[: len(dl.tls)])


def _is_crop(transform: Any) -> bool:
    """These act on one picture: in a batch pipeline, fastai would silently skip them."""
    return isinstance(transform, RandomCrop | RandomResizedCrop | Resize)


def loaded_dls(
    train: PreloadedDataset,
    valid: PreloadedDataset | None,
    classes: list[str] | None,
    bs: int,
    batch_tfms: Any,
) -> DataLoaders:
    x, labels = train.tensors
    held_out = (
        valid.tensors if valid is not None and len(valid.tensors) == 2 else (x[:0], labels[:0])
    )
    splits = [(x, labels), held_out]
    if classes is None:
        splits = [(x, labels.float()) for x, labels in splits]
    crops = [transform for transform in L(batch_tfms) if _is_crop(transform)]
    rest = [transform for transform in L(batch_tfms) if not _is_crop(transform)]
    if not crops:
        dls = _ordinary(splits, classes, bs, [], rest, x.device)
        dls.loaders = [
            _served(dl, *tensors) if dl.n else dl
            for dl, tensors in zip(dls.loaders, splits, strict=True)
        ]
        return dls
    on_host = [tuple(tensor.cpu() for tensor in tensors) for tensors in splits]
    return preload(_ordinary(on_host, classes, bs, crops, rest, x.device), device=x.device)


def _ordinary(
    splits: Sequence[Tensors],
    classes: list[str] | None,
    bs: int,
    item_tfms: list[Any],
    batch_tfms: list[Any],
    device: torch.device,
) -> DataLoaders:
    x, labels = splits[0]
    rows = [Row(tensors, index) for tensors in splits for index in range(len(tensors[0]))]
    target = Categorize(classes, sort=False) if classes else RegressionSetup(c=labels[0].numel())
    datasets = Datasets(
        rows,
        [[GetInput(x)], [GetLabel(classes), target]],
        splits=[list(range(len(x))), list(range(len(x), len(rows)))],
    )
    scaling = [IntToFloatTensor()] if x.dtype == torch.uint8 else []
    dls = datasets.dataloaders(
        bs=bs,
        drop_last=len(x) >= bs,
        after_item=[*item_tfms, ToTensor()],
        after_batch=[*scaling, *batch_tfms],
        num_workers=0,  # a forked worker cannot read rows that are on a GPU
        device=device,
    )
    return LoadedDataLoaders(*dls.loaders, device=device)


def _served(dl: Any, *tensors: torch.Tensor) -> Any:
    """A copy of `dl` that gathers its batches from `tensors`, which are its items, row for row."""
    item, device = dl.do_item(0), tensors[0].device
    layout = Layout(item)
    table = Table([*map(Column, tensors)], layout, Layout(dl.do_batch([item]), layout), device)
    return FastaiView(dl).rebuild(Feed(Preloaded(PreloadedData(table, device))))

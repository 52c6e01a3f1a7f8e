"""What `load` returns."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from nbgpu._adapters.datasets import PreloadedDataset, from_tensors
from nbgpu._adapters.registry import fastai
from nbgpu._datasets.contents import Array, Contents, Request, Split
from nbgpu._datasets.names import SPLITS, name_some
from nbgpu._errors import NbgpuError, is_count
from nbgpu._machine.peaks import empty_data
from nbgpu._units import format_bytes, plural


class Loaded:
    """A dataset on the device. Its repr says which file, folder or column took which role.

    Attributes:
        train, valid, test: Preloaded datasets, or None for a split that the data lacks.
        classes: The name of each label, or None if the labels are amounts or there are none.
    """

    def __init__(self, contents: Contents, request: Request) -> None:
        resident = {name: _resident(split, request) for name, split in contents.splits.items()}
        self.train: PreloadedDataset | None = resident.get("train")
        self.valid: PreloadedDataset | None = resident.get("valid")
        self.test: PreloadedDataset | None = resident.get("test")
        self.classes: list[str] | None = contents.classes
        self._source = request.source
        self._summary = _summary(contents, request)

    def loaders(
        self, batch_size: int = 64, **options: Any
    ) -> tuple[DataLoader[Any], DataLoader[Any] | None]:
        """The training loader, shuffled afresh each epoch, and the validation one or None.

        `options` are `DataLoader`'s keywords, for the training loader.
        """
        options.setdefault("shuffle", "sampler" not in options)
        train = self._training_set().loader(batch_size, **options)
        return train, None if self.valid is None else self.valid.loader(batch_size)

    def dls(self, bs: int = 64, batch_tfms: Any = None) -> Any:
        """fastai `DataLoaders` that serve the data from where it is."""
        train = self._training_set()
        if not is_count(bs):
            raise NbgpuError(f"bs={bs!r} cannot be used. Pass a batch size, such as 64.")
        if len(train.tensors) < 2:
            raise NbgpuError(
                f"{self._source} has no labels to train on. Sort its images into a folder for "
                "each class, or name its column of labels with label=."
            )
        return fastai().loaded_dls(train, self.valid, self.classes, bs, batch_tfms)

    def release(self) -> None:
        """Give the memory back."""
        for split in (self.train, self.valid, self.test):
            if split is not None:
                split.release()

    def __repr__(self) -> str:
        return self._summary

    def _training_set(self) -> PreloadedDataset:
        if self.train is None:
            raise NbgpuError(f"{self._source} is only a test split. Use .test.loader(batch_size).")
        return self.train


def _resident(split: Split, request: Request) -> PreloadedDataset:
    x = _placed(split.x, request.device)
    labels = None if split.labels is None else _placed(split.labels, request.device)
    return from_tensors(x, labels, scaled=x.dtype == torch.uint8)


def _placed(array: Array, device: torch.device) -> torch.Tensor:
    values = torch.from_numpy(array)
    if device.type == "cpu":
        return values
    return empty_data(values.shape, values.dtype, device).copy_(values)


def _summary(contents: Contents, request: Request) -> str:
    arrays = [a for split in contents.splits.values() for a in (split.x, split.labels)]
    size = format_bytes(sum(array.nbytes for array in arrays if array is not None))
    lines = [f"{request.source}: {size} on {request.device}"]
    for name in SPLITS:
        if split := contents.splits.get(name):
            count = plural(len(split.x), "image" if split.holds_images else "row")
            shape = "×".join(map(str, split.x.shape[1:]))
            unlabelled = ", no labels" if split.labels is None else ""
            origin = f", from {split.origin}" if split.origin else ""
            lines.append(f"  {name:<8} {count} of {shape}{unlabelled}{origin}")
    roles = dict(contents.roles)
    if contents.classes:
        numbers = "label" in roles and contents.classes[0].lstrip("-").isdigit()
        hint = " (task='regression' reads them as amounts)" if numbers and not request.task else ""
        roles["classes"] = name_some(contents.classes, 10) + hint
    elif any(split.labels is not None for split in contents.splits.values()):
        roles["classes"] = "none: the labels are amounts to predict"
    order = sorted(roles, key=lambda role: role not in ("features", "label", "classes"))
    lines += [f"  {role:<8} {roles[role]}" for role in order]
    return "\n".join(lines + [f"  note     {note}" for note in contents.notes])

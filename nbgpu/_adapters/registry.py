"""Finds the adapter for a loader.

A framework's adapter lies above the engine, so it is found by the name of its module.
"""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol, cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nbgpu._adapters.iterables import FixedIterable, IterableView
from nbgpu._adapters.torch_loader import TorchView
from nbgpu._engine.view import LoaderView
from nbgpu._errors import NbgpuError


class Fastai(Protocol):
    """What `nbgpu._fastai` offers the layers below it."""

    loader_class: type
    group_class: type
    learner_class: type

    def view_of(self, loader: Any) -> LoaderView: ...

    def regrouped(self, group: Any, loaders: list[Any]) -> Any: ...

    def loaded_dls(
        self, train: Any, valid: Any, classes: list[str] | None, bs: int, batch_tfms: object
    ) -> Any: ...

    def device_of(self, learner: Any) -> torch.device: ...

    def losses(self, learner: Any, model: torch.nn.Module, loss_fn: Any) -> list[Any]: ...

    def subject(self, training: Any) -> Any: ...

    def accumulation(self, samples: int) -> Any: ...


def fastai() -> Fastai:
    """fastai's adapter, which refuses with the way out if fastai is not installed."""
    return cast(Fastai, import_module("nbgpu._fastai"))


def fastai_if_in_use() -> Fastai | None:
    """fastai's adapter, or None until the user imports fastai: no object can be fastai's."""
    return fastai() if hasattr(sys.modules.get("fastai.data.load"), "DataLoader") else None


def view_of(loader: Any) -> LoaderView:
    """The view of one loader, or of any other iterable of batches."""
    if (framework := fastai_if_in_use()) and isinstance(loader, framework.loader_class):
        return framework.view_of(loader)
    is_torchs = isinstance(loader, DataLoader) and not IterableView.is_for(loader)
    return TorchView(loader) if is_torchs else IterableView(loader)


def is_loader(source: object) -> bool:
    """Whether it is a framework's loader or group of them, or a loader that a fix has made."""
    framework = fastai_if_in_use()
    theirs = (framework.loader_class, framework.group_class) if framework else ()
    return isinstance(source, (DataLoader, FixedIterable, *theirs))


@dataclass
class Loaders:
    """What a fix is given: one loader, or a group of them whose first is for training."""

    source: Any
    views: list[LoaderView] = field(init=False)

    def __post_init__(self) -> None:
        framework = fastai_if_in_use()
        self.is_group = bool(framework and isinstance(self.source, framework.group_class))
        self.views = [*map(view_of, self.source.loaders if self.is_group else [self.source])]

    @classmethod
    def checked(cls, source: object, caller: str) -> "Loaders":
        """Refuses what is not an iterable of batches."""
        is_dataset = isinstance(source, Dataset) and not isinstance(source, IterableDataset)
        is_data = isinstance(source, str | bytes | Mapping) or hasattr(source, "ndim")
        if not is_loader(source) and (is_dataset or is_data or not isinstance(source, Iterable)):
            raise NbgpuError(
                f"nbgpu.{caller} takes a loader of batches, not a {type(source).__name__}. Pass "
                "DataLoader(dataset, batch_size=...), or fastai DataLoaders."
            )
        return cls(source)

    @property
    def device(self) -> torch.device | None:
        """Where batches are served already, if they are moved."""
        return self.views[0].device if self.views else None

    def rebuild(self, loaders: list[Any]) -> Any:
        """The same kind of thing as the source, made of these: itself, if they are its own."""
        if all(new is view.loader for new, view in zip(loaders, self.views, strict=True)):
            return self.source
        return fastai().regrouped(self.source, loaders) if self.is_group else loaders[0]

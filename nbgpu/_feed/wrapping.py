"""Loaders that serve another loader's batches, and applying a fix beneath them."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from nbgpu._errors import NbgpuError
from nbgpu._feed.ahead.upload import receive
from nbgpu._feed.loader import Loader
from nbgpu._feed.resident_loader import ResidentLoader
from nbgpu._sources.lookup import fastai_adapter, fastai_in_use


class Wrapper(Loader):
    """Attributes that it lacks, such as `batch_sampler` or `release`, are the wrapped loader's."""

    _fix: str

    def __init__(self, loader: Any, device: torch.device | None) -> None:
        self._loader, self._device = loader, device
        self.dataset = getattr(loader, "dataset", None)
        self.batch_size = getattr(loader, "batch_size", None)
        self.sampler = getattr(loader, "sampler", None)

    @property
    def _fixes(self) -> tuple[str, ...]:
        return (self._fix, *getattr(self._loader, "_fixes", ()))

    @property
    def _passes(self) -> int:
        return getattr(self._loader, "_passes", 1)

    @abstractmethod
    def _around(self, loader: Any) -> "Wrapper":
        """The same fix on another loader."""

    def _finish(self, batch: Any) -> Any:
        """What is served for one of the wrapped loader's batches."""
        return receive(batch, self._device)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"This loader has no attribute {name!r}")
        return getattr(self._loader, name)


def is_fastai(source: Any) -> bool:
    return fastai_in_use() and fastai_adapter().is_loader(source)


def is_resident(loader: Any) -> bool:
    """Whether its batches come from preloaded data, so that there is no loading to hide."""
    inner = loader._loader if isinstance(loader, Wrapper) else None
    return isinstance(loader, ResidentLoader) or (inner is not None and is_resident(inner))


def is_wrapped(source: Any) -> bool:
    """Whether `prefetch` or `echo` has been applied."""
    if is_fastai(source):
        return bool(fastai_adapter().feeding.is_fed(source))
    return isinstance(source, Wrapper)


def beneath(source: Any, fix: Callable[[Any], Any]) -> Any:
    """Applies `fix` to what `source` wraps, so that the order of the user's lines is free."""
    if not isinstance(source, Wrapper):
        return fastai_adapter().feeding.beneath(source, fix)
    fixed = fix(source._loader)
    return source if fixed is source._loader else source._around(fixed)


def ensure_loader(source: Any, fix: str) -> None:
    is_dataset = isinstance(source, Dataset) and not isinstance(source, IterableDataset)
    is_data = isinstance(source, str | bytes | Mapping) or hasattr(source, "ndim")
    if is_dataset or is_data or not isinstance(source, Iterable):
        raise NbgpuError(
            f"nbgpu.{fix} takes a loader of batches, not a {type(source).__name__}. Pass "
            "DataLoader(dataset, batch_size=...), or fastai DataLoaders."
        )

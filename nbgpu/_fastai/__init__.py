"""fastai's adapter. Lower layers reach these names through `_sources.lookup`."""

from typing import Any

from nbgpu._errors import NbgpuError

try:
    from fastai.data.load import DataLoader
except ModuleNotFoundError as error:
    raise NbgpuError(
        f"This needs fastai, which cannot be imported ({error}). Run: pip install fastai"
    ) from error

from nbgpu._fastai import caching, feeding, steps, tuning
from nbgpu._fastai.loaders import is_loader, loaders_of
from nbgpu._fastai.preloading import preload
from nbgpu._fastai.sources import source_for

__all__ = [
    "DataLoader",
    "caching",
    "feeding",
    "is_loader",
    "loaded_dls",
    "loaders_of",
    "preload",
    "source_for",
    "steps",
    "tuning",
]


def loaded_dls(*arguments: Any) -> Any:
    """`load(...).dls()`. Imported late, because fastai.vision takes seconds."""
    from nbgpu._fastai import loaded

    return loaded.loaded_dls(*arguments)

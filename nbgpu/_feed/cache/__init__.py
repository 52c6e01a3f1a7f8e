"""`nbgpu.cache`."""

from functools import partial
from typing import Any

from nbgpu._errors import NbgpuError
from nbgpu._feed.cache.budgets import Options, Size
from nbgpu._feed.cache.function import CachedFunction


def cache(
    source: Any = None,
    *,
    ram: Size = "auto",
    gpu: Size = 0,
    folder: Any = None,
    disk: Size = "auto",
    key: Any = None,
) -> Any:
    """Computes each item once."""
    options = Options.checked(ram, gpu, folder, disk, key)
    if source is None:
        return partial(cache, ram=ram, gpu=gpu, folder=folder, disk=disk, key=key)
    if not callable(source):
        raise NbgpuError(f"A {type(source).__name__} is not a function.")
    return CachedFunction(source, options)

"""`nbgpu.cache`."""

import inspect
import warnings
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from nbgpu._errors import NbgpuError, NbgpuWarning
from nbgpu._feed.cache.dataset import CachedDataset, CachedLoader, loader_over
from nbgpu._feed.cache.function import CachedFunction
from nbgpu._feed.cache.items import Items
from nbgpu._feed.cache.on_device import DeviceLoader, DeviceTier
from nbgpu._feed.cache.options import Options, Size
from nbgpu._feed.cache.shared import SUPPORTED
from nbgpu._feed.cache.tiers import Tiers
from nbgpu._feed.resident import Resident
from nbgpu._feed.wrapping import beneath, is_fastai, is_wrapped
from nbgpu._machine.devices import resolve_device
from nbgpu._sources.lookup import fastai_adapter
from nbgpu._sources.torch_source import TorchSource, unwrap


def cache(
    source: Any = None,
    *,
    ram: Size = "auto",
    gpu: Size = 0,
    folder: Any = None,
    disk: Size = "auto",
    key: Any = None,
) -> Any:
    """Computes each item once, and keeps as many as fit while training goes. Also a decorator.

    Random steps stay random. Print the result to see its hits and sizes.

    Args:
        source: A function or method, a torch `Dataset` or `DataLoader`, or fastai `DataLoaders`.
        ram: The budget in RAM, shared by all workers: bytes, text such as "8GB", "auto", or 0.
        gpu: The budget on the GPU, for loaders. Batches are then served on the GPU.
        folder: Turns on the disk tier, which outlives the process.
        disk: The budget for that folder.
        key: A name that sets these items apart; for a method it also stands for `self`. Or, for
            a function, a function of the same arguments whose result stands for them.

    Returns:
        The same kind of thing as `source`, with a `release()` that frees its memory.

    Raises:
        NbgpuError: The randomness of `source` cannot be parted from its fixed work.
    """
    options = Options.checked(ram, gpu, folder, disk, key)
    if source is None:
        return partial(cache, ram=ram, gpu=gpu, folder=folder, disk=disk, key=key)
    if not SUPPORTED:
        message = "nbgpu.cache needs Linux or macOS, so nothing is kept. On Windows, use WSL."
        warnings.warn(message, NbgpuWarning, stacklevel=2)
        return source
    return _cached(source, options)


def _cached(source: Any, options: Options) -> Any:
    if isinstance(source, DeviceLoader):
        return source if _has(source.dataset, options) else _cached(source._loader, options)
    if is_wrapped(source):
        return beneath(source, partial(_cached, options=options))
    if is_fastai(source):
        return fastai_adapter().caching.cache(source, options)
    if isinstance(source, DataLoader):
        return _cached_loader(source, options)
    if isinstance(unwrap(getattr(source, "__dict__", {}).get("dataset", source))[0], Resident):
        return source  # it is all in memory already
    if options.gpu != 0:
        raise NbgpuError(
            "gpu= is for loaders: a dataset or a function may run in workers, which cannot use the "
            "GPU. Pass the DataLoader instead, or leave gpu= out."
        )
    if isinstance(source, staticmethod | classmethod):
        return type(source)(_cached(source.__func__, options))
    if inspect.isclass(source) or isinstance(source, property):
        raise NbgpuError(
            "nbgpu.cache takes a dataset, a loader or a function, not a class or a property. "
            "Pass an instance, or decorate the method that reads a file."
        )
    if callable(source) and not hasattr(source, "__getitem__"):
        if not isinstance(source, CachedFunction):
            return CachedFunction(source, options)
        is_same = source._tiers.options == options
        return source if is_same else CachedFunction(source.__wrapped__, options)
    return _cached_dataset(TorchSource(source), options)


def _cached_loader(loader: DataLoader[Any], options: Options) -> Any:
    source = TorchSource(loader)
    dataset = _cached_dataset(source, options)
    if dataset is loader.dataset and isinstance(loader, CachedLoader):
        return loader
    made = loader_over(dataset, source)
    if options.gpu == 0 or not isinstance(dataset, CachedDataset):
        return made
    if made.batch_sampler is None:
        dataset._items.source.stack = None  # there are no batches to take rows from
    return DeviceLoader(made, DeviceTier(dataset._items, resolve_device(None), options.gpu))


def _cached_dataset(source: TorchSource, options: Options) -> Any:
    dataset = source.dataset
    parent = unwrap(dataset)[0]
    if adapter := source.own_adapter():  # clips keep their recordings
        return adapter.cached(options)
    is_default = options == Options.checked("auto", 0, None, "auto", None)
    if isinstance(parent, Resident) or (isinstance(parent, CachedDataset) and is_default):
        return dataset
    if isinstance(dataset, CachedDataset):
        if _has(dataset, options) and options.gpu == 0:
            return dataset
        source.dataset = dataset.__wrapped__  # a cell that is run again replaces its last result
    items = Items(source, Tiers(None, options))
    items.refresh()
    return CachedDataset(items)


def _has(dataset: CachedDataset, options: Options) -> bool:
    return dataset._items.tiers.options == options

"""`nbgpu.cache`."""

import copy
import inspect
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, overload

from torch.utils.data import Subset

from nbgpu._adapters.datasets import CachedDataset, PreloadedDataset
from nbgpu._adapters.registry import Loaders, is_loader, view_of
from nbgpu._adapters.torch_source import TorchSource
from nbgpu._engine.loading import rows_on_gpu
from nbgpu._engine.view import LoaderView
from nbgpu._errors import NbgpuError, NbgpuWarning
from nbgpu._fixes.arguments import AnyLoader, check_batch_augment
from nbgpu._fixes.cached_function import CachedFunction
from nbgpu._fixes.prefetch import plan_augmentation
from nbgpu._items.reader import ItemReader
from nbgpu._items.source import Source, unwrap
from nbgpu._machine.devices import resolve_device
from nbgpu._marks import IGNORED, marked
from nbgpu._stores.cache.gpu_tier import GpuTier
from nbgpu._stores.cache.options import DEFAULTS, Options, Size
from nbgpu._stores.cache.shared_files import SUPPORTED
from nbgpu._stores.cache.store import Cached
from nbgpu._stores.cache.tiers import Tiers
from nbgpu._stores.preload.plan import KeepsRecordings


@overload
def cache(source: AnyLoader, **options: Any) -> AnyLoader: ...
@overload
def cache(source: object = None, **options: Any) -> Any: ...
@marked(IGNORED)  # type: ignore[misc] # the overloads leave the options to this signature
def cache(
    source: object = None,
    *,
    ram: Size = "auto",
    gpu: Size = 0,
    folder: str | os.PathLike[str] | None = None,
    disk: Size = "auto",
    key: object = None,
    batch_augment: bool | None = None,
) -> Any:
    """Computes each item once, and keeps as many as fit while training goes. Also a decorator.

    Random steps stay random. Print the result to see its hits and sizes.

    Args:
        source: A function or method, a `Dataset`, a loader or a group of loaders.
        ram: The budget in RAM, shared by all workers: bytes, text such as "8GB", "auto", or 0.
        gpu: The budget on the GPU, for loaders. Batches are then served on the GPU.
        folder: Turns on the disk tier, which outlives the process.
        disk: The budget for that folder.
        key: A name that sets these items apart; for a method it also stands for `self`. Or, for
            a function, a function of the same arguments whose result stands for them.
        batch_augment: With `gpu`, whether a pipeline's random steps run on whole batches, with
            other draws. By default they do if they can, and on a CPU if that measures faster.

    Returns:
        The same kind of thing as `source`, with a `release()` that frees its memory.

    Raises:
        NbgpuError: The randomness of `source` cannot be parted from its fixed work.
    """
    options = Options.checked(ram, gpu, folder, disk, key)
    check_batch_augment(batch_augment)
    if batch_augment and options.gpu == 0:
        raise NbgpuError(
            "batch_augment=True needs a cache on the GPU. Pass a loader and gpu='auto', or add "
            "nbgpu.prefetch(loader, batch_augment=True)."
        )
    if source is None:
        sizes = {"ram": ram, "gpu": gpu, "disk": disk}
        return partial(cache, **sizes, folder=folder, key=key, batch_augment=batch_augment)
    if not SUPPORTED:
        message = "nbgpu.cache needs Linux or macOS, so nothing is kept. On Windows, use WSL."
        warnings.warn(message, NbgpuWarning, stacklevel=2)
        return source
    if is_loader(source):
        return cached(Loaders(source), options, batch_augment=batch_augment)
    return _cached(source, options)


def cached(
    loaders: Loaders,
    options: Options,
    readers: Sequence[ItemReader] = (),
    *,
    batch_augment: bool | None = None,
) -> Any:
    """The loaders with one cache, whose budgets they share. `readers` have probed them already."""
    tiers, gpu, fixed = Tiers(None, options), options.gpu, []
    for view, reader in zip_longest(loaders.views, readers):
        earlier = view.feed.store
        is_same = isinstance(earlier, Cached) and earlier.tiers.options == options
        if isinstance(earlier, Cached) and earlier.gpu:
            is_same &= earlier.gpu.batch_augment == batch_augment
        if is_same or view.is_in_memory or "preload" in view.fixes:
            fixed.append(view.loader)
            continue
        source = reader.source if reader else _source_of(view)
        if (dataset := _cached_otherwise(source, options)) is not None:
            is_same = dataset is view.dataset and hasattr(type(view.loader), "release")
            fixed.append(view.loader if is_same else view.rebuild(view.feed, dataset=dataset))
            continue
        tier, feed = None, view.feed
        if options.gpu != 0:
            tier = GpuTier(resolve_device(view.device), gpu, batch_augment)
            feed = replace(feed, device=tier.device)
        fixed.append(view.rebuild(replace(feed, store=_store(source, tiers, reader, tier))))
        if tier:
            plan_augmentation(made := view_of(fixed[-1]), is_forced=bool(batch_augment))
            rows_on_gpu(made)
            gpu = gpu and gpu - tier.nbytes
    return loaders.rebuild(fixed)


def cached_dataset(source: Source, options: Options, reader: ItemReader | None = None) -> object:
    """A dataset with a cache."""
    if (dataset := _cached_otherwise(source, options)) is not None:
        return dataset
    return CachedDataset(_store(source, Tiers(None, options), reader))


def _cached(source: Any, options: Options) -> Any:
    if isinstance(unwrap(source)[0], PreloadedDataset):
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
    return cached_dataset(TorchSource(source), options)


def _source_of(view: LoaderView) -> Source:
    """The source to cache: under an earlier cache, which a cell that is run again replaces."""
    earlier = view.feed.store
    return copy.copy(earlier.source) if isinstance(earlier, Cached) else view.source()


def _cached_otherwise(source: Source, options: Options) -> object:
    """The dataset to use, if its items need no cache of their own."""
    dataset, (parent, rows) = source.dataset, unwrap(source.dataset)
    if isinstance(parent, KeepsRecordings) and source.is_plain:
        clips: Any = parent._cached(options)
        return clips if rows is None else Subset(clips, rows.tolist())
    if isinstance(parent, CachedDataset):
        is_same = rows is None and parent._store.tiers.options == options and options.gpu == 0
        if is_same or options == DEFAULTS:
            return dataset
        source.dataset = parent.__wrapped__ if rows is None else dataset
    return None


def _store(
    source: Source, tiers: Tiers, reader: ItemReader | None, gpu: GpuTier | None = None
) -> Cached:
    store = Cached(source, tiers, reader)
    store.gpu = gpu
    store.refresh()
    return store

"""`nbgpu.preload`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, overload

import torch

from nbgpu._adapters.datasets import PreloadedDataset
from nbgpu._adapters.registry import Loaders, is_loader, view_of
from nbgpu._adapters.streams import StreamData
from nbgpu._adapters.torch_loader import TorchView
from nbgpu._adapters.torch_source import TorchSource
from nbgpu._engine.view import LoaderView, Loading
from nbgpu._fixes.arguments import AnyLoader, check_batch_augment, check_batch_transform
from nbgpu._items.source import unwrap
from nbgpu._items.streams import Stream, is_stream
from nbgpu._machine.devices import DeviceLike, resolve_device
from nbgpu._marks import IGNORED, marked
from nbgpu._stores.base import BatchTransform, ItemStore
from nbgpu._stores.preload.plan import Plan, PreloadOptions, ensure_all_fit
from nbgpu._stores.preload.planning import plan_for
from nbgpu._stores.preload.store import Preloaded, PreloadedData


@overload
def preload(
    source: AnyLoader,
    *,
    device: DeviceLike = None,
    batch_transform: BatchTransform | None = None,
    freeze: bool = False,
    shrink: int | None = None,
    batch_augment: bool | None = None,
) -> AnyLoader: ...
@overload
def preload(
    source: object,
    *,
    device: DeviceLike = None,
    batch_transform: BatchTransform | None = None,
    freeze: bool = False,
    shrink: int | None = None,
    batch_augment: bool | None = None,
) -> Any: ...
@marked(IGNORED)
def preload(
    source: object,
    *,
    device: DeviceLike = None,
    batch_transform: BatchTransform | None = None,
    freeze: bool = False,
    shrink: int | None = None,
    batch_augment: bool | None = None,
) -> Any:
    """Reads data once and keeps it on the device, until `release()` or until it is deleted.

    Args:
        source: A `Dataset`, a stream that ends, a loader or a group of loaders, or tensors or
            arrays.
        device: Where batches are served. By default a usable CUDA device, else the CPU.
        batch_transform: Called with each batch on the device; what it returns is served.
        freeze: Keep one draw of each item, where random steps would otherwise stay fresh, or
            one pass of a stream.
        shrink: Scale images down once, so that their shorter side is at most this. Masks follow.
            It changes pixels.
        batch_augment: Whether known random steps run on whole batches, with draws of their own.
            By default they do on a GPU, and on a CPU if that measures faster.

    Returns:
        The same kind of thing for a loader or a group of them, and else a dataset that has
        `tensors` and `loader(batch_size, ...)`.

    Raises:
        NbgpuError: The data will not fit, an item cannot be read, or its randomness cannot be
            parted from its fixed work.
    """
    check_batch_transform(batch_transform)
    check_batch_augment(batch_augment)
    options = PreloadOptions(freeze, shrink, batch_augment)
    if is_loader(source):
        loaders = Loaders(source)
        place = resolve_device(loaders.device if device is None else device)
        wanted = None if device is None and loaders.device is None else place
        plans = [
            _plan_for(view, place, options) if kept is None else kept
            for view in loaders.views
            for kept in [kept_already(view.feed.store, view.dataset, wanted, options)]
        ]
        return preloaded(loaders, plans, batch_transform)
    store = kept_already(None, source, None if device is None else resolve_device(device), options)
    if is_stream(source):
        store = Preloaded(StreamData(Stream(source), resolve_device(device), options))
    elif store is None:
        store = Preloaded(PreloadedData.of(TorchSource(source), resolve_device(device), options))
    store = _with_transform(store, batch_transform)
    is_same = isinstance(source, PreloadedDataset) and store is source._store
    return source if is_same else PreloadedDataset(store)


def kept_already(
    store: ItemStore | None, dataset: object, device: torch.device | None, options: PreloadOptions
) -> Preloaded | None:
    """For preloaded data or a `Subset` of it, a store on the same memory, if that will do."""
    parent, rows = unwrap(dataset)
    if not isinstance(store, Preloaded):
        store = parent._store if isinstance(parent, PreloadedDataset) else None
    if not (
        isinstance(store, Preloaded) and store.data.serves(device or store.data.device, options)
    ):
        return None
    if rows is None or not isinstance(parent, PreloadedDataset):
        return store
    stored = parent._store.rows_of(torch.from_numpy(rows))
    return Preloaded(store.data, store.batch_transform, stored, dataset)


def preloaded(
    loaders: Loaders, plans: Sequence[Plan | Preloaded], transform: BatchTransform | None = None
) -> Any:
    """Carries out a plan for each loader, unless it has a store already."""
    ensure_all_fit([plan for plan in plans if isinstance(plan, Plan)])
    filled: dict[int, Preloaded] = {}
    try:
        for number, plan in enumerate(plans):
            if isinstance(plan, Plan):
                filled[number] = Preloaded(PreloadedData.filled(plan))
    except BaseException:
        for store in filled.values():  # a notebook keeps the traceback, and with it these
            store.release()
        raise
    stores = [plan if isinstance(plan, Preloaded) else filled[n] for n, plan in enumerate(plans)]
    return loaders.rebuild(
        [_served(v, s, transform) for v, s in zip(loaders.views, stores, strict=True)]
    )


def _plan_for(view: LoaderView, device: torch.device, options: PreloadOptions) -> Plan | Preloaded:
    """A loader's plan, or for a stream its store, since only reading a stream shows its size."""
    if isinstance(view, TorchView) and is_stream(view.dataset) and not view.has_own_iter:
        stream = Stream(view.dataset, view.as_torch(Loading()))
        return Preloaded(StreamData(stream, device, options))
    return plan_for(view.source(), device, options)


def _served(view: LoaderView, store: Preloaded, transform: BatchTransform | None) -> Any:
    earlier = view.feed.store
    if transform is None and store.batch_transform is None and earlier is not None:
        transform = earlier.batch_transform
    store = _with_transform(store, transform)
    if store is earlier:
        return view.loader
    loader = view.rebuild(replace(view.feed, store=store, device=store.data.device))
    if isinstance(store.data, StreamData) and is_stream(view.dataset):
        store.data.index(loader)
    _ = view_of(loader).gathers  # which learns a padding now, and takes its memory
    return loader


def _with_transform(store: Preloaded, transform: BatchTransform | None) -> Preloaded:
    """The store with this transform in place of its last, so a cell may be run again."""
    if transform is None or transform is store.batch_transform:
        return store
    return Preloaded(store.data, transform, store.rows, store.subset)

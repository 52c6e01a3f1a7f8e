"""`nbgpu.preload`."""

from functools import partial
from typing import Any

import torch

from nbgpu._feed.cache.on_device import DeviceLoader
from nbgpu._feed.holding import Holding
from nbgpu._feed.loader import BatchTransform, ensure_batch_transform
from nbgpu._feed.resident import Resident
from nbgpu._feed.resident_loader import ResidentLoader
from nbgpu._feed.wrapping import beneath, is_fastai, is_wrapped
from nbgpu._machine.devices import DeviceLike, resolve_device
from nbgpu._sources.lookup import fastai_adapter
from nbgpu._sources.torch_source import TorchSource, unwrap


def preload(
    source: Any,
    *,
    device: DeviceLike = None,
    batch_transform: BatchTransform | None = None,
    freeze: bool = False,
) -> Any:
    """Reads data once and keeps it on the device, until `release()` or until it is deleted.

    Args:
        source: A torch `Dataset` or `DataLoader`, tensors or arrays, or fastai `DataLoaders`.
        device: Where batches are served. By default a usable CUDA device, else the CPU.
        batch_transform: Called with each batch on the device; what it returns is served.
        freeze: Keep one draw of each item, where random steps would otherwise stay fresh.

    Returns:
        A loader for a loader, `DataLoaders` for `DataLoaders`, and else a dataset that has
        `tensors` and `loader(batch_size, ...)`.

    Raises:
        NbgpuError: The data will not fit, an item cannot be read, or its randomness cannot be
            parted from its fixed work.
    """
    ensure_batch_transform(batch_transform)
    if is_wrapped(source):
        again = partial(preload, device=device, batch_transform=batch_transform, freeze=freeze)
        return again(source._loader) if isinstance(source, DeviceLoader) else beneath(source, again)
    if is_fastai(source):
        return fastai_adapter().preload(source, device, batch_transform, freeze)
    if isinstance(source, ResidentLoader):
        dataset = preload(
            source.dataset, device=device, batch_transform=batch_transform, freeze=freeze
        )
        return source if dataset is source.dataset else ResidentLoader(dataset, source._source)
    adapter = TorchSource(source)
    dataset = _share(adapter.dataset, device, batch_transform, freeze)
    if dataset is None:
        holding = Holding.of(adapter, resolve_device(device), freeze=freeze)
        dataset = Resident(holding, batch_transform)
    return dataset if adapter.loader is None else ResidentLoader(dataset, adapter)


def _share(
    dataset: Any, device: DeviceLike, batch_transform: BatchTransform | None, freeze: bool
) -> Resident | None:
    """For a preloaded dataset or a `Subset` of one, a dataset on the same memory."""
    parent, rows = unwrap(dataset)
    if not isinstance(parent, Resident):
        return None
    holding = parent._holding
    if not holding.serves(holding.device if device is None else resolve_device(device), freeze):
        return None
    # A cell that is run again passes its transform again: it replaces the last, not adds to it.
    transform = parent._batch_transform if batch_transform is None else batch_transform
    if rows is not None:
        return Resident(holding, transform, parent._stored_rows(torch.from_numpy(rows)), dataset)
    if transform is parent._batch_transform:
        return parent
    return Resident(holding, transform, parent._rows, parent._subset)

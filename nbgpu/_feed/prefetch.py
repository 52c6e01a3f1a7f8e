"""`nbgpu.prefetch`."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch

from nbgpu._feed.ahead import ahead, begin
from nbgpu._feed.ahead.opening import open_pass
from nbgpu._feed.ahead.upload import send
from nbgpu._feed.loader import BatchTransform, ensure_batch_transform
from nbgpu._feed.wrapping import Wrapper, ensure_loader, is_fastai, is_resident
from nbgpu._machine.devices import DeviceLike, resolve_device
from nbgpu._sources.lookup import fastai_adapter


def prefetch(
    loader: Any, *, device: DeviceLike = None, batch_transform: BatchTransform | None = None
) -> Any:
    """Fetches the next batches and copies them to the device while the model works on this one.

    The batches and the random draws are the same as without it.

    Args:
        loader: A `DataLoader`, fastai `DataLoaders`, or any other iterable of batches.
        device: Where batches are served. By default a usable CUDA device, else the CPU.
        batch_transform: Called with each batch on the device; what it returns is served.

    Returns:
        A loader for a loader, and `DataLoaders` for `DataLoaders`.
    """
    ensure_batch_transform(batch_transform)
    if is_fastai(loader):
        return fastai_adapter().feeding.prefetch(loader, device, batch_transform)
    ensure_loader(loader, "prefetch")
    if isinstance(loader, Prefetched):  # a cell that is run again replaces its last result
        device = loader._device if device is None else device
        batch_transform = loader._transform if batch_transform is None else batch_transform
        loader = loader._loader
    return Prefetched(loader, resolve_device(device), batch_transform)


class Prefetched(Wrapper):
    _fix = "prefetch"

    def __init__(
        self, loader: Any, device: torch.device | None, transform: BatchTransform | None = None
    ) -> None:
        super().__init__(loader, device)
        self._transform = transform

    def __repr__(self) -> str:
        return f"<prefetching to {self._device} from {self._loader!r}>"

    def _around(self, loader: Any) -> "Prefetched":
        return Prefetched(loader, self._device, self._transform)

    def _batches(self) -> Iterator[Any]:
        return open_pass(self._loader, self._start)

    def _start(self) -> Iterator[Any]:
        batches = begin(self._loader)
        if is_resident(self._loader):
            return map(self._finish, batches)
        return self._served(ahead(self._loader, batches, partial(send, device=self._device)))

    def _served(self, sent: Generator[Any, None, None]) -> Iterator[Any]:
        with closing(sent):
            yield from map(self._finish, sent)

    def _finish(self, batch: Any) -> Any:
        # On the training thread, so that the transform's draws come in the usual order.
        batch = super()._finish(batch)
        return batch if self._transform is None else self._transform(batch)

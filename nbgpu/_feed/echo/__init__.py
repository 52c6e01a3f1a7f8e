"""`nbgpu.echo`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils import data

from nbgpu._errors import NbgpuError, is_count
from nbgpu._feed.ahead.opening import open_pass
from nbgpu._feed.cache.dataset import CachedDataset
from nbgpu._feed.echo.items import ItemWork
from nbgpu._feed.echo.repeating import Supply, repeated
from nbgpu._feed.prefetch import Prefetched
from nbgpu._feed.workers import changed
from nbgpu._feed.wrapping import Wrapper, beneath, ensure_loader, is_fastai, is_resident
from nbgpu._machine.devices import DeviceLike, resolve_device
from nbgpu._sources.lookup import fastai_adapter
from nbgpu._sources.torch_source import TorchSource


def echo(loader: Any, *, passes: int, device: DeviceLike = None) -> Any:
    """Serves each loaded sample `passes` times, reshuffled, while the next ones load.

    This changes training: an epoch has `passes` times the steps, and a sample's repeats come
    close together. Random steps that follow an item's fixed work are run anew for each repeat.

    Args:
        loader: A training `DataLoader` or another iterable of batches, or fastai `DataLoaders`,
            whose validation stays as it is.
        passes: How often each sample is served, the first time included.
        device: Keep the buffer, and serve batches, here. By default they stay where they are.

    Returns:
        A loader for a loader, and `DataLoaders` for `DataLoaders`.
    """
    if not is_count(passes):
        raise NbgpuError(
            f"passes={passes!r} is not a number of times to serve each sample. Pass a whole "
            "number from 1 up: about the time to load a batch over the time to train on it."
        )
    place = None if device is None else resolve_device(device)
    if is_fastai(loader):
        return fastai_adapter().feeding.echo(loader, int(passes), place)
    ensure_loader(loader, "echo")
    if isinstance(loader, Prefetched):  # its batch_transform must see each repeat
        return beneath(loader, partial(echo, passes=passes, device=device))
    # A cell that is run again replaces its last result, and does not multiply it.
    return Echoed(loader._loader if isinstance(loader, Echoed) else loader, int(passes), place)


class Echoed(Wrapper):
    _fix = "echo"
    _work: ItemWork | None = None

    def __init__(self, loader: Any, passes: int, device: torch.device | None) -> None:
        super().__init__(loader, device)
        self._repeats = passes
        self._supply = self._plan()

    @property
    def _passes(self) -> int:
        return self._repeats

    def __len__(self) -> int:
        return len(self._loader) * self._repeats

    def __repr__(self) -> str:
        return f"<echoing {self._repeats} times from {self._loader!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """What probing found holds code that cannot be pickled, so it is found again."""
        return Echoed, (self._loader, self._repeats, self._device)

    def _around(self, loader: Any) -> "Echoed":
        return Echoed(loader, self._repeats, self._device)

    def _batches(self) -> Iterator[Any]:
        if self._work and self._work.is_outdated():
            self._supply = self._plan()
        start = partial(repeated, self._supply, self._repeats, self._device)
        return open_pass(self._supply.loader, start)

    def _plan(self) -> Supply:
        loader = self._loader
        cached = self.dataset._items if isinstance(self.dataset, CachedDataset) else None
        if cached and cached.split and isinstance(loader, Wrapper):  # random items skip a GPU tier
            self._device, loader = self._device or loader._device, loader._loader
        if (source := _source_for(loader)) is None:
            stacks = getattr(loader, "collate_fn", data.default_collate) is data.default_collate
            return Supply(loader, stacks and _may_regroup(loader), is_resident=is_resident(loader))
        self._work = work = ItemWork(source, loader.num_workers, self._repeats, cached)
        changes: dict[str, Any] = {}
        if work.workers and (work.by_item or not loader.num_workers):
            changes = {"num_workers": work.workers, "multiprocessing_context": "fork"}
        if work.by_item:
            packed = changed(loader, dataset=work.dataset(), collate_fn=list, **changes)
            finish = partial(work.finish, collate=loader.collate_fn)
            return Supply(packed, mixes=_may_regroup(loader), finish=finish)
        mixes = work.stacks and _may_regroup(loader)
        return Supply(changed(loader, **changes) if changes else loader, mixes=mixes)


def _source_for(loader: Any) -> TorchSource | None:
    """For a DataLoader whose batches are made of numbered items."""
    if not isinstance(loader, data.DataLoader) or loader.batch_sampler is None:
        return None
    try:
        return TorchSource(loader)
    except NbgpuError:
        return None


def _may_regroup(loader: Any) -> bool:
    """A sampler of the user's may put samples together for a reason, such as their length."""
    batches = getattr(loader, "batch_sampler", False)
    return batches is False or type(batches) is data.BatchSampler

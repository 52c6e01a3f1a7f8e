"""`nbgpu.prefetch`."""

from dataclasses import replace
from typing import cast

from nbgpu._adapters.registry import Loaders
from nbgpu._fixes.arguments import Batches, check_batch_transform
from nbgpu._machine.devices import DeviceLike, resolve_device
from nbgpu._stores.base import BatchTransform


def prefetch(
    loader: Batches, *, device: DeviceLike = None, batch_transform: BatchTransform | None = None
) -> Batches:
    """Fetches the next batches and copies them to the device while the model works on this one.

    The batches and the random draws are the same as without it.

    Args:
        loader: A loader, a group of loaders, or any other iterable of batches.
        device: Where batches are served. By default a usable CUDA device, else the CPU.
        batch_transform: Called with each batch on the device; what it returns is served.

    Returns:
        The same kind of thing for a loader or a group of them, and else an iterable.
    """
    check_batch_transform(batch_transform)
    loaders, fixed = Loaders.checked(loader, "prefetch"), []
    place = resolve_device(loaders.device if device is None else device)
    for view in loaders.views:
        # A cell that is run again replaces its last transform.
        transform = view.feed.batch_transform if batch_transform is None else batch_transform
        feed = replace(view.feed, prefetch=True, device=place, batch_transform=transform)
        fixed.append(view.rebuild(feed))
    return cast(Batches, loaders.rebuild(fixed))

"""`nbgpu.echo`."""

from dataclasses import replace
from typing import cast

from nbgpu._adapters.registry import Loaders, view_of
from nbgpu._engine.echo_plan import EchoPlan
from nbgpu._errors import NbgpuError, is_count
from nbgpu._fixes.arguments import Batches
from nbgpu._machine.devices import DeviceLike, resolve_device
from nbgpu._marks import IGNORED, marked
from nbgpu._stores.preload.store import Preloaded


@marked(IGNORED)
def echo(loader: Batches, *, passes: int, device: DeviceLike = None) -> Batches:
    """Serves each loaded sample `passes` times, reshuffled, while the next ones load.

    This changes training: an epoch has `passes` times the steps, and a sample's repeats come
    close together. Random steps that follow an item's fixed work are run anew for each repeat.

    Args:
        loader: A training `DataLoader` or another iterable of batches, or a group of loaders,
            whose validation stays as it is.
        passes: How often each sample is served, the first time included.
        device: Keep the buffer, and serve batches, here. By default they stay where they are.

    Returns:
        The same kind of thing for a loader or a group of them, and else an iterable.
    """
    if not is_count(passes):
        raise NbgpuError(
            f"passes={passes!r} is not a number of times to serve each sample. Pass a whole "
            "number from 1 up: about the time to load a batch over the time to train on it."
        )
    buffer = None if device is None else resolve_device(device)
    loaders = Loaders.checked(loader, "echo")
    train, *others = loaders.views
    echoed = train.rebuild(replace(train.feed, passes=int(passes), buffer=buffer))
    if not isinstance(train.feed.store, Preloaded):
        EchoPlan.of(view_of(echoed))  # now, so that its warnings come with this line
    return cast(Batches, loaders.rebuild([echoed, *(view.copy() for view in others)]))

"""What becomes of a fixed loader that is passed to Accelerate's `prepare`."""

import sys

from nbgpu._engine.epoch import workers_of
from nbgpu._engine.view import LoaderView
from nbgpu._errors import NbgpuError
from nbgpu._stores.cache.store import Cached
from nbgpu._stores.preload.store import Preloaded


def settings_for_accelerate(view: LoaderView) -> dict[str, object] | None:
    """The settings to change before `prepare` rebuilds a loader. None if it should leave it alone.

    The loader that it builds on the same dataset is sharded, and tells gradient accumulation where
    an epoch ends, but it runs none of the feed's steps.
    """
    feed, store, state = view.feed, view.feed.store, sys.modules.get("accelerate.state")
    is_sharded = state and state.PartialState._shared_state.get("num_processes", 1) > 1
    accumulates = state and state.GradientState._shared_state.get("plugin_kwargs", {})
    alters = feed.passes or feed.batch_transform or (store is not None and store.batch_transform)
    if alters and is_sharded:
        raise NbgpuError(
            "With several processes, accelerator.prepare builds a new loader, which would lose "
            "echo and batch_transform=. Apply those after it: nbgpu.prefetch(accelerator.prepare("
            "loader), batch_transform=...), or nbgpu.echo(accelerator.prepare(loader), ...)."
        )
    is_faster = (
        feed.prefetch or isinstance(store, Preloaded) or (isinstance(store, Cached) and store.gpu)
    )
    needs_its_own = is_sharded or (accumulates and accumulates.get("num_steps", 1) > 1)
    if alters or (is_faster and not needs_its_own):
        return None
    changes: dict[str, object] = {"num_workers": workers_of(view)}
    if isinstance(store, Preloaded) and not store.is_on_host:
        changes["pin_memory"] = False
    if feed.restarts_workers:
        changes["persistent_workers"] = False  # nothing would restart them
    return changes

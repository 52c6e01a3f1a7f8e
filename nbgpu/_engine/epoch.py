"""An epoch of a fixed loader: load, echo, fetch ahead, move, augment, transform."""

from collections.abc import Iterator
from functools import partial

from nbgpu._engine.ahead import ahead
from nbgpu._engine.augment_plan import AugmentPlan
from nbgpu._engine.background import settle
from nbgpu._engine.echo import echoed
from nbgpu._engine.loading import load, loading_for
from nbgpu._engine.view import LoaderView
from nbgpu._items.workers import stop
from nbgpu._machine.uploads import receive, send
from nbgpu._stores.base import Batch, BatchTransform
from nbgpu._stores.preload.store import Preloaded


def run_epoch(view: LoaderView) -> Iterator[Batch]:
    """Starts an epoch now, on this thread, with the draws that the plain loader would make."""
    feed, store = view.feed, view.feed.store
    settle(view.loader)
    if store is not None:
        store.start_epoch(view.workers, view.worker_init)
    gathers = view.gathers
    if gathers and not feed.passes and (served := view.serve_table()) is not None:
        return served
    plan = AugmentPlan.of(view)
    finish = [plan.finish] if plan and plan.cut else []
    batches = echoed(view) if feed.passes else load(view)
    if isinstance(store, Preloaded):  # there is no loading to hide
        is_in_place = gathers and store.data.device == view.device and not feed.buffer
        return _served(batches, *([] if is_in_place else [view.to_device]), view.transform)
    if not feed.prefetch:
        steps = [*finish, view.to_device, view.transform]
        return batches if view.is_finished else _served(batches, *steps)
    sent = ahead(view, workers_of(view), batches, partial(send, device=view.device))
    return _served(sent, partial(receive, device=view.device), *finish, view.transform)


def workers_of(view: LoaderView) -> int:
    """How many workers an epoch really uses."""
    echo = view.state.echo if view.feed.passes else None
    workers = loading_for(view, echo.workers if echo else None).workers
    return view.workers if workers is None else workers


def _served(batches: Iterator[Batch], *steps: BatchTransform) -> Iterator[Batch]:
    served = batches
    for step in steps:
        served = map(step, served)
    try:
        yield from served
    finally:
        stop(batches)

"""`nbgpu.tune`."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from nbgpu._adapters.registry import Loaders, view_of
from nbgpu._engine.loading import loading_for
from nbgpu._engine.view import LoaderView
from nbgpu._errors import NbgpuError, NbgpuWarning
from nbgpu._fixes.arguments import Batches
from nbgpu._fixes.tuning.choices import duplicates_its_stream
from nbgpu._fixes.tuning.outcome import Outcome
from nbgpu._fixes.tuning.search import search
from nbgpu._fixes.tuning.trials import Step
from nbgpu._items.probe import Probe
from nbgpu._items.workers import WorkerSettings, rank_count
from nbgpu._machine.devices import resolve_device
from nbgpu._marks import IGNORED, marked
from nbgpu._stores.preload.store import Preloaded
from nbgpu._tryout import check_seconds

SECONDS = 10.0


@marked(IGNORED)
def tune(loader: Batches, *, step: Step | None = None, seconds: float = SECONDS) -> Batches:
    """Tries numbers of workers, prefetch depths, persistence and pinning, and prints the results.

    The loader's own settings stay unless others are faster beyond noise. The samples and their
    order stay the same, and so do the random streams and the dataset.

    Args:
        loader: A loader, or a group of loaders.
        step: Called with each batch, so that workers compete with the real work. If it updates
            a model, the trials train that model.
        seconds: About how long to try for. It often ends sooner.

    Returns:
        The same kind of thing as `loader`: itself, if nothing is faster.
    """
    if step is not None and not callable(step):
        raise NbgpuError(f"step is a {type(step).__name__}. Pass a function that takes a batch.")
    check_seconds(seconds)
    if step and rank_count() > 1:
        warnings.warn(
            "nbgpu.tune measures without your step in distributed training: each rank would run "
            "it a different number of times, and they would wait for each other for ever.",
            NbgpuWarning,
            stacklevel=2,
        )
        step = None
    return cast(Batches, tuned(loader, seconds, step, report=print))


def tuned(
    source: object,
    seconds: float,
    step: Step | None = None,
    report: Callable[[Outcome], None] | None = None,
    probes: Sequence[Probe] = (),
) -> Any:
    """The tuned loaders, or `source` itself if nothing is better. Silent unless given `report`.

    In a group, training gets the step, and twice the time of each other loader.
    """
    loaders, results = Loaders.checked(source, "tune"), []
    share = seconds / (len(loaders.views) + 1)
    for number, view in enumerate(loaders.views):
        probe = probes[number] if probes else None
        time, own_step = (share, None) if number else (2 * share, step)
        loader, outcome = _tuned(view, time, own_step, probe, shows_progress=bool(report))
        outcome.title = ("Validation" if number else "Training") if loaders.is_group else ""
        results.append(loader)
        if report:
            report(outcome)
    return loaders.rebuild(results)


def _tuned(
    view: LoaderView,
    seconds: float,
    step: Step | None,
    probe: Probe | None,
    *,
    shows_progress: bool,
) -> tuple[Any, Outcome]:
    store = view.feed.store
    if isinstance(store, Preloaded) and (view.gathers or not store.is_on_host):
        return view.loader, Outcome.untried("its data is preloaded, and needs no workers")
    if why := view.why_not_tunable():
        return view.loader, Outcome.untried(why)
    if duplicates_its_stream(loader := view.as_torch(loading_for(view))):
        warnings.warn(
            f"Each of this loader's {loader.num_workers} workers yields the whole of its "
            "IterableDataset, so it gets one. To use more, share out the items in __iter__ by "
            "torch.utils.data.get_worker_info().",
            NbgpuWarning,
            stacklevel=4,
        )
        single = WorkerSettings.of(loader)._replace(num_workers=1)
        view = view_of(view.rebuild(view.feed, workers=single))
    device = resolve_device(None)
    outcome = search(view, seconds, step, probe, device=device, shows_progress=shows_progress)
    own, best = outcome.own, outcome.best
    if best == own:
        return view.loader, outcome
    restarts = best.persistent_workers and (
        view.feed.restarts_workers or not own.persistent_workers
    )
    return view.rebuild(replace(view.feed, restarts_workers=restarts), workers=best), outcome

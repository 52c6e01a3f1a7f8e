"""`nbgpu.tune`."""

import numbers
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from nbgpu._batches import to_device
from nbgpu._errors import NbgpuError, NbgpuWarning
from nbgpu._feed.resident_loader import ResidentLoader
from nbgpu._feed.tune.choices import duplicates_its_stream
from nbgpu._feed.tune.outcome import Outcome
from nbgpu._feed.tune.search import best_setting
from nbgpu._feed.tune.trials import Step
from nbgpu._feed.workers import changed, rank_count
from nbgpu._feed.wrapping import beneath, ensure_loader, is_fastai, is_wrapped
from nbgpu._sources.lookup import fastai_adapter
from nbgpu._sources.torch_source import TorchSource

SECONDS = 10.0
Report = Callable[[Outcome], None]


def tune(loader: Any, *, step: Step | None = None, seconds: float = SECONDS) -> Any:
    """Tries numbers of workers, prefetch depths, persistence and pinning, and prints the results.

    The loader's own settings stay unless others are faster beyond noise. The samples and their
    order stay the same, and so do the random streams and the dataset.

    Args:
        loader: A `DataLoader`, or fastai `DataLoaders`.
        step: Called with each batch, so that workers compete with the real work. If it updates
            a model, the trials train that model.
        seconds: About how long to try for. It often ends sooner.

    Returns:
        A `DataLoader` for a `DataLoader`, and `DataLoaders` for `DataLoaders`.
    """
    if step is not None and not callable(step):
        raise NbgpuError(f"step is a {type(step).__name__}. Pass a function that takes a batch.")
    if not (isinstance(seconds, numbers.Real) and seconds > 0):
        raise NbgpuError(f"seconds={seconds!r} leaves no time to try. Pass a positive number.")
    if step and rank_count() > 1:
        warnings.warn(
            "nbgpu.tune measures without your step in distributed training: each rank would run "
            "it a different number of times, and they would wait for each other for ever.",
            NbgpuWarning,
            stacklevel=2,
        )
        step = None
    return tuned(loader, seconds, step, report=print)


def tuned(
    loader: Any, seconds: float, step: Step | None = None, report: Report | None = None
) -> Any:
    """The tuned loader, or `loader` itself if nothing is better. Silent unless given `report`."""
    if is_wrapped(loader):
        whole = step if is_fastai(loader) else _after(step, loader._finish)
        return beneath(loader, partial(tuned, seconds=seconds, step=whole, report=report))
    if is_fastai(loader):
        return fastai_adapter().tuning.tuned(loader, seconds, step, report)
    ensure_loader(loader, "tune")
    if isinstance(loader, ResidentLoader):
        return _tuned_resident(loader, seconds, step, report)
    if not isinstance(loader, DataLoader):
        raise NbgpuError(
            f"A {type(loader).__name__} has no workers to tune. Pass a DataLoader, or fetch these "
            "batches in the background with nbgpu.prefetch."
        )
    if duplicates_its_stream(loader):
        warnings.warn(
            f"Each of this loader's {loader.num_workers} workers yields the whole of its "
            "IterableDataset, so it gets one. To use more, share out the items in __iter__ by "
            "torch.utils.data.get_worker_info().",
            NbgpuWarning,
            stacklevel=3,
        )
        loader = changed(loader, num_workers=1)
    best = best_setting(loader, seconds, step, report)
    return loader if best is None else changed(loader, **best._asdict())


def _tuned_resident(
    loader: ResidentLoader, seconds: float, step: Step | None, report: Report | None
) -> ResidentLoader:
    store = loader.dataset._holding.store
    if loader._gathers(store) or store.device.type != "cpu":
        if report:
            report(Outcome.untried("its data is preloaded, and needs no workers"))
        return loader
    move = partial(to_device, device=loader.dataset._holding.device)
    whole = _after(step, move, loader.dataset._batch_transform)
    best = best_setting(loader._item_loader(), seconds, whole, report)
    if best is None:
        return loader
    return ResidentLoader(loader.dataset, TorchSource(changed(loader._plain, **best._asdict())))


def _after(step: Step | None, *stages: Step | None) -> Step | None:
    """The step for an inner loader, whose batches go through `stages` before they are served."""

    def whole(batch: Any) -> None:
        for stage in (*stages, step):
            batch = batch if stage is None else stage(batch)

    return None if step is None else whole

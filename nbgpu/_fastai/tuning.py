"""`tune` for fastai's loaders, which are tried as the torch loaders that they amount to."""

from typing import Any

import torch
from fastai.data.load import DataLoader
from fastcore.imports import noop

from nbgpu._fastai.loaders import collation, loaders_of, on_its_device, twin, with_loaders
from nbgpu._fastai.resident import ResidentDL, has_host_work
from nbgpu._feed.tune import Report
from nbgpu._feed.tune import tuned as tuned_torch
from nbgpu._feed.tune.outcome import Outcome
from nbgpu._feed.tune.search import best_setting
from nbgpu._feed.tune.trials import Step
from nbgpu._feed.workers import has_own_generators
from nbgpu._sources.parts import Parts
from nbgpu._sources.streams import Streams, quietly


def tuned(source: Any, seconds: float, step: Step | None, report: Report | None) -> Any:
    """Training gets the step, and twice the time of each other loader."""
    loaders = loaders_of(source)
    share = seconds / (len(loaders) + 1)
    results = [_tuned(loaders[0], 2 * share, step, report, "Training")]
    results += [_tuned(dl, share, None, report, "Validation") for dl in loaders[1:]]
    is_same = all(new is old for new, old in zip(results, loaders, strict=True))
    return source if is_same else with_loaders(source, results)


def _tuned(dl: Any, seconds: float, step: Step | None, report: Report | None, name: str) -> Any:
    def named(outcome: Outcome) -> None:
        outcome.title = name
        if report:
            report(outcome)

    if not isinstance(dl, DataLoader):
        return tuned_torch(dl, seconds, step, report and named)
    if why := _why_not(dl):
        named(Outcome.untried(why))
        return dl
    trial = twin(dl)
    loader, finish = _as_torch(trial), trial.after_batch
    vars(trial).update(after_batch=noop, _tier=None)  # their GPU tensors would rule workers out

    def whole(batch: Any) -> None:
        assert step
        step(finish(on_its_device(trial, batch)))

    with quietly(Parts(finish)):
        best = best_setting(loader, seconds, step and whole, report and named, is_fastai=True)
    if best is None:
        return dl
    made = twin(dl)
    made.fake_l.num_workers = best.num_workers
    made.pin_memory = made.fake_l.pin_memory = best.pin_memory
    return made


def _why_not(dl: Any) -> str | None:
    if isinstance(dl, ResidentDL) and dl._is_current and not has_host_work(dl._holding):
        return "its data is preloaded, and needs no workers"
    if not (dl.indexed and dl.n and dl.bs):
        return "it has no numbered items to share out"
    if not dl.fake_l.num_workers and has_own_generators([dl.dataset, dl.after_item]):
        return "workers would repeat the draws of the dataset's own random generator"
    return None


def _as_torch(dl: Any) -> torch.utils.data.DataLoader[Any]:
    with Streams().preserved():
        dl.before_iter()
        order = list(dl.get_idxs())
    loader: torch.utils.data.DataLoader[Any] = torch.utils.data.DataLoader(
        _Items(dl),
        dl.bs,
        sampler=order,
        drop_last=dl.drop_last,
        collate_fn=collation(dl),
        pin_memory=dl.pin_memory,
        worker_init_fn=lambda _: dl.wif(),
    )
    # Not through the constructor, which warns of more workers than cores.
    loader.num_workers = dl.fake_l.num_workers
    loader.prefetch_factor = 2 if loader.num_workers else None
    return loader


class _Items(torch.utils.data.Dataset[Any]):
    def __init__(self, dl: Any) -> None:
        self.dl = dl

    def __getitem__(self, index: int) -> Any:
        return self.dl.do_item(index)

"""Which settings to try, and whether one has won."""

import math
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbgpu._engine.loading import loading_for
from nbgpu._engine.view import LoaderView
from nbgpu._fixes.tuning.choices import Choices
from nbgpu._fixes.tuning.outcome import Outcome
from nbgpu._fixes.tuning.trials import Step, StepFailed, Trials
from nbgpu._items.probe import Probe
from nbgpu._items.replica import Replica
from nbgpu._items.workers import WorkerSettings
from nbgpu._machine.accelerator import is_cuda
from nbgpu._machine.host import usable_cores
from nbgpu._machine.uploads import to_device
from nbgpu._stores.base import Batch
from nbgpu._tryout import Failure, Tryout, tryout

NOISE = 1.06  # a smaller ratio of times is no gain
_TRIALS = 28  # the budget is cut into this many; starting and stopping workers takes some
_ROUNDS = 3


def search(
    view: LoaderView,
    seconds: float,
    step: Step | None,
    probe: Probe | None,
    *,
    device: torch.device,
    shows_progress: bool = False,
) -> Outcome:
    """Tries a loader's worker settings for about so long. Batches are bound for `device`."""
    loading, store = loading_for(view), view.feed.store
    loader = view.as_torch(loading)
    choices = Choices(view, loader, probe, pins=is_cuda(device))
    outcome = Outcome(choices.own, choices.own, note=choices.note)
    if choices.is_empty:
        return outcome

    def replica() -> DataLoader[Any]:
        own = loading if store is None else loading._replace(read=store.rehearsal(), collate=None)
        return Replica(view.as_torch(own)).root

    def whole_step(batch: Batch) -> None:
        assert step
        step(view.transform(view.to_device(batch)))

    use = whole_step if step else partial(to_device, device=device) if choices.pins else None
    try:
        with tryout(seconds, view.loader, shows_progress=shows_progress) as budget:
            trials = Trials(loader, replica, use, needs_whole=step is not None)
            _Search(trials, choices, outcome, budget).run()
    except StepFailed as failure:
        raise failure.args[0] from None
    return outcome


class _Search:
    def __init__(self, trials: Trials, choices: Choices, outcome: Outcome, budget: Tryout) -> None:
        self._trials, self._choices, self._outcome = trials, choices, outcome
        self._tryout, self._times = budget, outcome.times

    def run(self) -> None:
        own = self._choices.own
        if not self._choices.with_workers(0).num_workers:  # this process may read its items
            self._trials.shorten(self._trials.item_seconds())
        self._measure(own)
        for setting in self._proposals():
            fits = self._choices.fits(setting, self._trials.batch_bytes)
            if fits and setting not in self._times and self._has_time(0.75):
                self._measure(setting)
        for _ in range(_ROUNDS - 1):
            leaders = self._ranked()[:3]
            close = [s for s in leaders if self._time(s) < 1.3 * self._time(leaders[0])]
            # The first trial also paid for cold caches and lazy imports.
            doubtful = len(self._times[own]) < 2 or self._time(own) < 2 * self._time(leaders[0])
            for setting in dict.fromkeys([own] * doubtful + close):
                if self._has_time(1.0) and len(self._times) > 1:
                    self._measure(setting)
        self._outcome.best = self._winner()

    def _proposals(self) -> Iterator[WorkerSettings]:
        """Tries none, doubles from a worker per core while that helps, and looks near the best."""
        choices, cores = self._choices, usable_cores()
        ladder = choices.ladder(cores, self._trials.batch_bytes)
        counts = [setting.num_workers for setting in ladder]
        workers, slower = max((n for n in counts if n <= cores), default=0), math.inf
        yield choices.with_workers(0)
        while workers in counts:  # reads that wait on a network gain from more workers than cores
            yield (setting := ladder[counts.index(workers)])
            if self._time(setting) * NOISE >= slower:
                break
            workers, slower = workers * 2, self._time(setting)
        centres = set()
        while ladder and (place := ladder.index(min(ladder, key=self._time))) not in centres:
            centres.add(place)
            yield from ladder[max(0, place - 1) : place + 2]
        leaders = [self._ranked()[0], *sorted(ladder, key=self._time)[:1]]
        for leader in leaders:
            yield from choices.neighbours(leader)

    def _winner(self) -> WorkerSettings:
        own, fastest = self._choices.own, self._time(self._ranked()[0])
        near = [setting for setting in self._ranked() if self._time(setting) <= 1.03 * fastest]
        best = min(
            near, key=lambda s: (s.num_workers, sum(a != b for a, b in zip(s, own, strict=True)))
        )
        # One trial apiece says little, and must show a wider gap.
        margin = NOISE if min(len(self._times[own]), len(self._times[best])) > 1 else 1.25
        return best if min(self._times[own]) > margin * self._time(best) else own

    def _measure(self, setting: WorkerSettings) -> None:
        result = self._tryout.attempt(
            f"num_workers={setting.num_workers}",
            partial(self._trials.epoch_seconds, setting, self._tryout.seconds / _TRIALS),
            survives=lambda error: setting != self._choices.own and type(error) is not StepFailed,
        )
        if isinstance(result, Failure):
            self._times[setting], self._outcome.failures[setting] = [math.inf], result.kind
        else:
            self._times.setdefault(setting, []).append(result)

    def _has_time(self, share: float) -> bool:
        return self._tryout.seconds_left > (1 - share) * self._tryout.seconds

    def _time(self, setting: WorkerSettings) -> float:
        return statistics.median_low(self._times.get(setting, [math.inf]))

    def _ranked(self) -> list[WorkerSettings]:
        return sorted(self._times, key=self._time)

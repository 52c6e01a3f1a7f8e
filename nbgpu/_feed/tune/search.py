"""Which settings to try, and whether one has won."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nbgpu._batches import to_device
from nbgpu._feed.progress import Progress
from nbgpu._feed.tune.choices import Choices
from nbgpu._feed.tune.outcome import Outcome
from nbgpu._feed.tune.trials import Setting, Step, StepFailed, Trials
from nbgpu._machine.devices import resolve_device
from nbgpu._machine.host import usable_cores
from nbgpu._marks import IGNORED, marked
from nbgpu._sources.parts import Parts
from nbgpu._sources.streams import quietly

NOISE = 1.06  # a smaller ratio of times is no gain
_TRIALS = 28  # the budget is cut into this many; starting and stopping workers takes some
_ROUNDS = 3
_BAR = "Tuning {bar} {desc}"


@marked(IGNORED)
def best_setting(
    loader: DataLoader[Any],
    seconds: float,
    step: Step | None,
    report: Callable[[Outcome], None] | None,
    *,
    is_fastai: bool = False,
) -> Setting | None:
    """The setting to change to, if there is one."""
    device = resolve_device(None)
    parts = Parts(loader)
    choices = Choices(loader, parts, pins=device.type == "cuda", is_fastai=is_fastai)
    outcome = Outcome(choices.own, choices.own, note=choices.note)
    with quietly(parts):
        if not choices.is_empty:
            use = step or (partial(to_device, device=device) if choices.pins else None)
            trials = Trials(loader, use, needs_whole=step is not None)
            bar = Progress(total=seconds, disable=not report, leave=False, bar_format=_BAR)
            try:
                with bar:
                    _Search(trials, choices, outcome, seconds, parts, bar).run(loader)
            except StepFailed as failure:
                raise failure.args[0] from None
    if report:
        report(outcome)
    return None if outcome.best == outcome.own else outcome.best


class _Search:
    def __init__(
        self,
        trials: Trials,
        choices: Choices,
        outcome: Outcome,
        seconds: float,
        parts: Parts,
        bar: Progress,
    ) -> None:
        self._trials, self._choices, self._outcome = trials, choices, outcome
        self._seconds, self._parts, self._bar = seconds, parts, bar
        self._times = outcome.times
        self._started = time.perf_counter()

    def run(self, loader: DataLoader[Any]) -> None:
        own = self._choices.own
        self._time_an_item(loader)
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

    def _proposals(self) -> Iterator[Setting]:
        """Doubles from one worker per core while that helps, then looks around the best."""
        choices, cores = self._choices, usable_cores()
        ladder = choices.ladder(cores, self._trials.batch_bytes)
        counts = [setting.num_workers for setting in ladder]
        workers, slower = max((n for n in counts if n <= cores), default=0), math.inf
        while workers in counts:  # reads that wait on a network gain from more workers than cores
            yield (setting := ladder[counts.index(workers)])
            if self._time(setting) * NOISE >= slower:
                break
            workers, slower = workers * 2, self._time(setting)
        yield choices.with_workers(0)
        place = -1
        while ladder and place != (place := ladder.index(min(ladder, key=self._time))):
            yield from ladder[max(0, place - 1) : place + 2]
        leaders = [self._ranked()[0], *sorted(ladder, key=self._time)[:1]]
        for leader in leaders:
            yield from choices.neighbours(leader)

    def _winner(self) -> Setting:
        own, fastest = self._choices.own, self._time(self._ranked()[0])
        near = [setting for setting in self._ranked() if self._time(setting) <= 1.03 * fastest]
        best = min(
            near, key=lambda s: (s.num_workers, sum(a != b for a, b in zip(s, own, strict=True)))
        )
        # One trial apiece says little, and must show a wider gap.
        margin = NOISE if min(len(self._times[own]), len(self._times[best])) > 1 else 1.25
        return best if min(self._times[own]) > margin * self._time(best) else own

    def _measure(self, setting: Setting) -> None:
        self._bar.set_description_str(f"trying num_workers={setting.num_workers}")
        try:
            with self._parts.untouched():  # a file opened here must not reach the next workers
                seconds = self._trials.epoch_seconds(setting, self._seconds / _TRIALS)
            self._times.setdefault(setting, []).append(seconds)
        except StepFailed:
            raise
        except Exception as error:
            if setting == self._choices.own:
                raise
            self._times[setting] = [math.inf]
            self._outcome.failures[setting] = type(error).__name__
        self._bar.update(min(self._seconds, time.perf_counter() - self._started) - self._bar.n)

    def _time_an_item(self, loader: DataLoader[Any]) -> None:
        if isinstance(loader.dataset, IterableDataset) or not loader.batch_size:
            return
        times = []
        with self._parts.untouched():
            for index in next(iter(loader.batch_sampler or []), [])[:3]:
                started = time.perf_counter()
                try:
                    loader.dataset[index]
                except Exception:  # it needs its `worker_init_fn`, or is read by the batch
                    return
                times.append(time.perf_counter() - started)
        self._trials.shorten(min(times, default=0.0))

    def _has_time(self, share: float) -> bool:
        return time.perf_counter() - self._started < share * self._seconds

    def _time(self, setting: Setting) -> float:
        return statistics.median_low(self._times.get(setting, [math.inf]))

    def _ranked(self) -> list[Setting]:
        return sorted(self._times, key=self._time)

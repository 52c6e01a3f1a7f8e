"""Applies each fix's own code to a sample of one loader's data, and times the result."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from nbgpu._adapters.registry import Loaders, view_of
from nbgpu._engine.epoch import workers_of
from nbgpu._errors import NbgpuError
from nbgpu._explain.costs import FeedCosts
from nbgpu._fixes.cache import cache
from nbgpu._fixes.preload import preloaded
from nbgpu._fixes.tune import SECONDS as TUNING_SECONDS
from nbgpu._fixes.tuning.search import search
from nbgpu._items.parts import Parts
from nbgpu._items.replica import Replica
from nbgpu._items.rng import Generators
from nbgpu._items.shrink.shrinker import useful_side
from nbgpu._items.source import Source
from nbgpu._items.workers import stop, with_settings
from nbgpu._machine.accelerator import is_cuda, synchronize
from nbgpu._record.lines import stages
from nbgpu._record.recording import seconds_in, total_seconds
from nbgpu._record.tried import Tried
from nbgpu._stores.cache.store import Cached
from nbgpu._stores.preload.filling import workers_for
from nbgpu._stores.preload.plan import Plan, PreloadOptions
from nbgpu._stores.preload.planning import plan_from, probed
from nbgpu._stores.preload.store import Preloaded
from nbgpu._stores.preload.windows.plan import WindowPlan
from nbgpu._trial.readers import readers_in

_FILL_SECONDS, _FILL_BYTES, _FILL_ITEMS = 0.4, 32e6, 2048  # what the sample may take
_FEW_ITEMS = 128  # for a cached function, which reads each of them twice
_SLOWER_START = 1.5  # the first batches' wait, over the mean
_WARM = 0.1  # of an item's time in the run: less, and only its first reading was slow
_PROBED_ITEMS = 3  # which the fix reads several times each
_SLOWEST_ITEM = 0.25  # seconds: even a sample of two would take too long
_BATCH_SECONDS = 0.15  # slower batches are tried in part, and their time is scaled up
_BATCHED_ON_CPU, _BATCHED_ON_GPU = 4, 40  # how much quicker batched steps are taken to be
_PASS_SECONDS, _PASS_BATCHES = 0.2, 48
_TIMING_SECONDS, _MOST_PASSES = 0.4, 20
_SEARCH_SECONDS = 2.0


class Rehearsal:
    """Tries one fix on a loader's replica. `run` fills in `tried`, or raises the fix's refusal."""

    def __init__(self, loader: Any, feed: FeedCosts, tried: Tried, device: torch.device) -> None:
        self._view, self._feed, self._tried, self._device = view_of(loader), feed, tried, device
        note = self._note = feed.recording.loaders[tried.loader]
        self._tally, self._length = note.training + note.validation, note.length or 0
        # What the recording says of the plain loader sets the size of everything here.
        served = self._tally.samples / max(1, self._tally.batches)
        self._batch_size = round(served) if self._view.joins_items else 1
        work = total_seconds(feed.working_sites) or feed.tally.fetch
        self._batch_seconds = work / max(1, feed.tally.batches)
        self._item_seconds = max(1e-6, self._batch_seconds / self._batch_size)
        self._item_bytes = max(1.0, (note.sample_bytes or 0) * served / self._batch_size)

    @property
    def takes_too_long(self) -> bool:
        return self._item_seconds > _SLOWEST_ITEM

    def run(self) -> Tried:
        ways: dict[str, Callable[[], Tried]] = {
            "preload": self._preload,
            "cache": self._cache,
            "cache_function": self._cache_function,
            "tune": self._tune,
        }
        if self._has_warmed_up():
            return replace(self._tried, refusal="Items are quick now.", is_warm=True)
        return ways[self._tried.fix]()

    def _has_warmed_up(self) -> bool:
        """Whether the dataset, or the system's file cache, has kept the items by itself."""
        in_items = seconds_in(self._feed.fetch_sites, stages.ITEM)
        if self._note.workers or in_items < self._feed.seconds / 2 or not self._began_slower():
            return False
        source, seconds = view_of(self._sample()).source(), []
        for index in range(min(len(source), 1 + _PROBED_ITEMS)):
            began = time.perf_counter()
            source.read(index)
            seconds.append(time.perf_counter() - began)
        return max(seconds[1:] or seconds) < _WARM * self._item_seconds

    def _began_slower(self) -> bool:
        points = [point for point in self._feed.recording.points if point.batches]
        waits = [point.wait / point.batches for point in points]
        return self._tally.passes > 1 and bool(waits) and waits[0] > _SLOWER_START * waits[-1]

    def _preload(self) -> Tried:
        sample, began = self._sample(), time.perf_counter()
        on_dataset = self._tried.on_dataset
        device = torch.device("cpu") if on_dataset else self._device
        plan = _plan(view_of(sample).source(), device, self._tried.shrink)
        # Scattered rows do not show that windows overlap, nor would their size scale.
        whole = _plan(self._view.source(), device) if WindowPlan.may_replace(plan) else plan
        windows = whole if isinstance(whole, WindowPlan) else None
        fixed = preloaded(Loaders(sample), [plan])
        plan.reader.can_be_checked = False  # a run counts those re-readings as loading
        applying, store = time.perf_counter() - began, view_of(fixed).feed.store
        try:
            reading = (windows or plan).item_seconds * self._length
            reading /= max(1, workers_for(plan.probe, reading))
            checking = plan.reader.rereading_seconds(self._length, plan.item_seconds)
            tried = replace(
                self._tried,
                nbytes=windows.stored_bytes if windows else self._scaled(plan.stored_bytes),
                on_gpu=is_cuda(plan.needs[0]),
                is_random=plan.reader.is_random,
                is_batched=plan.reader.is_random and not plan.by_item,
                useful_shrink=useful_side(plan.probe) if plan.reader.is_random else None,
                one_off_seconds=applying + reading + checking,
            )
            if on_dataset:
                fixed = with_settings(sample, dataset=fixed.dataset)
            elif tried.is_batched and self._scale > 1:  # a part of a batch would not scale
                assert isinstance(store, Preloaded)
                quicker = _BATCHED_ON_GPU if tried.on_gpu else _BATCHED_ON_CPU
                fixed = preloaded(Loaders(self._sample(quicker=quicker)), [store])
            return self._timed(fixed, tried)
        finally:
            assert store is not None
            store.release()

    def _cache(self) -> Tried:
        sample = self._sample()
        if self._tried.on_dataset:
            fixed = with_settings(sample, dataset=cache(sample.dataset))
        else:
            fixed = cache(sample)
        try:
            tried = self._timed(fixed, self._tried, fills=True)
            kept = view_of(fixed).feed.store or getattr(fixed.dataset, "_store", None)
            if not isinstance(kept, Cached):
                return replace(tried, nbytes=self._scaled(0), is_random=bool(self._note.random))
            records = kept.tiers.ram
            nbytes = self._scaled(records.nbytes * self._count / max(1, len(records)))
            return replace(tried, nbytes=nbytes, is_random=kept.is_random)
        finally:
            getattr(fixed, "release", getattr(fixed.dataset, "release", bool))()

    def _cache_function(self) -> Tried:
        sample = self._sample(few=True)
        for reader in readers_in(view_of(sample).source(), self._feed.fetch_sites):
            try:
                fixed = Replica(sample, reader.substitutes, private=False).root
                if nbytes := reader.cached.bytes_when_full(view_of(fixed).source(), self._length):
                    found = replace(self._tried, nbytes=nbytes, is_random=True)
                    found.function, found.edit = reader.name, reader.edit
                    return self._timed(fixed, found, fills=True)
            except NbgpuError:  # it draws, so one that it calls may do
                continue
            finally:
                reader.cached.release()
        raise NbgpuError("No function of the dataset's does only the fixed work.")

    def _tune(self) -> Tried:
        outcome = search(self._view, _SEARCH_SECONDS, None, None, device=self._device)
        if outcome.best == outcome.own:
            raise NbgpuError(outcome.note or "No other worker settings are faster.")
        batches = self._note.pass_batches or self._tally.batches / self._tally.passes
        return replace(
            self._tried,
            one_off_seconds=TUNING_SECONDS,
            batch_seconds=statistics.median_low(outcome.times[outcome.best]) / batches,
            workers=outcome.best.num_workers,
        )

    def _sample(self, *, few: bool = False, quicker: float = 1.0) -> Any:
        """The loader over a few rows, which it serves again and again for a short pass."""
        affordable = min(_FILL_SECONDS / self._item_seconds, _FILL_BYTES / self._item_bytes)
        count = min(affordable, _FILL_ITEMS, _PASS_BATCHES * self._batch_size)
        count = min(count / 2, _FEW_ITEMS) if few else count
        self._count = min(self._length, max(2, int(count)))
        # Work may be left for each item, and then a whole batch could outlast the trial.
        stays = self._batch_seconds if self._note.random or self._note.own_collate else 0.0
        stays /= quicker
        share = min(1.0, _BATCH_SECONDS / stays) if stays else 1.0
        size = min(self._batch_size, max(2, math.ceil(self._batch_size * share)))
        self._scale = self._batch_size / size
        batches = min(_PASS_BATCHES, _PASS_SECONDS * self._scale / (stays or 1e-9))
        batches = max(batches, 3 * max(1, self._note.workers))
        batches = max(1, min(int(batches), round(self._tally.batches / self._tally.passes)))
        draw = random.Random(0)
        rows = draw.sample(range(self._length), self._count)
        order = itertools.cycle(draw.sample(range(self._count), self._count))
        return self._view.on_sample(rows, [*itertools.islice(order, batches * size)], size)

    def _scaled(self, nbytes: float) -> float:
        """The whole data's size, from the sample's."""
        return self._note.stored_bytes or nbytes * self._length / self._count

    def _timed(self, fixed: Any, tried: Tried, *, fills: bool = False) -> Tried:
        """Times some passes. As in the run, the first ones pay for checks that later ones skip."""
        workers, starts, paces = workers_of(view_of(fixed)), list[float](), list[float]()
        generators = Generators(Parts(fixed), gpus=False)

        def one_pass() -> tuple[float, float]:
            generators.seed(0)  # the same draws, so that a cache which one pass fills always hits
            return _pass(fixed, workers)

        try:
            if fills:
                one_pass()
            deadline = time.perf_counter() + _TIMING_SECONDS
            passes = min(max(3, self._tally.passes), _MOST_PASSES)
            while len(starts) < passes and (not starts or time.perf_counter() < deadline):
                start, pace = one_pass()
                starts.append(start)
                paces.append(pace)
        finally:
            stop(getattr(fixed, "_iterator", None), persistent=True)
        starts += [min(starts[-3:])] * (self._tally.passes - len(starts))
        return replace(
            tried,
            start_seconds=statistics.fmean(starts),
            batch_seconds=statistics.median(paces) * self._scale,
            workers=workers,
        )


def _plan(source: Source, device: torch.device, shrink: int | None = None) -> Plan:
    probe = probed(source)
    probe.sample = probe.spread(_PROBED_ITEMS)
    return plan_from(probe, device, PreloadOptions(shrink=shrink))


def _pass(loader: Any, workers: int) -> tuple[float, float]:
    """The seconds in starting and ending one pass, and those for each batch."""
    began, marks = time.perf_counter(), list[float]()
    batches = iter(loader)
    try:
        marks += (time.perf_counter() - began for _ in batches)
    finally:
        stop(batches)
    synchronize()
    whole, first = time.perf_counter() - began, max(1, workers)
    # Workers deliver in rounds, so it is those after the first that show the pace.
    if len(marks) <= first:
        return 0.0, whole / max(1, len(marks))
    pace = (marks[-1] - marks[first - 1]) / (len(marks) - first)
    return max(0.0, whole - pace * len(marks)), pace

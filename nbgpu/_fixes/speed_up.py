"""`nbgpu.speed_up`."""

import os
import sys
import textwrap
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from nbgpu._adapters.registry import Loaders, is_loader
from nbgpu._adapters.torch_source import TorchSource
from nbgpu._errors import NbgpuError
from nbgpu._fixes.arguments import Batches
from nbgpu._fixes.cache import cached, cached_dataset
from nbgpu._fixes.choose import LABELS_MOVE_TOO, Fix, Situation, choose_fix
from nbgpu._fixes.prefetch import prefetch
from nbgpu._fixes.preload import kept_already, preloaded
from nbgpu._fixes.tune import tuned
from nbgpu._fixes.tuning.outcome import Outcome
from nbgpu._items.probe import Probe
from nbgpu._items.source import unwrap
from nbgpu._machine.accelerator import is_cuda
from nbgpu._machine.devices import resolve_device
from nbgpu._marks import IGNORED, marked
from nbgpu._stores.budget import CPU, budget_on, place_name
from nbgpu._stores.cache.options import DEFAULTS
from nbgpu._stores.preload.plan import KeepsRecordings, Plan, PreloadOptions
from nbgpu._stores.preload.planning import plan_from, probed
from nbgpu._stores.preload.store import Preloaded
from nbgpu._units import format_bytes

_TUNING_SECONDS = 4.0


@marked(IGNORED)
def speed_up(source: Batches) -> Batches:
    """Applies the best of `preload`, `cache`, `tune` and `prefetch` that keeps training the same.

    It prints what it did, why, and the code that does the same. The random streams and the
    dataset are left as they were.

    Args:
        source: A loader, or a group of loaders. A `Dataset` can only be cached.

    Returns:
        The same kind of thing as `source`, or `source` itself if nothing helps.
    """
    is_data = hasattr(type(source), "__iter__") or hasattr(type(source), "__getitem__")
    if not is_data or isinstance(source, str | bytes | os.PathLike):
        raise NbgpuError(
            f"nbgpu.speed_up takes a DataLoader, DataLoaders or a Dataset, not a "
            f"{type(source).__name__}. For a name or a path use nbgpu.load; for a Learner, pass "
            "learn.dls."
        )
    survey, result, code = _Survey(source), source, []
    name = _callers_name_for(source) or ("dls" if survey.loaders.is_group else "data")
    situation, notes = survey.situation, survey.notes
    while fix := choose_fix(situation):
        try:
            fixed, note = survey.apply(fix, result)
        except Exception as error:  # the data works as it is, or fails by itself in training
            fixed, note = result, _does_not_apply(fix, error)
        notes.append(note)
        if fixed is result:
            situation = replace(situation, ruled_out=situation.ruled_out | {fix})
        else:
            situation = replace(situation, applied=situation.applied | {fix})
            code.append(f"    {name} = nbgpu.{fix}({name}{survey.options.get(fix, '')})")
        result = fixed
    added = situation.applied - survey.situation.applied
    if added & {"preload", "prefetch"} and is_cuda(survey.device) and not survey.loaders.device:
        notes.append(LABELS_MOVE_TOO)
    ending = ["The same, written out:", *code] if code else [f"Nothing helps: {name} is unchanged."]
    print("\n".join([*notes, *ending]))
    return result


class _Survey:
    """Probes each loader once, for the choice of fixes and for the fixes themselves."""

    def __init__(self, source: object) -> None:
        self.loaders, self._is_loader = Loaders(source), is_loader(source)
        self.device, views = resolve_device(self.loaders.device), self.loaders.views
        self.notes: list[str] = []
        self.options: dict[Fix, str] = {}  # the code for any arguments that a fix was given
        self._probes: list[Probe] = []
        applied = frozenset(fix for view in views for fix in view.own_fixes)
        self._plans = self._planned()
        plans = [plan for plan in self._plans if isinstance(plan, Plan)]
        by_item = any(plan.by_item for plan in plans)
        items_matter = any(plan.spares_work for plan in plans)
        needs = Counter[torch.device]()
        for place, nbytes in (plan.needs for plan in plans):
            needs[place] += nbytes
        budgets = {place: budget_on(place) for place in {*needs, self.device, CPU}}
        place = max(needs, key=lambda p: needs[p] / max(1, budgets[p].room), default=self.device)
        self._place = place_name(place)
        helps = bool(self._plans) and (items_matter or (self._is_loader and not by_item))
        is_free = self._is_loader and not any(view.in_lockstep for view in views)
        is_stream = any(isinstance(view.dataset, IterableDataset) for view in views)
        self.situation = Situation(
            preloaded_bytes=needs[place] if helps else None,
            preload_room=budgets[place].room,
            cached_bytes=sum(plan.cached_bytes for plan in plans) if helps else None,
            ram_room=budgets[CPU].room,
            items_matter=items_matter,
            workers_wrong=is_free and not is_stream,  # trials will tell
            overlap_helps=is_free and is_cuda(self.device),
            applied=applied,
            # A dataset may yet go to a loader's workers, which cannot use the GPU.
            ruled_out=frozenset(() if self._is_loader else ["preload"]),
            by_item=by_item,
        )
        if plans and not helps:
            self.notes.append("The items are so quick to make that keeping them gains nothing.")
        elif needs[place] > budgets[place].room:
            self.notes.append(
                f"Too large to preload: about {format_bytes(needs[place])}, and {self._place} has "
                + budgets[place].account()
            )
        if any(isinstance(unwrap(plan.source.dataset)[0], KeepsRecordings) for plan in plans):
            self.notes.append("Recordings are kept in 16 bits, unless the clips have exact=True.")
        if not self._is_loader:
            self.notes.append("This is not a loader, so it can only be cached. Pass its loader.")

    def apply(self, fix: Fix, source: Any) -> tuple[Any, str]:
        """The source with one fix, or itself if that gains nothing, and what to say of it."""
        if fix == "tune":
            outcomes: list[Outcome] = []
            probes = self._probes if len(self._probes) == len(self.loaders.views) else []
            result = tuned(source, _TUNING_SECONDS, report=outcomes.append, probes=probes)
            tables = textwrap.indent("\n".join(map(str, outcomes)), "    ")
            draws = "" if result is source else " Augmentation may get other random numbers."
            return result, f"Tried worker settings.{draws}\n{tables}"
        if fix == "prefetch":
            return self._prefetched(source)
        facts, readers = self.situation, [p.reader for p in self._plans if isinstance(p, Plan)]
        fresh = " Augmentation stays fresh." if any(each.is_random for each in readers) else ""
        if fix == "cache":
            size, room = format_bytes(facts.cached_bytes or 0), format_bytes(facts.ram_room)
            why = f"items are slow to make, and take about {size} in RAM, which has room for {room}"
            if self._is_loader:
                result = cached(
                    self.loaders, DEFAULTS, readers if len(readers) == len(self._plans) else ()
                )
            else:
                result = cached_dataset(readers[0].source, DEFAULTS, readers[0])
            return result, f"Caching: {why}. Later epochs will be faster.{fresh}"
        size, room = format_bytes(facts.preloaded_bytes or 0), format_bytes(facts.preload_room)
        why = f"it takes about {size} in {self._place}, which has room for {room}"
        if not facts.preloaded_bytes:
            why = f"it is in {self._place} already, and is now served a batch at a time"
        return preloaded(self.loaders, self._plans), f"Preloaded the data: {why}.{fresh}"

    def _prefetched(self, source: Any) -> tuple[Any, str]:
        note = "Prefetching: each batch is copied to the GPU during a step."
        if not self._plans or any(isinstance(p, Plan) and p.reader.is_random for p in self._plans):
            with suppress(NbgpuError):
                result = prefetch(source, batch_augment=True)
                self.options["prefetch"] = ", batch_augment=True"
                return result, f"{note} Augmentation runs there too, with other random numbers."
        return prefetch(source), note

    def _planned(self) -> list[Plan | Preloaded]:
        views, plans = self.loaders.views, list[Plan | Preloaded]()
        if any(isinstance(view.feed.store, Preloaded) for view in views):
            self.notes.append("The data is preloaded already.")
            return []
        try:
            for view in views:
                dataset = view.dataset if self._is_loader else view.loader
                if (kept := kept_already(None, dataset, None, PreloadOptions())) is not None:
                    plans.append(kept)
                    continue
                self._probes.append(
                    probed(view.source() if self._is_loader else TorchSource(dataset))
                )
                plans.append(plan_from(self._probes[-1], self.device))
        except Exception as error:  # whatever cannot be probed may still be tuned
            self.notes.append(_does_not_apply("preload", error))
            return []
        return plans


def _does_not_apply(fix: str, error: Exception) -> str:
    """The note on a fix that failed. An error that is no refusal is named by its type."""
    kind = "" if isinstance(error, NbgpuError) else f"it failed with {type(error).__name__}: "
    return f"nbgpu.{fix} does not apply: {kind}{error}"


def _callers_name_for(source: object) -> str | None:
    variables = list(sys._getframe(2).f_locals.items())
    names = (name for name, value in variables if value is source and not name.startswith("_"))
    return next(names, None)

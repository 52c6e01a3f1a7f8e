"""`nbgpu.speed_up`."""

import os
import sys
import textwrap
from dataclasses import replace
from typing import Any

from nbgpu._errors import NbgpuError
from nbgpu._feed.cache import cache
from nbgpu._feed.choose import LABELS_MOVE_TOO, Fix, choose_fix
from nbgpu._feed.prefetch import prefetch
from nbgpu._feed.preload import preload
from nbgpu._feed.survey import Survey
from nbgpu._feed.tune import tuned
from nbgpu._feed.tune.outcome import Outcome
from nbgpu._feed.wrapping import is_fastai
from nbgpu._one_off import one_off
from nbgpu._units import format_bytes

_TUNING_SECONDS = 4.0


def speed_up(source: Any) -> Any:
    """Applies the best of `preload`, `cache`, `tune` and `prefetch` that keeps training the same.

    It prints what it did, why, and the code that does the same. The random streams and the
    dataset are left as they were.

    Args:
        source: A `DataLoader` or fastai `DataLoaders`. A `Dataset` can only be cached.

    Returns:
        The same kind of thing as `source`, or `source` itself if nothing helps.
    """
    is_data = hasattr(type(source), "__iter__") or hasattr(type(source), "__getitem__")
    if not is_data or isinstance(source, str | bytes | os.PathLike):
        raise NbgpuError(
            f"nbgpu.speed_up takes a DataLoader, fastai DataLoaders or a Dataset, not a "
            f"{type(source).__name__}. For a name or a path use nbgpu.load; for a Learner, pass "
            "learn.dls."
        )
    name, result = _callers_name_for(source), source
    with one_off():
        survey = Survey(source)
    situation, notes, code = survey.situation, survey.notes, []
    while fix := choose_fix(situation):
        try:
            fixed, note = _apply(fix, result, survey)
        except Exception as error:  # the data works as it is, or fails by itself in training
            fixed, note = result, f"nbgpu.{fix} does not apply: {error}"
        notes.append(note)
        if fixed is result:
            situation = replace(situation, ruled_out=situation.ruled_out | {fix})
        else:
            situation = replace(situation, applied=situation.applied | {fix})
            code.append(f"    {name} = nbgpu.{fix}({name})")
        result = fixed
    added = situation.applied - survey.situation.applied
    if survey.moves_batches and added & {"preload", "prefetch"}:
        notes.append(LABELS_MOVE_TOO)
    ending = ["The same, written out:", *code] if code else [f"Nothing helps: {name} is unchanged."]
    print("\n".join([*notes, *ending]))
    return result


def _apply(fix: Fix, source: Any, survey: Survey) -> tuple[Any, str]:
    """The source with one fix, or itself if that gains nothing, and what to say of it."""
    if fix == "tune":
        outcomes: list[Outcome] = []
        result = tuned(source, _TUNING_SECONDS, report=outcomes.append)
        tables = textwrap.indent("\n".join(map(str, outcomes)), "    ")
        draws = "" if result is source else " Shuffles and augmentation may get other draws."
        return result, f"Tried worker settings.{draws}\n{tables}"
    if fix == "prefetch":
        return prefetch(source), "Prefetching: each batch is copied to the GPU during a step."
    situation = survey.situation
    fresh = " Augmentation stays fresh." if survey.is_random else ""
    if fix == "cache":
        size, room = format_bytes(situation.cached_bytes or 0), format_bytes(situation.ram_room)
        why = f"items are slow to make, and take about {size} in RAM, which has room for {room}"
        return cache(source), f"Caching: {why}. Epochs after the first gain.{fresh}"
    size, room = format_bytes(situation.preloaded_bytes or 0), format_bytes(situation.preload_room)
    why = f"it takes about {size} in {survey.place}, which has room for {room}"
    if not situation.preloaded_bytes:
        why = f"it is in {survey.place} already, and is now served a batch at a time"
    return preload(source), f"Preloaded the data: {why}.{fresh}"


def _callers_name_for(source: Any) -> str:
    variables = list(sys._getframe(2).f_locals.items())
    names = (name for name, value in variables if value is source and not name.startswith("_"))
    return next(names, "dls" if is_fastai(source) else "data")

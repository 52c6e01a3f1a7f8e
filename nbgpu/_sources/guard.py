"""The guard against frozen augmentation: what of an item may be kept, and what must stay fresh."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from nbgpu._errors import NbgpuError
from nbgpu._sources import pipelines
from nbgpu._sources.blame import random_line
from nbgpu._sources.deferring import DeferringSplit
from nbgpu._sources.pausing import PausingSplit
from nbgpu._sources.probe import SAMPLE_SIZE, Probe, Reader
from nbgpu._sources.source import Source

REREADS = 200  # shows a hidden draw that changes 1 item in 100, nineteen times out of twenty
REREAD_SECONDS = 1.0


class Split(Protocol):
    """`rest(fixed(index))` is the item. `fixed` draws nothing, so its result may be kept."""

    def fixed(self, index: int) -> Any: ...

    def rest(self, saved: Any) -> Any: ...

    def saves_work(self, index: int) -> bool: ...


def find_split(
    probe: Probe, keep: Callable[[Any], Any], saves_time: Callable[[Split], bool] = lambda _: False
) -> Split | None:
    """A split that equals the source on the probe's sample; None if nothing there is random.

    `keep` takes a value through the caller's storage and back. Call this inside
    `probe.quietly()`. The caller must see to it that no other item's fixed part draws either.
    `saves_time` may vouch for a split whose fixed part seems only to look things up.
    """
    random = [index for index in probe.sample if probe.draws(index)]
    for index in probe.sample:
        if not probe.agrees(index, probe.source.read):
            raise refusal(probe, index, "differs between readings, even under equal seeds")
    if not random:
        return None
    starts = first_random_steps(probe)
    for kind, skipped in ((DeferringSplit, starts), (PausingSplit, starts), (PausingSplit, {})):
        try:
            split: Split = kind(probe, skipped)
            if _holds(probe, split, keep) and (split.saves_work(random[0]) or saves_time(split)):
                return split
        except Exception:  # the source read well just now, so it is this split that fails
            continue
    raise refusal(probe, random[0], "draws random numbers")


def finished(split: Split, saved: Any, source: Source, index: int, *, opens_lazily: bool) -> Any:
    """An item, from its fixed part. `opens_lazily` says that reading sets things in the dataset."""
    try:
        return split.rest(saved)
    except Exception:
        if not opens_lazily:
            raise
    # The rest may need a file that the fixed part opens, once in each process.
    return source.read(index)


def check_by_rereading(probe: Probe, served: Reader) -> None:
    """Compares what was kept with a new reading, for randomness that no generator shows."""
    for index in probe.sample if probe.parts.bookkeeping else ():
        probe.read(index)  # so that files which are opened on first use are open
    deadline = time.perf_counter() + REREAD_SECONDS
    indices = itertools.islice(itertools.cycle(probe.spread(REREADS)), REREADS)
    for count, index in enumerate(indices):
        if count >= 2 * SAMPLE_SIZE and time.perf_counter() > deadline:
            break
        if not probe.agrees(index, served, seed=count):
            raise refusal(probe, index, "differs between readings")


def refusal(probe: Probe, index: int, symptom: str) -> NbgpuError:
    name = type(probe.source.dataset).__name__
    where = random_line(probe, index) or f"{name}.__getitem__"
    return NbgpuError(
        f"Item {index} of this {name} {symptom}, in\n\n    {where}\n\n"
        "No fixed work before that point could be split off and kept, and keeping whole items "
        "would freeze the augmentation. Ways out:\n"
        "  - put the fixed part (reading, decoding) in a function, and wrap that in nbgpu.cache\n"
        "  - take the random step out of the dataset, and pass it as batch_transform=\n"
        "  - pass freeze=True to keep one draw of each item for every epoch"
    )


def _holds(probe: Probe, split: Split, keep: Callable[[Any], Any]) -> bool:
    before = probe.streams.mark()
    saved = {index: keep(split.fixed(index)) for index in probe.sample}
    return probe.streams.mark() == before and all(
        probe.agrees(index, lambda index: split.rest(saved[index]), seed)
        for seed, index in enumerate(probe.sample)
    )


def first_random_steps(probe: Probe) -> dict[int, int]:
    """For each pipeline that drew while the sample was read, by id, its first step to do so."""
    starts: dict[int, int] = {}

    def watched(key: int, place: int, step: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = probe.streams.mark()
        result = step(*args, **kwargs)
        if probe.streams.mark() != before:
            starts[key] = min(place, starts.get(key, place))
        return result

    changes: list[tuple[Any, list[Callable[..., Any]]]] = [
        (part, [partial(watched, id(part), *step) for step in enumerate(pipelines.steps(part))])
        for part in probe.parts
        if pipelines.is_pipeline(part)
    ]
    with pipelines.steps_replaced(changes):
        for index in probe.sample:
            probe.read(index)
    return starts

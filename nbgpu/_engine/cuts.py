"""Finding the step of a dataset's pipelines at which workers stop, and the device takes over."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nbgpu._augment.declining import NotBatched
from nbgpu._batches import bytes_in, flatten
from nbgpu._items import pipelines
from nbgpu._items.packing import Packer, decoded
from nbgpu._items.parts import Parts, StandIn, package
from nbgpu._items.probe import Probe
from nbgpu._items.reader import REWINDS
from nbgpu._items.source import Collate, Item, Source
from nbgpu._items.split.advancing import advanced
from nbgpu._items.split.base import Split
from nbgpu._items.split.deferring import Deferred, DeferringSplit, first_random_steps
from nbgpu._items.split.tracing import TracingSplit
from nbgpu._stores.batched.handover import Handover
from nbgpu._stores.batched.rest import ensure_known_library

# With these, code gives an image and its mask the same draws, which batches would not.
_RESEEDS = {"manual_seed", "seed", "set_random_seed", *REWINDS}
_NO_PIPELINE = "the dataset has no Compose whose result goes straight into the item"
_UNEVEN = "the images differ in size or in channels"


class Cut(NamedTuple):
    """Where workers stop in the pipelines, and how they hand over."""

    handover: Handover
    step: int  # the first that is batched; 0 if workers run none beyond the fixed part
    obstacle: str  # a clause on the unknown step that keeps it from being earlier, if any
    draws_before: bool


class Postponing(NamedTuple):
    """A way to read items with some pipelines left to run."""

    kind: type[DeferringSplit]
    pipelines: list[pipelines.Pipeline]

    def split(self, source: Source) -> Split:
        return self.kind(source, dict.fromkeys(map(id, self.pipelines), 0), Parts(source).by_id)


def postponing(probe: Probe) -> tuple[Postponing, Split]:
    """A way to put off the pipelines of items that are not kept, and its split on the replica.

    Such items may draw at any point.
    """
    if any(isinstance(part, StandIn) and part._is_random for part in probe.parts):
        raise NotBatched("its dataset is cached or preloaded; apply that fix to the loader instead")
    if names := _RESEEDS & probe.fingerprint.names:
        raise NotBatched(f"the dataset calls {min(names)}, which has no effect on batched steps")
    copies = [probe.replica.to_copies[id(p)] for p in probe.parts if pipelines.is_pipeline(p)]
    copies, starts = [p for p in copies if package(p) != "fasttransform"], first_random_steps(probe)
    chosen = [p for p in copies if id(p) in starts] or copies
    for kind in (DeferringSplit, TracingSplit) if chosen else ():
        if _gives_the_items(probe, split := Postponing(kind, chosen).split(probe.copy)):
            return Postponing(kind, [probe.replica.to_originals[id(p)] for p in chosen]), split
    raise NotBatched(_NO_PIPELINE)


def earliest_cut(probe: Probe, split: Split, stack: Collate, *, advances: bool) -> Cut:
    """Where the images have one size, and the rest is batched. Raises `NotBatched`.

    Unless it `advances`, only the end of the split's fixed part will do.
    """
    if probe.source.workers and probe.differs_in_workers():
        raise NotBatched("the items depend on the worker that makes them")
    ours, theirs = Packer(probe.replica.to_copies), Packer(probe.replica.to_originals)
    sample = [ours.copy(decoded(probe.read(index, split.fixed))) for index in probe.sample]
    if not (waiting := _waiting(sample[0]) if sample else []):
        raise NotBatched(_NO_PIPELINE)
    ensure_known_library(sample[0])
    items, first = [*map(probe.read, probe.sample[:2])], min(leaf.start for leaf in waiting)
    composed = [
        leaf.pipeline for leaf in waiting if advances and pipelines.is_pipeline(leaf.pipeline)
    ]
    obstacle, why = "", "no step would be any faster on batches"
    for step in [0, *range(first + 1, max((len(pipelines.steps(p)) for p in composed), default=0))]:
        sample = [advanced(fixed, step) for fixed in sample]
        sizes = {tuple(np.shape(leaf.value)[:3] for leaf in _waiting(fixed)) for fixed in sample}
        if len(sizes) > 1:
            why = _UNEVEN if advances else f"{_UNEVEN} before them (nbgpu.preload takes any sizes)"
            continue
        try:
            handover = Handover([*map(theirs.copy, sample)], items, stack)
        except NotBatched as unknown:
            obstacle = str(unknown)
            continue
        saved = bytes_in(items[0]) - bytes_in(handover.example)
        # Large photos go on to their crop. Floats that are only normalized gain nothing.
        if saved > 0 or ((saved == 0 or not advances) and _draws_after(probe, split, sample[0])):
            return Cut(handover, step, obstacle, _draws_before(probe, split, step))
    raise NotBatched(obstacle or why)


def _waiting(fixed: Item) -> list[Deferred]:
    return [leaf for leaf in flatten(fixed)[0] if isinstance(leaf, Deferred)]


def _draws_before(probe: Probe, split: Split, step: int) -> bool:
    ours = Packer(probe.replica.to_copies)
    return any(
        probe.draws(index, lambda index: advanced(ours.copy(split.fixed(index)), step))
        for index in probe.sample[:3]
    )


def _draws_after(probe: Probe, split: Split, fixed: Item) -> bool:
    return probe.draws(0, lambda _: split.rest(Packer(probe.replica.to_copies).copy(fixed)))


def _gives_the_items(probe: Probe, split: Split) -> bool:
    with suppress(Exception):  # the source reads well, so the split is at fault
        return all(probe.agrees(i, lambda i: split.rest(split.fixed(i))) for i in probe.sample)
    return False

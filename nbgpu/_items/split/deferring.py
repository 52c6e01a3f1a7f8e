"""Splits a reading whose only random work is a pipeline whose result goes straight into the item.

That needs no source code, and leaves a list of steps, which a device can run for a whole batch.
"""

from functools import cached_property, partial
from typing import Any, Self

from nbgpu._batches import map_leaves
from nbgpu._items import pipelines
from nbgpu._items.parts import Parts
from nbgpu._items.pipelines import Call, Pipeline
from nbgpu._items.probe import Probe
from nbgpu._items.replica import Replica
from nbgpu._items.source import Item, Source
from nbgpu._items.split.base import Versions


class Deferred:
    """Stands for a pipeline's result. Code that uses it fails, and rules this split out."""

    __slots__ = ("pipeline", "start", "value")

    def __init__(self, pipeline: Pipeline, start: int, value: Any) -> None:
        self.pipeline, self.start, self.value = pipeline, start, value

    def finish(self) -> Any:
        if pipelines.takes_keywords(self.pipeline):
            call = Call((), {"image": self.value})
            return pipelines.run_from(self.pipeline, self.start, call)["image"]
        return pipelines.run_from(self.pipeline, self.start, Call((self.value,), {}))


class DeferringSplit:
    """Reads a replica in which each pipeline stops at its first random step.

    `starts` gives that step by the pipeline's id. A `Deferred` always holds the user's own
    pipeline, which `originals` gives for a replica's.
    """

    def __init__(self, source: Source, starts: dict[int, int], originals: Versions) -> None:
        self._source, self._starts = source, starts
        self._originals = {key: originals[key] for key in starts if key in originals}

    def fixed(self, index: int) -> Item:
        try:
            return self._replica.root.read(index)
        finally:
            self._replica.write_back()

    def rest(self, kept: Item) -> Item:
        return map_leaves(lambda leaf: leaf.finish() if isinstance(leaf, Deferred) else leaf, kept)

    def saves_work(self, index: int) -> bool:
        return True

    def on(self, source: Source, versions: Versions) -> Self:
        originals = {id(versions.get(key, part)): part for key, part in self._originals.items()}
        starts = {id(versions.get(k, self._originals[k])): n for k, n in self._starts.items()}
        return type(self)(source, starts, originals)

    @cached_property
    def _replica(self) -> Replica[Source]:
        parts, shortened = Parts(self._source), {}
        for key in self._starts.keys() & parts.by_id.keys():
            pipeline, start = parts.by_id[key], self._starts[key]
            last = partial(_defer, self._originals[key], start)
            shortened[key] = pipelines.with_steps(
                pipeline, [*pipelines.steps(pipeline)[:start], last]
            )
        return Replica(self._source, shortened, private=False, parts=parts)


def first_random_steps(probe: Probe) -> dict[int, int]:
    """The first step that draws on the sample, by the id of each of a replica's pipelines."""
    starts: dict[int, int] = {}

    def watched(key: int, place: int, step: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = probe.generators.mark()
        result = step(*args, **kwargs)
        if probe.generators.mark() != before:
            starts[key] = min(place, starts.get(key, place))
        return result

    copies = (probe.replica.to_copies[id(p)] for p in probe.parts if pipelines.is_pipeline(p))
    own = [pipeline for pipeline in copies if id(pipeline) not in probe.parts.by_id]
    attributes = [dict(vars(pipeline)) for pipeline in own]
    for pipeline in own:
        steps = [partial(watched, id(pipeline), *s) for s in enumerate(pipelines.steps(pipeline))]
        vars(pipeline).update(vars(pipelines.with_steps(pipeline, steps)))
    for index in probe.sample:
        probe.read(index)
    for pipeline, before in zip(own, attributes, strict=True):
        vars(pipeline).update(before)
    return starts


def _defer(pipeline: Pipeline, start: int, /, *args: Any, **kwargs: Any) -> Any:
    by_name = pipelines.takes_keywords(pipeline)
    (value,) = kwargs.values() if by_name else args  # fails for an image with masks or boxes
    deferred = Deferred(pipeline, start, value)
    return {"image": deferred} if by_name else deferred

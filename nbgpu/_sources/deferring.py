"""Splits a reading whose only random work is a pipeline whose result goes straight into the item.

That needs no source code, and leaves a list of steps, which a device can run for a whole batch.
"""

from functools import partial
from typing import Any

from nbgpu._batches import map_leaves
from nbgpu._sources import pipelines
from nbgpu._sources.pipelines import Call
from nbgpu._sources.probe import Probe


class Deferred:
    """Stands for a pipeline's result. Code that uses it fails, and rules this split out."""

    __slots__ = ("pipeline", "start", "value")

    def __init__(self, pipeline: Any, start: int, value: Any) -> None:
        self.pipeline, self.start, self.value = pipeline, start, value

    def finish(self) -> Any:
        if pipelines.takes_keywords(self.pipeline):
            call = Call((), {"image": self.value})
            return pipelines.run_from(self.pipeline, self.start, call)["image"]
        return pipelines.run_from(self.pipeline, self.start, Call((self.value,), {}))


class DeferringSplit:
    """`starts` maps the id of a pipeline to its first random step."""

    def __init__(self, probe: Probe, starts: dict[int, int]) -> None:
        self._read = probe.source.read
        self._changes = []
        for key, start in starts.items():
            pipeline = probe.parts.by_id[key]
            steps = [*pipelines.steps(pipeline)[:start], partial(_defer, pipeline, start)]
            self._changes.append((pipeline, steps))

    def fixed(self, index: int) -> Any:
        with pipelines.steps_replaced(self._changes):
            return self._read(index)

    def rest(self, saved: Any) -> Any:
        return map_leaves(lambda leaf: leaf.finish() if isinstance(leaf, Deferred) else leaf, saved)

    def saves_work(self, index: int) -> bool:
        return True


def _defer(pipeline: Any, start: int, /, *args: Any, **kwargs: Any) -> Any:
    by_name = pipelines.takes_keywords(pipeline)
    (value,) = kwargs.values() if by_name else args  # fails for an image with masks or boxes
    deferred = Deferred(pipeline, start, value)
    return {"image": deferred} if by_name else deferred

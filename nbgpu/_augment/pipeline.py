"""The random end of one of the user's pipelines, for whole batches."""

import time
from typing import Any

import torch

from nbgpu._augment.chunks import in_chunks
from nbgpu._augment.declining import NotBatched
from nbgpu._augment.images import Images
from nbgpu._augment.policies.choices import Chain
from nbgpu._augment.recognising import Example, UnknownStep, recognise, run
from nbgpu._augment.values import Value, arranged_like, as_planes
from nbgpu._items import pipelines
from nbgpu._items.ownership import is_users_class
from nbgpu._items.pipelines import Pipeline
from nbgpu._items.replica import Replica
from nbgpu._items.rng import Generators
from nbgpu._units import format_seconds

_TIMINGS, _TIMING_SECONDS = 16, 0.05


class Augmentation:
    """A pipeline's steps from `start` on, with the settings that they have now.

    Raises `NotBatched` unless each has a batched version. The user's objects and random state are
    left as they were.
    """

    def __init__(self, pipeline: Pipeline, start: int, example: Example) -> None:
        self._example, self._by_name = example, pipelines.takes_keywords(pipeline)
        self._steps = pipelines.steps(Replica(pipeline).root)[start:]
        with Generators(gpus=False).preserved():
            try:
                self._chain, after = recognise(self._steps, example)
            except UnknownStep as unknown:
                raise NotBatched(self._blame(unknown)) from None
        if after.sizes_differ:
            raise NotBatched("no step gives the images one size, as Resize or a crop would")
        self.result: Value = after.value
        self.nbytes = as_planes(example.value).nbytes + as_planes(self.result).nbytes  # in and out
        self.is_cheap = self._chain.is_cheap
        self.sizes_differ = example.sizes_differ
        steps = self._chain.steps
        stops = [n + 1 for n, step in enumerate(steps) if step.evens_sizes or not step.is_cheap]
        stop = max(stops, default=0)
        self._costly, self._finishing = Chain(steps[:stop]), Chain(steps[stop:])

    def __call__(self, images: Images) -> Images:
        values = max((step.chunk_values for step in self._costly.steps), default=0)
        size = max(1, values // as_planes(self.result).numel())
        if self.is_cheap or images.device.type != "cpu" or len(images) <= size:
            return self._chain(images)
        return self._finishing(in_chunks(self._costly, images, size))

    def arranged(self, images: Images) -> torch.Tensor:
        """The pixels, as collating the user's own results would give them."""
        return arranged_like(images.pixels, self.result).contiguous()

    def own_seconds(self) -> float:
        """What the user's own steps take for an image."""
        return sum(self._seconds_of_each())

    def _seconds_of_each(self) -> list[float]:
        totals, count = [0.0] * len(self._steps), 0
        with Generators(gpus=False).preserved():
            self._timed(totals.copy())  # a first call is slow
            while count < _TIMINGS and (count < 2 or sum(totals) < _TIMING_SECONDS):
                self._timed(totals)
                count += 1
        return [total / count for total in totals]

    def _timed(self, totals: list[float]) -> None:
        value = self._example.value
        for number, step in enumerate(self._steps):
            started = time.perf_counter()
            value = run(step, value, by_name=self._by_name)
            totals[number] += time.perf_counter() - started

    def _blame(self, unknown: UnknownStep) -> str:
        seconds = self._seconds_of_each()
        place = next(n for n, step in enumerate(self._steps) if _holds(step, unknown.step))
        name, outer = _name(unknown.step), self._steps[place]
        owner = "your " if is_users_class(type(unknown.step)) else ""
        payer = "it" if outer is unknown.step else f"its {_name(outer)}"
        return (
            f"{owner}{name} {unknown.why}; {payer} takes {format_seconds(seconds[place])} of their "
            f"{format_seconds(sum(seconds))} an image"
        )


def _holds(step: Any, inner: object) -> bool:
    parts = step if isinstance(step, torch.nn.Sequential) else getattr(step, "transforms", ())
    return step is inner or any(_holds(each, inner) for each in parts)


def _name(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)

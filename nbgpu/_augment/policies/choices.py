"""Steps that run other steps on some of the images."""

from collections.abc import Sequence

import numpy as np

from nbgpu._augment import draws
from nbgpu._augment.draws import Array
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step


class Chain(Step):
    """Runs steps in turn, fused where they can be."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps: list[Step] = []
        for step in (s for each in steps for s in (each.steps if type(each) is Chain else [each])):
            if self.steps and (fused := self.steps[-1].fused(step)):
                self.steps[-1] = fused
            else:
                self.steps.append(step)
        self.is_random = any(step.is_random for step in self.steps)
        self.is_cheap = all(step.is_cheap for step in self.steps)
        evening = next((n for n, step in enumerate(self.steps) if step.evens_sizes), None)
        self.evens_sizes = evening is not None
        uneven = self.steps if evening is None else self.steps[: evening + 1]
        self.takes_any_sizes = all(step.takes_any_sizes for step in uneven)

    def __call__(self, images: Images) -> Images:
        for step in self.steps:
            images = step(images)
        return images


class Sometimes(Step):
    """Runs a step, which keeps sizes and dtypes, on each image with probability `p`."""

    def __init__(self, step: Step, p: float) -> None:
        self.step, self.p, self.takes_any_sizes = step, p, _keep_any_sizes([step])

    def __call__(self, images: Images) -> Images:
        return on_some(self.step, images, draws.chance(self.p, len(images)))


class OneOf(Step):
    """Runs one of several such steps on each image."""

    def __init__(self, steps: Sequence[Step], weights: Sequence[float]) -> None:
        self.steps, self.weights = steps, list(weights)
        self.takes_any_sizes = _keep_any_sizes(steps)

    def __call__(self, images: Images) -> Images:
        chosen = draws.choice(self.weights, len(images))
        for number, step in enumerate(self.steps):
            images = on_some(step, images, chosen == number)
        return images


class SomeOf(Step):
    """Runs `count` of several such steps on each image, in the order of their list."""

    def __init__(self, steps: Sequence[Step], count: int) -> None:
        self.steps, self.count = steps, count
        self.takes_any_sizes = _keep_any_sizes(steps)

    def __call__(self, images: Images) -> Images:
        ranks = draws.uniform(0, 1, (len(self.steps), len(images))).argsort(0)
        for step, rank in zip(self.steps, ranks, strict=True):
            images = on_some(step, images, rank < self.count)
        return images


def on_some(step: Step, images: Images, is_chosen: Array) -> Images:
    if is_chosen.all():
        return step(images)
    rows = np.flatnonzero(is_chosen)
    return images.replaced(rows, step(images.select(rows))) if len(rows) else images


def _keep_any_sizes(steps: Sequence[Step]) -> bool:
    return all(step.takes_any_sizes and not step.evens_sizes for step in steps)

"""Steps that run other steps on some of the images."""

import numpy as np

from nbgpu._augment import draws
from nbgpu._augment.draws import Array
from nbgpu._augment.images import Images
from nbgpu._augment.step import Step


class Sometimes(Step):
    """Runs a step, which keeps sizes and dtypes, on each image with probability `p`."""

    def __init__(self, step: Step, p: float) -> None:
        self.step, self.p = step, p

    def __call__(self, images: Images) -> Images:
        return on_some(self.step, images, draws.chance(self.p, len(images)))


def on_some(step: Step, images: Images, is_chosen: Array) -> Images:
    if is_chosen.all():
        return step(images)
    rows = np.flatnonzero(is_chosen)
    return images.replaced(rows, step(images.select(rows))) if len(rows) else images

"""RandAugment, AutoAugment and their kin: layers of operations, drawn for each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.colour.blends import Arithmetic
from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.warping import Sampling
from nbgpu._augment.images import Images
from nbgpu._augment.policies.curves import Autocontrast
from nbgpu._augment.policies.operations import Op, run_layers
from nbgpu._augment.step import Step


@dataclass
class Policy(Step):
    """Picks one of its entries for each layer of each image. An entry runs by its own chance."""

    ops: Array
    chances: Array
    pick: Callable[[int], Array]  # entries, (layers, B)
    draw_amounts: Callable[[Array, int, int], Array]  # of these entries, at a height and width
    arithmetic: Arithmetic
    samplings: Sequence[Sampling] = ()
    autocontrast: Autocontrast = field(default_factory=Autocontrast)
    has_own_chance = True
    chunk_values = 5_000_000  # each operation gets only a few of the images

    def __call__(self, images: Images) -> Images:
        ops, amounts = self.draw(len(images), *images.sizes[0].tolist())
        return images.with_pixels(self.apply(Images(images.layers[0]), ops, amounts))

    def apply(self, images: Images, ops: Array, amounts: Array) -> torch.Tensor:
        return run_layers(images, ops, amounts, self.arithmetic, self.samplings, self.autocontrast)

    def draw(self, count: int, height: int, width: int) -> tuple[Array, Array]:
        entries = self.pick(count)
        runs = draws.chance(self.chances[entries], entries.shape)
        ops = np.where(runs, self.ops[entries], Op.IDENTITY)
        return ops, self.draw_amounts(entries, height, width)


def any_entries(count: int, entries: int, layers: int) -> Array:
    return draws.integers(0, entries, (layers, count))


def sub_policy(count: int, runs: int, layers: int) -> Array:
    """AutoAugment's sub-policies, which are runs of consecutive entries."""
    return np.asarray(draws.integers(0, runs, count) * layers + np.arange(layers)[:, None])

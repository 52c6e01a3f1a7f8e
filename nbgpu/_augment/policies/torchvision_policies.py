"""Reading torchvision's TrivialAugmentWide, RandAugment and AutoAugment."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.colour.blends import Arithmetic
from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.warping import Sampling
from nbgpu._augment.policies.operations import Op
from nbgpu._augment.policies.policy import Policy, any_entries, sub_policy
from nbgpu._augment.step import library_of

_OPS = {op.name.replace("_", ""): op for op in Op} | {"COLOR": Op.COLOUR, "INVERT": Op.SOLARIZE}
_AUTO_AUGMENT_BINS = 10
Entry = tuple[str, float, int | None]  # an operation, its chance, and its bin of magnitudes


def read(step: Any, arithmetic: Arithmetic, sampling: Sampling) -> Policy | None:
    entries: list[Entry]
    if type(step).__name__ == "AutoAugment":
        runs = step._policies if library_of(step) == "v2" else step.policies
        if {len(run) for run in runs} != {2}:
            return None
        bins, entries = _AUTO_AUGMENT_BINS, [entry for run in runs for entry in run]
        pick = partial(sub_policy, runs=len(runs), layers=2)
    else:
        is_trivial = type(step).__name__ == "TrivialAugmentWide"
        bins, fixed = step.num_magnitude_bins, None if is_trivial else step.magnitude
        entries = [(name, 1, fixed) for name in _space(step, bins, 1, 1)]
        pick = partial(any_entries, entries=len(entries), layers=1 if is_trivial else step.num_ops)
    if not all(name.upper() in _OPS for name, _, _ in entries):
        return None
    ops, chances = zip(*((_OPS[name.upper()], p) for name, p, _ in entries), strict=True)
    amounts = _Amounts(copy.deepcopy(step), bins, entries)
    return Policy(np.array(ops), np.array(chances), pick, amounts, arithmetic, [sampling])


class _Amounts:
    """Draws from the step's own magnitudes: each sign, and each bin unless the entry names one."""

    def __init__(self, step: Any, bins: int, entries: list[Entry]) -> None:
        self._step, self._bins, self._entries = step, bins, entries
        self._tables: dict[tuple[int, int], Array] = {}

    def __call__(self, entries: Array, height: int, width: int) -> Array:
        if (height, width) not in self._tables:
            space = _space(self._step, self._bins, height, width)
            rows = [self._row(name, fixed, *space[name]) for name, _, fixed in self._entries]
            self._tables[height, width] = np.array(rows)
        variants = draws.integers(0, 2 * self._bins, entries.shape)
        return np.asarray(self._tables[height, width][entries, variants])

    def _row(self, name: str, fixed: int | None, bins: Any, is_signed: bool) -> Array:
        sizes = np.resize(0.0 if bins is None else bins.double().numpy(), self._bins)
        sizes = sizes if fixed is None else np.full_like(sizes, sizes[fixed])
        amounts: Array = np.concatenate([sizes, -sizes if is_signed else sizes])
        match _OPS[name.upper()]:
            case Op.TRANSLATE_X | Op.TRANSLATE_Y:
                amounts = np.trunc(amounts)
            case Op.BRIGHTNESS | Op.COLOUR | Op.CONTRAST | Op.SHARPNESS:
                amounts += 1
            case Op.SOLARIZE if library_of(self._step) == "v2":
                amounts *= 255
        return amounts


def _space(step: Any, bins: int, height: int, width: int) -> dict[str, tuple[Any, bool]]:
    """Each operation's magnitudes, and whether they take a sign."""
    with torch.device("cpu"):
        if library_of(step) == "v2":
            space = step._AUGMENTATION_SPACE.items()
            return {name: (f(bins, height, width), is_signed) for name, (f, is_signed) in space}
        size = [] if type(step).__name__ == "TrivialAugmentWide" else [(height, width)]
        return dict(step._augmentation_space(bins, *size))

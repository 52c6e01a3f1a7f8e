"""Reading timm's RandAugment and AutoAugment."""

import math
import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nbgpu._augment import draws
from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.recognising import INTERPOLATIONS
from nbgpu._augment.geometry.warping import Sampling
from nbgpu._augment.policies.operations import Op
from nbgpu._augment.policies.policy import Policy, any_entries, sub_policy

_FULL_LEVEL = 10


class _Rule(NamedTuple):
    """How an operation's amount follows from its level: `start`, plus `reach` at the full level."""

    op: Op
    start: float = 0
    reach: float = 0
    is_signed: bool = False
    is_whole: bool = False
    least: float = -math.inf
    most: float = math.inf
    is_relative: bool = False  # to the image's side


def _rules(settings: dict[str, Any]) -> dict[str, _Rule]:
    pixels, share = settings.get("translate_const", 0), settings.get("translate_pct", 0.45)
    rules = {
        "AutoContrast": _Rule(Op.AUTOCONTRAST),
        "Equalize": _Rule(Op.EQUALIZE),
        "Invert": _Rule(Op.SOLARIZE),
        "Posterize": _Rule(Op.POSTERIZE, 0, 4, is_whole=True, most=8),
        "PosterizeIncreasing": _Rule(Op.POSTERIZE, 4, -4, is_whole=True, least=0),
        "PosterizeOriginal": _Rule(Op.POSTERIZE, 4, 4, is_whole=True, most=8),
        "Solarize": _Rule(Op.SOLARIZE, 0, 256, is_whole=True, most=256),
        "SolarizeIncreasing": _Rule(Op.SOLARIZE, 256, -256, is_whole=True, least=0),
        "SolarizeAdd": _Rule(Op.SOLARIZE_ADD, 0, 110, is_whole=True, most=128),
        "Rotate": _Rule(Op.ROTATE, 0, 30, is_signed=True),
    }
    for axis in "XY":
        shear, shift = Op[f"SHEAR_{axis}"], Op[f"TRANSLATE_{axis}"]
        rules[f"Shear{axis}"] = _Rule(shear, 0, 0.3, is_signed=True)
        rules[f"Translate{axis}"] = _Rule(shift, 0, pixels, is_signed=True)
        rules[f"Translate{axis}Rel"] = _Rule(shift, 0, share, is_signed=True, is_relative=True)
    for name in ("Color", "Contrast", "Brightness", "Sharpness"):
        op = Op.COLOUR if name == "Color" else Op[name.upper()]
        rules[name] = _Rule(op, 0.1, 1.8)
        rules[f"{name}Increasing"] = _Rule(op, 1, 0.9, is_signed=True, least=0.1)
    return rules


def read(step: Any) -> Policy | None:
    if type(step).__name__ == "AutoAugment":
        entries = [entry for run in step.policy for entry in run]
        if {len(run) for run in step.policy} != {2}:
            return None
        pick = partial(sub_policy, runs=len(step.policy), layers=2)
    elif step.choice_weights is None:
        entries = step.ops
        pick = partial(any_entries, entries=len(entries), layers=step.num_layers)
    else:
        return None
    timm, samplings = sys.modules[type(step).__module__], _samplings(**entries[0].kwargs)
    rules = [
        _rules(e.hparams).get(e.name)
        for e in entries
        if type(e) is timm.AugmentOp
        and (e.aug_fn, e.level_fn) == (timm.NAME_TO_OP[e.name], timm.LEVEL_TO_ARG[e.name])
        and e.kwargs == entries[0].kwargs
    ]
    if not samplings or len(rules) < len(entries) or None in rules:
        return None
    levels = [(e.magnitude, e.magnitude_std, e.magnitude_max or _FULL_LEVEL) for e in entries]
    amounts = partial(_draw_amounts, np.array(rules, float), np.array(levels, float))
    ops, chances = np.array(rules)[:, 0].astype(int), np.array([e.prob for e in entries])
    return Policy(ops, chances, pick, amounts, "pil", samplings)


def _samplings(fillcolor: Any, resample: Any) -> list[Sampling]:
    filters = np.ravel(resample).tolist()
    # Pillow takes a lone number for the red of an RGB image.
    if not isinstance(fillcolor, tuple) or not set(filters) <= set(INTERPOLATIONS):
        return []
    return [Sampling("pil", INTERPOLATIONS[number], fillcolor) for number in filters]


def _draw_amounts(rules: Array, levels: Array, entries: Array, height: int, width: int) -> Array:
    op, start, reach, is_signed, is_whole, least, most, is_relative = rules.T[:, entries]
    mean, deviation, top = levels.T[:, entries]
    is_uniform = np.isinf(deviation)
    normal = draws.normal(mean, np.where(is_uniform, 0, deviation.clip(0)), entries.shape)
    level = np.where(is_uniform, draws.uniform(0, mean, entries.shape), normal).clip(0, top)
    change = level / _FULL_LEVEL * reach
    change = np.where(is_whole, np.trunc(change), change)
    change *= np.where(draws.chance(is_signed / 2, entries.shape), -1, 1)
    change *= np.where(is_relative, np.where(op == Op.TRANSLATE_X, width, height), 1)
    return np.asarray((start + change).clip(least, most))

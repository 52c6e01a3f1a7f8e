"""Finding the batched versions of the libraries' policies. A lone tone curve has one entry."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from nbgpu._augment import draws
from nbgpu._augment.colour.blends import Arithmetic
from nbgpu._augment.draws import Array
from nbgpu._augment.geometry.recognising import sampling_of
from nbgpu._augment.policies import timm_policies, torchvision_policies
from nbgpu._augment.policies.operations import Op
from nbgpu._augment.policies.policy import Policy, any_entries
from nbgpu._augment.step import Form, Step, library_of


def recognise(step: Any, form: Form) -> Step | None:
    """The batched version of one of a library's steps, if it has one with these settings."""
    if form.dtype != torch.uint8 or form.channels not in (1, 3):
        return None
    match library := library_of(step):
        case "v1" | "v2" if form.kind != "array":
            return _torchvision(step, form, "pil" if form.kind == "pil" else library)
        case "timm" if type(step).__name__ in ("RandAugment", "AutoAugment"):
            return timm_policies.read(step) if (form.kind, form.channels) == ("pil", 3) else None
        case "albumentations":
            return _albumentations(step)
    return None


def _torchvision(step: Any, form: Form, arithmetic: Arithmetic) -> Step | None:
    match type(step).__name__:
        case "TrivialAugmentWide" | "RandAugment" | "AutoAugment" if not form.has_masks:
            with suppress(LookupError):
                return torchvision_policies.read(step, arithmetic, sampling_of(step, form))
        case "RandomPosterize":
            return _single(Op.POSTERIZE, step.p, step.bits, step.bits)
        case "RandomSolarize":
            return _single(Op.SOLARIZE, step.p, step.threshold, step.threshold)
        case "RandomInvert":
            return _single(Op.SOLARIZE, step.p)
        case "RandomAutocontrast":
            return _single(Op.AUTOCONTRAST, step.p)
        case "RandomEqualize":
            return _single(Op.EQUALIZE, step.p)
        case "RandomAdjustSharpness":
            factor = step.sharpness_factor
            return _single(Op.SHARPNESS, step.p, factor, factor, arithmetic)
    return None


def _albumentations(step: Any) -> Step | None:
    match type(step).__name__:
        case "Posterize" if isinstance(step.num_bits, tuple):
            fewest, most = step.num_bits
            return _single(Op.POSTERIZE, step.p, fewest, most + 1)  # the fraction is dropped
        case "Solarize":
            low, high = step.threshold_range
            return _single(Op.SOLARIZE, step.p, 255 * low, 255 * high)
        case "InvertImg":
            return _single(Op.SOLARIZE, step.p)
    return None


def _single(
    op: Op, p: float, low: float = 0, high: float = 0, arithmetic: Arithmetic = "pil"
) -> Policy:
    pick, amounts = partial(any_entries, entries=1, layers=1), partial(_between, low, high)
    return Policy(np.array([op]), np.array([p]), pick, amounts, arithmetic)


def _between(low: float, high: float, entries: Array, _height: int, _width: int) -> Array:
    return draws.uniform(low, high, entries.shape)

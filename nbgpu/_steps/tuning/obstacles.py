"""Why an option is not worth trying on a step, or cannot be used."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from nbgpu._batches import arrays_in
from nbgpu._machine import accelerator
from nbgpu._steps.tuning import recipe as recipes
from nbgpu._steps.tuning.inputs import form_of
from nbgpu._steps.tuning.recipe import Recipe
from nbgpu._steps.tuning.subject import CONVOLUTION, Subject

_NEEDS_CUDA = (recipes.GRAPHS, recipes.BENCHMARK)
_NEEDS_CONVOLUTIONS = (recipes.CHANNELS_LAST, recipes.BENCHMARK)
_NEEDS_ONE_SHAPE = (recipes.BENCHMARK, recipes.COMPILE)
_GRAPH_MEMORY = 0.4  # of the card's: graphs keep a step's memory, and other shapes need it again


def why_not(option: str, recipe: Recipe, subject: Subject, batches: list[Any]) -> str | None:
    """What stands in the way of a recipe's newest option, if anything."""
    model, device = subject.model, subject.device
    filters = [m.weight for m in model.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d)]
    convolves = subject.has_layer(CONVOLUTION)
    if option in _NEEDS_CUDA and not accelerator.is_cuda(device):
        return "the model is not on a CUDA GPU"
    if option in _NEEDS_CONVOLUTIONS and not convolves:
        return "the model has no convolutions"
    if option in _NEEDS_ONE_SHAPE and len({_sample_shapes(recipe.trimmed(b)) for b in batches}) > 1:
        return "the batches differ in shape"
    match option:
        case recipes.TRIM if not recipe.trimming:
            return "the batches have no padding at their ends"
        case recipes.TRIM if convolves:  # only in the longest row, which a check can miss
            return "the model's convolutions may read the padding"
        case recipes.MIXED if subject.half_in_use:
            return "already in use"
        case recipes.MIXED if not recipe.half:
            return "this device has no hardware for it"
        case recipes.CHANNELS_LAST if not filters:
            return "the model has no 2D convolutions"
        case recipes.CHANNELS_LAST if not all(weight.is_contiguous() for weight in filters):
            return "already in use"
        case recipes.BENCHMARK if torch.backends.cudnn.benchmark:
            return "already in use"
        case recipes.BENCHMARK if _wants_repeatable_results():
            return "you have asked for deterministic results"
        case recipes.BENCHMARK if accelerator.has_tf32(device) and recipes.MIXED not in recipe:
            return "too late; set torch.backends.cudnn.benchmark = True at the top of the notebook"
        case recipes.COMPILE if any(map(_is_compiled, model.modules())):
            return "already in use"
        case recipes.GRAPHS:
            return _why_no_graphs(recipe, subject, batches)
    return subject.why_not(option, recipe)


def _why_no_graphs(recipe: Recipe, subject: Subject, batches: list[Any]) -> str | None:
    model, device = subject.model, subject.device
    if subject.has_layer(nn.DataParallel) or any(w.device != device for w in model.parameters()):
        return "the model is on several devices"
    if any(isinstance(m, nn.RNNBase) and m.dropout and m.num_layers > 1 for m in model.modules()):
        return "a graph cannot safely replay the RNN's dropout"
    forms = Counter(form_of(recipe.trimmed(batch)) for batch in batches)
    if None in forms:
        return "the batches hold objects other than tensors"
    if len(forms) > max(2, len(batches) // 2) and recipes.TRIM not in recipe:
        return "the batches differ in shape, or hold names or numbers beside their tensors"
    passing = accelerator.peak_bytes(device) - accelerator.allocated_bytes(device)
    if passing > _GRAPH_MEMORY * accelerator.card_memory(device):
        return "graphs would keep too much of the GPU's memory"
    return None


def _sample_shapes(batch: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(array.shape[1:]) for array in arrays_in(batch))


def _wants_repeatable_results() -> bool:
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def _is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None

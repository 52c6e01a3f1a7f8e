"""How a training loop gets its loss from a model and a batch."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from nbgpu._batches import arrays_in
from nbgpu._errors import NbgpuError
from nbgpu._machine import accelerator
from nbgpu._machine.uploads import to_device
from nbgpu._tryout import first_line, is_out_of_memory

_LABELS = {"label", "labels", "target", "targets", "y"}
_DETECTORS_LOSSES = {
    *("loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg", "loss_mask"),
    *("loss_keypoint", "classification", "bbox_regression", "bbox_ctrness"),
}
_FIELDS = "the batch has more fields than an input and a target"
_LOSSES = "there are several losses"


class Way(NamedTuple):
    """A way to compute something from a model and a batch: as a function, and as its source."""

    run: Callable[[Any, Any], Any]
    source: str
    doubt: str = ""  # why the user's loop may well do something else

    def then(self, function: Callable[[Any], Any], template: str, doubt: str = "") -> "Way":
        run, source = self.run, template.format(self.source)
        return Way(lambda model, batch: function(run(model, batch)), source, self.doubt or doubt)


# Tries a way to the loss on a model and a batch, and gives it with that loss. It may raise.
Guess = Callable[[nn.Module, Any], tuple[Way, torch.Tensor]]


def first_fit(guesses: Sequence[Guess], model: nn.Module, batch: Any) -> tuple[Way, torch.Tensor]:
    """The first way of calling the model that fits the batch, and the loss that it gave."""
    errors: list[Exception] = []
    for guess in guesses:
        try:
            return guess(model, batch)
        except Exception as error:
            is_misfit = isinstance(error, AttributeError | LookupError | TypeError)
            if is_out_of_memory(error) or not (is_misfit or errors):  # the call was right
                raise
            errors.append(error)
    seen = dict.fromkeys(f"{type(error).__name__}: {first_line(error)}" for error in errors)
    raise NbgpuError(
        f"nbgpu could not get a loss from this model and batch ({'; '.join(list(seen)[:3])}). "
        "Pass a loss_fn(output, target), or compute the loss yourself, in a function whose "
        "arguments are named model and batch: loss_fn=lambda model, batch: ..."
    ) from errors[0]


def usual_guesses(batch: Any, loss_fn: Callable[..., Any] | None) -> list[Guess]:
    """How training loops call a model on such a batch, the most usual first."""
    with suppress(TypeError, ValueError):  # built-in functions have no signature
        if loss_fn is not None and [*inspect.signature(loss_fn).parameters][:1] == ["model"]:
            return [returning_loss(Way(loss_fn, "loss_fn(model, batch)"))]
    calls, targets = [Way(lambda model, b: model(b), "model(batch)")], [_BATCH]
    if isinstance(batch, Mapping) and batch:
        labels = [key for key in batch if key in _LABELS]
        inputs = [key for key in batch if key not in _LABELS]
        unlabelled = f"model(**{{key: batch[key] for key in {inputs}}})"
        calls.insert(0, Way(lambda model, b: model(**b), "model(**batch)"))
        calls.append(Way(lambda model, b: model(**{key: b[key] for key in inputs}), unlabelled))
        calls += [_model_on(key, batch) for key in inputs[:1]]
        is_clear = len(labels) == 1 or _tensor_count(batch) <= 2
        targets.insert(
            0, _field((labels or inputs)[-1])._replace(doubt="" if is_clear else _FIELDS)
        )
    elif isinstance(batch, list | tuple):
        if loss_fn is not None and len(batch) > 1:
            spread = Way(lambda model, b: model(*b[:-1]), "model(*batch[:-1])")
        else:
            spread = Way(lambda model, b: model(*b), "model(*batch)")
        calls[:0] = spread, _model_on(0, batch)
        targets[:0] = _field(-1), _field(1)
    if loss_fn is None:
        return [*map(returning_loss, calls)]
    pairs = list(itertools.product(calls, targets))
    if isinstance(batch, list | tuple):
        # A lone input's target follows it; later fields are names or indices.
        pairs.insert(0 if len(batch) == 2 else len(targets), (_model_on(0, batch), _field(1)))
    return [partial(_applying, loss_fn, call, target) for call, target in pairs]


_BATCH = Way(lambda model, batch: batch, "batch")


def _field(key: object) -> Way:
    return Way(lambda model, batch: batch[key], f"batch[{key!r}]")


def _model_on(key: object, example: Any) -> Way:
    doubt = _FIELDS if _tensor_count(example) > 2 else ""
    return Way(lambda model, batch: model(batch[key]), f"model(batch[{key!r}])", doubt)


def _tensor_count(batch: Any) -> int:
    """How many of its fields hold tensors."""
    fields = batch.values() if isinstance(batch, Mapping) else batch
    return sum(next(arrays_in(field), None) is not None for field in fields)


def returning_loss(way: Way) -> Guess:
    """The guess that what this way returns is the loss, or holds it."""

    def guess(model: nn.Module, batch: Any) -> tuple[Way, torch.Tensor]:
        cards = max(1, accelerator.card_count())  # DataParallel returns a loss for each
        return _to_one_number(way, way.run(model, batch), most=cards)

    return guess


def _applying(
    loss_fn: Callable[..., Any], call: Way, target: Way, model: nn.Module, batch: Any
) -> tuple[Way, torch.Tensor]:
    """The loss function, on one guess at the model's call and one at the target."""
    output, expected = call.run(model, batch), target.run(model, batch)
    if str(getattr(loss_fn, "__module__", "")).startswith("torch.") and hasattr(output, "logits"):
        call, output = call.then(attrgetter("logits"), "{}.logits"), output.logits
    try:  # first on the host, since a class out of range would end a CUDA context
        with torch.no_grad():
            loss_fn(*to_device((output, expected), torch.device("cpu")))
    except IndexError:
        raise
    except Exception:  # the function may have weights of its own on the device
        pass
    way = Way(
        lambda model, batch: loss_fn(call.run(model, batch), target.run(model, batch)),
        f"loss_fn({call.source}, {target.source})",
        call.doubt or target.doubt,
    )
    return _to_one_number(way, loss_fn(output, expected), most=None)


def _to_one_number(way: Way, loss: Any, most: int | None) -> tuple[Way, torch.Tensor]:
    """Extends a way to pick the loss out of its result, which may have `most` values to average."""

    def follow(function: Callable[[Any], Any], template: str, doubt: str = "") -> None:
        nonlocal way, loss
        way, loss = way.then(function, template, doubt), function(loss)

    if hasattr(loss, "loss"):
        follow(attrgetter("loss"), "{}.loss")
    if isinstance(loss, Mapping) and "loss" in loss:
        follow(itemgetter("loss"), '{}["loss"]')
    elif isinstance(loss, Mapping):  # torchvision's detectors return several, to be added
        is_clear = len(loss) == 1 or set(loss) <= _DETECTORS_LOSSES
        follow(lambda losses: sum(losses.values()), "sum({}.values())", "" if is_clear else _LOSSES)
    elif isinstance(loss, list | tuple):
        numbers = [place for place, part in enumerate(loss) if getattr(part, "ndim", 1) == 0]
        if numbers:
            follow(itemgetter(numbers[0]), f"{{}}[{numbers[0]}]", _LOSSES * (len(numbers) > 1))
    if not isinstance(loss, torch.Tensor) or (most and loss.numel() > most):
        raise TypeError("the result is not a single number")
    if not loss.requires_grad:
        raise TypeError("the loss has no gradient; are all the weights frozen?")
    if loss.ndim:
        follow(torch.mean, "{}.mean()")
    return way, loss

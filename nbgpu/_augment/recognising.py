"""Finding the batched version of the user's steps, by following an example through them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from nbgpu._augment import lambdas
from nbgpu._augment.colour import recognising as colour
from nbgpu._augment.effects import recognising as effects
from nbgpu._augment.geometry import recognising as geometry
from nbgpu._augment.images import Images
from nbgpu._augment.policies import recognising as policies
from nbgpu._augment.policies.choices import Chain, OneOf, SomeOf, Sometimes
from nbgpu._augment.step import Form, Step, library_of
from nbgpu._augment.values import Value, as_planes, copy_of, described, kind_of
from nbgpu._items.ownership import is_users_function
from nbgpu._items.parts import shallow_copy

_TOLERANCE = 2 / 255
_UNKNOWN = "has no batched version"


class UnknownStep(Exception):
    """One of the user's steps has no batched version. `why` completes a sentence about it."""

    def __init__(self, step: object, why: str = _UNKNOWN) -> None:
        super().__init__(step, why)
        self.step, self.why = step, why


class Example(NamedTuple):
    """An image as a step gets it, and what is known of the others."""

    value: Value
    sizes_differ: bool = False
    has_masks: bool = False

    @property
    def form(self) -> Form:
        planes, kind = as_planes(self.value), kind_of(self.value)
        assert kind
        size = None if self.sizes_differ else (planes.shape[1], planes.shape[2])
        return Form(kind, planes.dtype, len(planes), size, self.has_masks)


def recognise(steps: Sequence[Any], example: Example) -> tuple[Chain, Example]:
    """The steps as one, and the example after them. It runs them, and so draws random numbers."""
    found = []
    for step in steps:
        equal, example = _with_its_chance(step, example)
        found.append(equal)
    return Chain(found), example


def run(step: Any, value: Value, *, by_name: bool, force: bool = False) -> Value:
    """One of the user's steps. Albumentations' take the image by name."""
    value = copy_of(value)
    return step(image=value, force_apply=force)["image"] if by_name else step(value)


def _with_its_chance(step: Any, example: Example) -> tuple[Step, Example]:
    equal, after = _always(step, example)
    if library_of(step) != "albumentations" or step.p >= 1 or equal.has_own_chance:
        return equal, after
    if type(step).__name__ == "OneOrOther":  # its `p` says which
        return equal, after
    return Sometimes(_as_an_option(step, equal, example, after), step.p), example


def _always(step: Any, example: Example) -> tuple[Step, Example]:
    if _is_altered(step):
        raise UnknownStep(step, "has a hook or a method of yours")
    if type(step) is torch.nn.Sequential:
        return recognise(list(step), example)
    if (library := library_of(step)) is None:
        return _single(step, example)
    match type(step).__name__, library == "albumentations":
        case "Compose" | "Sequential", _:
            return recognise(step.transforms, example)
        case "RandomApply", False:
            chain, after = recognise(step.transforms, example)
            return Sometimes(_as_an_option(step, chain, example, after), step.p), example
        case "RandomChoice", False:
            return OneOf(_options(step, example), step.p or [1] * len(step.transforms)), example
        case "OneOf", True:
            return OneOf(_options(step, example, force=True), step.transforms_ps), example
        case "OneOrOther", True:
            first, *_, last = _options(step, example, force=True)
            return OneOf([first, last], [step.p, 1 - step.p]), example
        case "SomeOf", True if not step.replace:
            return SomeOf(_options(step, example), step.n), example
    return _single(step, example)


def _is_altered(step: object) -> bool:
    """Whether a library's step has been made to do something else, which no setting shows."""
    if not (library_of(step) or type(step) is torch.nn.Sequential):
        return False
    own, kinds = vars(step), type(step).__mro__
    methods = (getattr(each, "__func__", each) for kind in kinds for each in vars(kind).values())
    homes = {kind.__module__ for kind in kinds}  # a library may lie among the user's files
    return (
        any(own.get(hooks) for hooks in ("_forward_hooks", "_forward_pre_hooks"))
        or any(callable(getattr(type(step), name, None)) and callable(own[name]) for name in own)
        or any(is_users_function(each) and each.__module__ not in homes for each in methods)
    )


def _options(parent: Any, example: Example, *, force: bool = False) -> list[Step]:
    options = []
    for step in parent.transforms:
        equal, after = (_always if force else _with_its_chance)(step, example)
        if force and equal.has_own_chance:
            equal, after = _always(shallow_copy(step, p=1.0), example)
        options.append(_as_an_option(parent, equal, example, after))
    return options


def _as_an_option(step: Any, equal: Step, before: Example, after: Example) -> Step:
    """A step that only some images get, which must still stack with the others."""
    if after.form != before.form:
        raise UnknownStep(step, "gives some of the images another size or type")
    return equal


def _single(step: Any, example: Example) -> tuple[Step, Example]:
    form = example.form
    equal = _known(step, form) or (
        None if form.has_masks else lambdas.recognise(step, example.value)
    )
    if equal is None:
        raise UnknownStep(step, _why_unknown(step, example))
    if example.sizes_differ and not equal.takes_any_sizes:
        raise UnknownStep(step, "comes before the images have one size")
    result = run(step, example.value, by_name=library_of(step) == "albumentations", force=True)
    sizes_differ = example.sizes_differ and not equal.evens_sizes
    after = example._replace(value=result, sizes_differ=sizes_differ)
    if not (kind_of(result) and _agrees(equal, example.value, after)):
        raise UnknownStep(step)
    return equal, after


def _known(step: Any, form: Form) -> Step | None:
    for family in (geometry.recognise, colour.recognise, effects.recognise, policies.recognise):
        with suppress(AttributeError):  # another version of the library
            if equal := family(step, form):
                return equal
    return None


def _why_unknown(step: Any, example: Example) -> str:
    """A clause on why a step is not batched.

    If the step is known for the usual images, the docs list it, so the clause names these ones.
    """
    usual = example.form._replace(has_masks=False)
    if _known(step, usual):
        return f"{_UNKNOWN} for masks with these settings"
    if _known(step, usual._replace(dtype=torch.uint8, channels=3, size=(224, 224))):
        return f"{_UNKNOWN} for {described(example.value)}"
    return _UNKNOWN


def _agrees(equal: Step, value: Value, after: Example) -> bool:
    """Whether the batched step gives the library's result, which another version may not.

    Random results can only be alike.
    """
    ours = equal(Images(as_planes(value)[None].to("cpu", copy=True))).pixels[0]
    theirs = as_planes(after.value).cpu()
    axes = 1 if equal.is_random and after.sizes_differ else 3  # a turn swaps height and width
    if (ours.shape[:axes], ours.dtype) != (theirs.shape[:axes], theirs.dtype):
        return False
    top = 255 if theirs.dtype == torch.uint8 else float(theirs.abs().max())
    return equal.is_random or bool((ours.float() - theirs).abs().max() <= _TOLERANCE * top)

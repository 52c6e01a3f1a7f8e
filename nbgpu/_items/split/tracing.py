"""Splits a reading whose random work is in pipelines, with masks, and simple operations after them.

What is left is a record of those calls and operations, which a device can run for a whole batch.
"""

import types
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, Self

import torch

from nbgpu._batches import flatten, unflatten
from nbgpu._items import pipelines
from nbgpu._items.parts import SCALARS, Internal, Parts
from nbgpu._items.pipelines import Call, type_name
from nbgpu._items.probe import Probe
from nbgpu._items.replica import Replica
from nbgpu._items.rng import Generators
from nbgpu._items.source import Item, Source
from nbgpu._items.split.base import Versions
from nbgpu._items.split.deferring import DeferringSplit
from nbgpu._items.split.proxy import (
    Facts,
    Proxy,
    Tape,
    Untraceable,
    is_instance,
    library_substitutes,
)
from nbgpu._items.split.stages import Steps, Values, finished

_V2 = "torchvision.transforms.v2."
_LIBRARIES = ("torchvision.transforms.", "albumentations.", "timm.data.")
_tape: ContextVar[Tape] = ContextVar("tape")


class TracingSplit(DeferringSplit):
    """Defers more: in its replica, random transforms give proxies that record how they are used."""

    _learning: Generators | None = None

    def __init__(self, source: Source, starts: dict[int, int], originals: Versions) -> None:
        super().__init__(source, starts, originals)
        self._originals = dict(originals)  # any transform may come after a deferred one
        self._known: dict[object, Facts] = {}

    @classmethod
    def learnt(cls, probe: Probe, starts: dict[int, int]) -> "TracingSplit":
        """The split that also stops at the random steps that the sample calls by themselves."""
        originals = {k: v for k, v in probe.replica.to_originals.items() if _is_transform(v)}
        split = cls(probe.copy, {k: n for k, n in starts.items() if k in originals}, originals)
        split._learning = probe.generators
        for index in probe.sample:
            split._trace(index)
        split._learning = None
        return split

    def fixed(self, index: int) -> Item:
        with suppress(Exception):
            return self._trace(index)
        # It takes a branch that the sample did not, so its draws show; or it cannot be read at all.
        return self._source.read(index)

    def rest(self, kept: Item) -> Item:
        return finished(kept)

    def on(self, source: Source, versions: Versions) -> Self:
        split = super().on(source, versions)
        split._known = self._known
        return split

    def _trace(self, index: int) -> Item:
        token = _tape.set(tape := Tape(self._known))
        try:
            return tape.fixed_part(self._replica.root.read(index))
        finally:
            _tape.reset(token)
            self._replica.write_back()

    @cached_property
    def _replica(self) -> Replica[Source]:
        parts, substitutes = Parts(self._source), library_substitutes()
        for part in filter(_is_transform, parts):
            substitutes[id(part)] = _Transform(part, partial(self._call, part))
        replica = Replica(self._source, substitutes, private=False, parts=parts)
        for key, part in parts.by_id.items():
            made = replica.to_copies[key]
            if isinstance(made, types.FunctionType) and made is not part and key not in substitutes:
                made.__globals__["isinstance"] = is_instance
        return replica

    @cached_property
    def _leave_labels(self) -> set[int]:
        """The ids of the transforms that are made of v2's own steps, which pass labels through."""
        transforms = filter(_is_transform, self._replica.parts)
        return {id(each) for each in transforms if all(map(_leaves_labels, Parts(each)))}

    def _call(self, transform: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, start = Call(args, kwargs), 0
        if not any(type(leaf) is Proxy for leaf in flatten(call)[0]):
            if id(transform) not in self._starts:
                before = self._learning and self._learning.mark()
                result = transform(*args, **kwargs)
                if not self._learning or self._learning.mark() == before:
                    return result
                self._starts[id(transform)] = 0
            start = self._starts[id(transform)]
            call = pipelines.run_before(transform, start, call)
        record = partial(_tape.get().record, Steps(self._originals[id(transform)], start))
        if call.kwargs:
            if call.args or call.kwargs.keys() - {"mask"} != {"image"}:
                raise Untraceable
            return record(dict(call.kwargs.items()))
        leaves, structure = flatten(call.args if len(call.args) > 1 else call.args[0])
        if structure is None:
            return record({0: leaves[0]})[0]
        if id(transform) not in self._leave_labels:
            raise Untraceable
        places = [place for place, leaf in enumerate(leaves) if not (place and _is_label(leaf))]
        results: Values = record({key: leaves[place] for key, place in enumerate(places)})
        for key, place in enumerate(places):
            leaves[place] = results[key]
        return unflatten(structure, iter(leaves))


class _Transform(Internal):
    """A pipeline or a step in all but its call."""

    __slots__ = ("__call__", "_transform")

    def __init__(self, transform: object, call: Callable[..., Any]) -> None:
        self._transform, self.__call__ = transform, call

    def __getattr__(self, name: str) -> object:
        return getattr(self._transform, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._transform)


def _is_transform(part: object) -> bool:
    return type_name(part).startswith(_LIBRARIES) and _is_step(part)


def _leaves_labels(part: object) -> bool:
    name = type_name(part)
    return not _is_step(part) or (name.startswith(_V2) and not name.endswith(".Lambda"))


def _is_step(part: object) -> bool:
    return callable(part) and not isinstance(part, type)


def _is_label(leaf: object) -> bool:
    return isinstance(leaf, SCALARS) or (type(leaf) is torch.Tensor and leaf.ndim < 2)

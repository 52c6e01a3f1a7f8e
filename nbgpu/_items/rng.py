"""The one owner of random state: saving, restoring, seeding and noticing draws."""

import pickle
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from nbgpu._items import pipelines
from nbgpu._items.parts import Parts
from nbgpu._machine import accelerator
from nbgpu._one_off import one_off

Generator = Any  # the modules `random` and `np.random` count, and the kinds share no method
States = dict[Generator, Any]

GLOBAL = (random, np.random, torch.default_generator)
KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_SYSTEM_BITS, _SEED = random.SystemRandom.getrandbits.__code__, random.Random.seed.__code__


class Generators:
    """The global generators, and the private ones among `parts`.

    Those among `unseeded` are the user's own: `seed` only puts them back as they were.
    """

    def __init__(
        self, parts: Iterable[object] = (), *, unseeded: Collection[int] = (), gpus: bool = True
    ) -> None:
        parts = list(parts)
        own = [part for part in parts if is_generator(part) and part not in GLOBAL]
        self._private = [each for each in own if not _is_on_gpu(each) and id(each) not in unseeded]
        self._unseeded = {g: _state(g) for g in own if id(g) in unseeded and not _is_on_gpu(g)}
        on_gpus = accelerator.default_generators() if gpus else []
        self._on_gpus = on_gpus and [*on_gpus, *filter(_is_on_gpu, own)]
        self._idle = pipelines.idle_generators(parts)

    @property
    def has_private(self) -> bool:
        return any(id(generator) not in self._idle for generator in self._private)

    def mark(self) -> dict[Generator, bytes]:
        """Compares equal to an earlier mark unless something was drawn in between."""
        watched = (
            each for each in (*self._seeded(), *self._unseeded) if id(each) not in self._idle
        )
        return {generator: _comparable(_state(generator)) for generator in watched}

    def save(self) -> States:
        return {generator: _state(generator) for generator in (*self._seeded(), *self._unseeded)}

    def restore(self, states: States) -> None:
        for generator, state in states.items():
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "setstate"):
                generator.setstate(state)
            else:
                generator.set_state(state)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Takes back every draw that is made inside the block."""
        states = self.save()
        try:
            yield
        finally:
            self.restore(states)

    def seed(self, seed: int) -> None:
        _seed_each(self._seeded(), seed)
        self.restore(self._unseeded)

    def seed_worker(self, offset: int = 0) -> None:
        """Seeds the private generators, which would repeat their draws in each worker and epoch."""
        if info := get_worker_info():
            _seed_each(self._private, info.seed + offset)

    def _seeded(self) -> list[Generator]:
        # Any use of a GPU's generator fails in a forked worker, which sees no default ones.
        on_gpus = self._on_gpus if self._on_gpus and accelerator.default_generators() else []
        return [*GLOBAL, *self._private, *on_gpus]


@contextmanager
def quietly(root: object) -> Iterator[None]:
    """Hides the block from a watch, and takes back its draws, those of `root`'s generators too."""
    with one_off(), Generators(Parts(root)).preserved():
        yield


def is_generator(part: object) -> bool:
    """Whether it is a random generator whose state can be read."""
    return isinstance(part, KINDS) and not isinstance(part, random.SystemRandom)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draws a seed for workers, as a DataLoader does at the start of an epoch."""
    generator = accelerator.default_generator() if generator is None else generator
    seed = torch.empty((), dtype=torch.int64, device=generator.device)
    return int(seed.random_(generator=generator))


@contextmanager
def entropy_watch() -> Iterator[list[object]]:
    """Gives a list that is not empty if a generator was seeded by the system inside the block."""
    found, start = list[object](), sys._getframe(2)

    def on_call(frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if code is _SYSTEM_BITS or (code is _SEED and frame.f_locals["a"] is None):
            # RandomState(7) asks the system first, and then discards the answer.
            is_idle = caller and "RandomState" in caller.f_code.co_names
            if not (is_idle or _is_importing(caller, start)):
                found.append(code)

    with calls_seen(on_call):
        yield found


@contextmanager
def calls_seen(on_call: Callable[[FrameType], None]) -> Iterator[None]:
    """Shows each Python call of this thread. A debugger goes on working."""
    previous = sys.gettrace()

    def trace(frame: FrameType, event: Any, argument: object) -> Any:
        on_call(frame)
        return previous(frame, event, argument) if previous else None

    try:
        sys.settrace(trace)
        yield
    finally:
        sys.settrace(previous)


def _is_importing(frame: FrameType | None, start: FrameType) -> bool:
    while frame and frame is not start:
        if frame.f_code.co_name == "_find_and_load":
            return True
        frame = frame.f_back
    return False


def _is_on_gpu(generator: object) -> bool:
    return isinstance(generator, torch.Generator) and generator.device.type != "cpu"


def _state(generator: Generator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _comparable(state: object) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def _seed_each(generators: list[Generator], seed: int) -> None:
    seeds = np.random.SeedSequence(seed).generate_state(len(generators)).tolist()
    for generator, own in zip(generators, seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            bits: Any = type(generator.bit_generator)
            generator.bit_generator.state = bits(own).state
        elif hasattr(generator, "manual_seed"):
            generator.manual_seed(own)
        else:
            generator.seed(own)

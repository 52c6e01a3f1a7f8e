"""The random generators that reading a dataset can draw from."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from nbgpu._sources import pipelines

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class Streams:
    """The global generators, and the private ones among a dataset's parts."""

    def __init__(self, parts: Iterable[Any]) -> None:
        parts = list(parts)
        shared: list[Any] = [random, np.random, torch.default_generator]
        if torch.cuda.is_initialized():
            shared += torch.cuda.default_generators
        self._private = [
            part
            for part in parts
            if isinstance(part, _KINDS) and not isinstance(part, random.SystemRandom)
        ]
        self._all = shared + self._private
        idle = pipelines.idle_generators(parts)
        self._watched = [generator for generator in self._all if id(generator) not in idle]

    def mark(self) -> list[Any]:
        """Compares equal to an earlier mark unless something was drawn in between."""
        return [_comparable(_state(generator)) for generator in self._watched]

    def save(self) -> list[Any]:
        return [_state(generator) for generator in self._all]

    def restore(self, states: list[Any]) -> None:
        for generator, state in zip(self._all, states, strict=True):
            _restore(generator, state)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.save()
        try:
            yield
        finally:
            self.restore(states)

    def seed(self, seed: int) -> None:
        _seed_each(self._all, seed)

    def seed_private(self, seed: int) -> None:
        """For a worker, which would otherwise repeat its siblings' draws, every epoch."""
        _seed_each(self._private, seed)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _comparable(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def _seed_each(generators: list[Any], seed: int) -> None:
    seeds = np.random.SeedSequence(seed).generate_state(len(generators)).tolist()
    for generator, own in zip(generators, seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            bits: Any = type(generator.bit_generator)
            generator.bit_generator.state = bits(own).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        else:
            generator.seed(own)

"""The random generators that reading a dataset can draw from."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from nbgpu._one_off import one_off
from nbgpu._sources import pipelines
from nbgpu._sources.parts import Parts

SHARED = 3  # Python's, NumPy's and torch's generators, which come first in a mark or a save
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class Streams:
    """The global generators, and the private ones among a dataset's parts."""

    def __init__(self, parts: Iterable[Any] = ()) -> None:
        parts = list(parts)
        own = [
            part
            for part in parts
            if isinstance(part, GENERATORS) and not isinstance(part, random.SystemRandom)
        ]
        self._private = [generator for generator in own if not _is_on_gpu(generator)]
        self._on_host = [random, np.random, torch.default_generator, *self._private]
        self._on_gpus = []
        if torch.cuda.is_initialized():
            self._on_gpus = [*torch.cuda.default_generators, *filter(_is_on_gpu, own)]
        idle = pipelines.idle_generators(parts)
        self._watched = [generator for generator in self._on_host if id(generator) not in idle]

    def mark(self) -> list[Any]:
        """Compares equal to an earlier mark unless something was drawn in between."""
        return [_comparable(_state(generator)) for generator in self._with_gpus(self._watched)]

    @property
    def has_private(self) -> bool:
        return len(self._watched) > SHARED

    def save(self) -> list[Any]:
        return [_state(generator) for generator in self._with_gpus(self._on_host)]

    def restore(self, states: list[Any]) -> None:
        for generator, state in zip(self._with_gpus(self._on_host), states, strict=True):
            _restore(generator, state)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.save()
        try:
            yield
        finally:
            self.restore(states)

    def seed(self, seed: int) -> None:
        _seed_each(self._with_gpus(self._on_host), seed)

    def seed_worker(self, offset: int = 0) -> None:
        """Or a worker would repeat its siblings' private draws, every epoch."""
        if info := get_worker_info():
            _seed_each(self._private, info.seed + offset)

    def _with_gpus(self, on_host: list[Any]) -> list[Any]:
        """Any use of a GPU's generator calls CUDA, which fails in a forked worker."""
        return [*on_host, *self._on_gpus] if torch.cuda.is_initialized() else on_host


@contextmanager
def quietly(parts: Parts, streams: Streams | None = None) -> Iterator[None]:
    """For nbgpu's own reading: unseen by a watch, and the streams and parts end up as they were."""
    with one_off(), (streams or Streams(parts)).preserved(), parts.untouched():
        yield


def draw_seed(generator: torch.Generator | None = None) -> int:
    """As a DataLoader does at the start of an epoch."""
    generator = default_generator() if generator is None else generator
    seed = torch.empty((), dtype=torch.int64, device=generator.device)
    return int(seed.random_(generator=generator))


def default_generator() -> torch.Generator:
    """The one that a DataLoader draws from, which follows `torch.set_default_device`."""
    device = torch.get_default_device()
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def _is_on_gpu(generator: object) -> bool:
    return isinstance(generator, torch.Generator) and generator.device.type != "cpu"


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

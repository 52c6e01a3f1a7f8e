"""Which random generators a loader draws from, and which the training loop does."""

import functools
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbgpu._sources.parts import Parts, is_users, package
from nbgpu._sources.streams import SHARED, Streams

_PRIVATE = {"Generator", "Random", "RandomState", "default_rng"}


class Draws:
    """`loading` and `training` hold the generators, by number, that each was seen to move."""

    def __init__(self, loader: Any) -> None:
        # Workers have generators of their own, and leave only the sampling to this process.
        self._root = None if getattr(loader, "num_workers", 0) else loader
        parts = list(sampling_parts(loader) if self._root is None else Parts(loader))
        self._in_lockstep = is_in_lockstep(loader)
        self._streams = Streams(parts)
        self.loading: set[int] = set()
        self.training: set[int] = set()
        if any(map(_may_draw, parts)):  # a draw for only some items may not show in one batch
            self.loading.update(range(SHARED))

    @contextmanager
    def of(self, moved: set[int]) -> Iterator[None]:
        before = self._streams.mark()
        yield
        pairs = zip(before, self._streams.mark(), strict=True)
        moved.update(number for number, (old, new) in enumerate(pairs) if old != new)

    def are_shared(self) -> bool:
        return bool(self.loading & self.training)

    def can_move(self) -> bool:
        """Whether another thread can use the loader. Ask once it has opened what it needs."""
        return not (self._in_lockstep or self._is_tied)

    @functools.cached_property
    def _is_tied(self) -> bool:
        return any(package(part) == "sqlite3" for part in Parts(self._root))


def is_in_lockstep(loader: Any) -> bool:
    """Accelerate's loaders tell the loop which batch is the last, as they fetch it."""
    return package(loader) == "accelerate"


def sampling_parts(loader: Any) -> Iterator[Any]:
    """The samplers' generators and code, without the dataset that they refer to."""
    for sampler in (getattr(loader, name, None) for name in ("sampler", "batch_sampler")):
        yield getattr(type(sampler), "__iter__", None)
        yield from getattr(sampler, "__dict__", {}).values()


def _may_draw(part: Any) -> bool:
    """Whether this is a function of the user's that names `random`, `torch.rand` or the like."""
    if not isinstance(part, types.FunctionType) or part.__name__ == "__init__":
        return False
    names = part.__code__.co_names
    is_random = any(name.startswith("rand") for name in names) and _PRIVATE.isdisjoint(names)
    return is_random and is_users(part.__code__)

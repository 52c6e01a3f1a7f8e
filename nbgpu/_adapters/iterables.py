"""The adapter for any other iterable of batches, which a fix wraps and leaves as it is."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from nbgpu._adapters.torch_like import ServesAsTorch, fixed_repr, own_iter_refusal, sampling_parts
from nbgpu._engine.epoch import run_epoch
from nbgpu._engine.view import Feed, Loading
from nbgpu._errors import NbgpuError
from nbgpu._items.parts import Parts, package
from nbgpu._items.workers import WorkerSettings
from nbgpu._stores.base import Batch


class FixedIterable:
    """Serves another iterable's batches. Other attributes are that one's, to read and to set."""

    _inner: Any
    _feed: Feed

    def __init__(self, inner: Iterable[Batch], feed: Feed) -> None:
        vars(self).update(_inner=inner, _feed=feed)

    def __iter__(self) -> Iterator[Batch]:
        return run_epoch(IterableView(self))

    def __len__(self) -> int:
        return len(self._inner) * (self._feed.passes or 1)

    def __getattr__(self, name: str) -> Any:
        if name in ("dataset", "batch_size", "sampler"):
            return getattr(self._inner, name, None)
        if name.startswith("_"):
            raise AttributeError(f"This loader has no attribute {name!r}")
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self._inner, "__dict__") and not name.startswith("_"):
            setattr(self._inner, name, value)
        else:
            vars(self)[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return FixedIterable, (self._inner, self._feed)

    def __repr__(self) -> str:
        return fixed_repr(self._feed, repr(self._inner))


class IterableView(ServesAsTorch):
    """The view of any other iterable of batches, fixed or not."""

    kind = "iterable"

    def __init__(self, loader: Any) -> None:
        is_fixed = isinstance(loader, FixedIterable)
        self.loader, self.feed = loader, loader._feed if is_fixed else Feed()
        self.inner = loader._inner if is_fixed else loader
        self.batch_size = getattr(self.inner, "batch_size", None)
        self.workers = getattr(self.inner, "num_workers", 0)
        self.in_lockstep = self.is_for(self.inner)
        self._study(self.inner)

    @staticmethod
    def is_for(loader: object) -> bool:
        """Whether a loader must be wrapped, not copied.

        Accelerate's tell the loop which batch is the last, so no copy can stand in.
        """
        return package(loader) == "accelerate"

    def length(self) -> int:
        return len(self.inner)

    def source(self) -> NoReturn:
        raise own_iter_refusal(type(self.inner))

    def rebuild(
        self, feed: Feed, *, dataset: object = None, workers: WorkerSettings | None = None
    ) -> FixedIterable:
        return FixedIterable(self.inner, feed)

    def open(self, loading: Loading) -> Iterator[Batch]:
        batches: Iterator[Batch] = iter(self.inner)
        # An iterator that the user passed in is theirs to go on with, so it is never closed.
        return itertools.chain(batches) if batches is self.inner else batches

    def why_not_tunable(self) -> str:
        if self.in_lockstep:
            return "tune it before Accelerate prepares it"
        raise NbgpuError(
            f"A {type(self.inner).__name__} has no workers to tune. Pass a DataLoader, or fetch "
            "these batches in the background with nbgpu.prefetch."
        )

    def parts_run_here(self, workers: int) -> Iterable[object]:
        return sampling_parts(self.inner) if workers else Parts(self.inner)

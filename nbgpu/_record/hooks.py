"""Routes every loader's fetches, and tuned steps, through a stopwatch during a watch."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial, wraps
from threading import get_ident
from types import GeneratorType
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import ref

from torch.utils.data import DataLoader

from nbgpu import _marks
from nbgpu._adapters.iterables import FixedIterable
from nbgpu._adapters.registry import fastai_if_in_use
from nbgpu._record.ledger import Pass
from nbgpu._record.patches import Method, Patches
from nbgpu._record.torch_private import LoaderIterator, uncompiled
from nbgpu._user_code.bindings import note_origin

if TYPE_CHECKING:
    from nbgpu._record.stopwatch import Stopwatch

Batch = TypeVar("Batch")


class Tracked(Generic[Batch]):
    """Any iterable, as a class that can be hooked like a loader."""

    def __init__(self, iterable: Iterable[Batch]) -> None:
        self.iterable = iterable

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.iterable)

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]  # a TypeError, as it would give


class LoaderHooks:
    """Patches the loader classes so that their passes and fetches reach a stopwatch."""

    def __init__(self, patches: Patches, stopwatch: "Stopwatch") -> None:
        self._patches, self._stopwatch = patches, stopwatch
        self._passes: dict[ref[object], Pass | None] = {}  # a WeakKeyDictionary is slower
        self._modules = 0
        patches.wrap(LoaderIterator, "__next__", self._hook_next)
        patches.wrap(DataLoader, "__init__", _hook_init)
        self._hook_loaders()

    def _hook_loaders(self) -> None:
        """Hooks the loader classes that are there, and those that are defined from now on."""
        if self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            fastais = [fastai.loader_class] if (fastai := fastai_if_in_use()) else []
            for base in (DataLoader, FixedIterable, Tracked, *fastais):
                self._patches.wrap(base, "__init_subclass__", partial(self._hook_new, base))
                self._hook_class(base, base)

    def _hook_class(self, base: type, cls: type) -> None:
        """Hooks each `__iter__` from `cls` down: a subclass may add its own work to the wait."""
        owner = next(each for each in cls.__mro__ if "__iter__" in vars(each))
        if owner is cls or not issubclass(owner, base):  # its own, or a mixin's
            self._patches.wrap(cls, "__iter__", self._hook_iter)
        for subclass in list[type](type.__subclasses__(cls)):
            self._hook_class(base, subclass)

    def _hook_new(self, base: Any, original: Any) -> Any:
        def init_subclass(cls: Any, /, **options: Any) -> None:
            if isinstance(original, classmethod):  # the base's own, or an outer watch's
                original.__func__(cls, **options)
            else:
                super(base, cls).__init_subclass__(**options)
            self._hook_class(base, cls)

        return classmethod(init_subclass)

    def _open(self, loader: object) -> Pass | None:
        self._hook_loaders()  # the watched cell may have imported fastai or Accelerate
        return self._stopwatch.open_pass(loader)

    def _hook_iter(self, original: Method) -> Method:
        @uncompiled
        @wraps(original)
        def start(loader: Iterable[object]) -> Any:
            __tracebackhide__ = True
            if not self._stopwatch.listening():
                return original(loader)
            if self._stopwatch.hand_over():
                return iter(loader)
            if (current := self._open(loader)) is None:
                return original(loader)
            iterator = self._stopwatch.fetch(current, original, loader, False)
            # Trainers check the type of torch's own iterator, so it is not wrapped.
            if isinstance(iterator, LoaderIterator):
                self._passes[ref(iterator, self._passes.pop)] = current
                return iterator
            if isinstance(loader, DataLoader) and not isinstance(iterator, GeneratorType):
                return iterator
            return self._timed(current, iterator)

        return start

    def _hook_next(self, original: Method) -> Method:
        stopwatch, passes = self._stopwatch, self._passes

        @uncompiled
        @wraps(original)
        def advance(iterator: object) -> Any:
            __tracebackhide__ = True
            if stopwatch.is_fetching or stopwatch.thread != get_ident():  # `listening`, inlined
                return stopwatch.relay(original(iterator))
            current = passes.get(ref(iterator))
            if current is None:  # it was started before the watch
                current = passes[ref(iterator, passes.pop)] = self._open(iterator)
            if current is None:
                return original(iterator)
            return stopwatch.fetch(current, original, iterator, True)

        return advance

    @uncompiled
    def _timed(self, current: Pass, iterator: Iterator[Any]) -> Iterator[Any]:
        __tracebackhide__ = True
        listening, fetch = self._stopwatch.listening, self._stopwatch.fetch
        try:
            while True:
                yield fetch(current, next, iterator, True) if listening() else next(iterator)
        except StopIteration:
            return


def hook_tuned_steps(patches: Patches, stopwatch: "Stopwatch") -> None:
    def hook(original: Method) -> Method:
        @uncompiled
        def ran(options: tuple[str, ...], replayed: bool, updated: object | None) -> None:
            __tracebackhide__ = True
            original(options, replayed, updated)
            stopwatch.after_tuned_step(options, replayed, updated)

        return ran

    patches.wrap(_marks, "tuned_step_ran", hook)


def _hook_init(original: Method) -> Method:
    @uncompiled
    @wraps(original)
    def build(loader: object, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(loader, *args, **kwargs)
        note_origin(loader, sys._getframe(1))

    return build

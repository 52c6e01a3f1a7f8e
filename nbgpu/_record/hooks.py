"""Routes every loader's fetches through a listener, for as long as a watch lasts."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from types import GeneratorType
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from nbgpu._adapters.iterables import FixedIterable
from nbgpu._adapters.registry import fastai_if_in_use
from nbgpu._record.ledger import Pass
from nbgpu._record.patches import Patches
from nbgpu._record.torch_private import LoaderIterator, uncompiled
from nbgpu._user_code.bindings import note_origin

Batch = TypeVar("Batch")


class Tracked(Generic[Batch]):
    """Any iterable, as a class that can be hooked like a loader."""

    def __init__(self, iterable: Iterable[Batch]) -> None:
        self.iterable = iterable

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.iterable)

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]  # a TypeError, as it would give


class Listener(Protocol):
    def listening(self) -> bool:
        """False on other threads and inside a fetch, so that a batch is counted once."""

    def hand_over(self) -> bool:
        """In a forked process: stop listening, perhaps in favour of new hooks, and say so."""

    def open_pass(self, loader: Any) -> Pass | None: ...

    def fetch(self, current: Pass, call: Callable[[Any], Any], argument: Any, batch: bool) -> Any:
        """Time `call(argument)`, which returns a batch or else starts the pass."""


class LoaderHooks:
    def __init__(self, patches: Patches, listener: Listener) -> None:
        self._patches = patches
        self._listener = listener
        self._passes: WeakKeyDictionary[Any, Pass | None] = WeakKeyDictionary()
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
                self._patches.override(base, "__init_subclass__", partial(self._hook_new, base))
                self._hook_class(base, base)

    def _hook_class(self, base: type, cls: type) -> None:
        """Hooks each `__iter__` from `cls` down: a subclass may add its own work to the wait."""
        owner = next(each for each in cls.__mro__ if "__iter__" in vars(each))
        if owner is cls or not issubclass(owner, base):  # its own, or a mixin's
            self._patches.override(cls, "__iter__", self._hook_iter)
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

    def _open(self, loader: Any) -> Pass | None:
        self._hook_loaders()  # the watched cell may have imported fastai or Accelerate
        return self._listener.open_pass(loader)

    def _hook_iter(self, original: Any) -> Any:
        @uncompiled
        @wraps(original)
        def start(loader: Any) -> Any:
            __tracebackhide__ = True
            if not self._listener.listening():
                return original(loader)
            if self._listener.hand_over():
                return iter(loader)
            if (current := self._open(loader)) is None:
                return original(loader)
            iterator = self._listener.fetch(current, original, loader, False)
            # Trainers check the type of torch's own iterator, so it is not wrapped.
            if isinstance(iterator, LoaderIterator):
                self._passes[iterator] = current
                return iterator
            if isinstance(loader, DataLoader) and not isinstance(iterator, GeneratorType):
                return iterator
            return self._timed(current, iterator)

        return start

    def _hook_next(self, original: Any) -> Any:
        @uncompiled
        @wraps(original)
        def advance(iterator: Any) -> Any:
            __tracebackhide__ = True
            if not self._listener.listening():
                return original(iterator)
            current = self._passes.get(iterator)
            if current is None:  # it was started before the watch
                current = self._passes[iterator] = self._open(iterator)
            if current is None:
                return original(iterator)
            return self._listener.fetch(current, original, iterator, True)

        return advance

    @uncompiled
    def _timed(self, current: Pass, iterator: Iterator[Any]) -> Iterator[Any]:
        __tracebackhide__ = True
        listening, fetch = self._listener.listening, self._listener.fetch
        try:
            while True:
                yield fetch(current, next, iterator, True) if listening() else next(iterator)
        except StopIteration:
            return


def _hook_init(original: Any) -> Any:
    @uncompiled
    @wraps(original)
    def build(loader: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(loader, *args, **kwargs)
        note_origin(loader, sys._getframe(1))

    return build

"""A function or method that computes each result once."""

import functools
import hashlib
import inspect
import os
import sys
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from nbgpu._batches import same
from nbgpu._errors import NbgpuError
from nbgpu._items.changes import Allowance
from nbgpu._items.file_tracking import tracked_readers
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.ownership import is_users_class
from nbgpu._items.probe import CLOCK, WORKER
from nbgpu._items.replica import Replica
from nbgpu._items.stored_names import class_name
from nbgpu._stores.cache.codec import Names
from nbgpu._stores.cache.identity import Identity
from nbgpu._stores.cache.memo import Job, NotFixed, fetch
from nbgpu._stores.cache.options import Options
from nbgpu._stores.cache.tiers import Tiers

_defined = weakref.WeakValueDictionary[str, "CachedFunction"]()


class CachedFunction:
    """What `cache` returns for a function.

    Its key is its code and its arguments. Of an instance, only what the code reads counts.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = class_name(function if hasattr(function, "__qualname__") else type(function))
        self._forget_earlier_definition()
        self._tiers = Tiers(hashlib.sha256(self._name.encode()).hexdigest()[:16], options)
        self._signature = _signature(function)
        self._identity: Identity | None = None
        self._instances: dict[tuple[str, int], Identity] = {}
        self._is_method = self._has_repeated = False
        self._function, self._allowance = function, Allowance.for_data()
        self._checked_in: object = None

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        self._is_method = True
        return self if instance is None else types.MethodType(self, instance)

    def release(self) -> None:
        """Frees the RAM now. Later calls fill it again."""
        self._tiers.clear()

    def __repr__(self) -> str:
        return self._tiers.table(self._name.partition(":")[2])

    def __reduce__(self) -> Any:
        """Pickled, it goes without its items. A spawned worker finds them by the name."""
        module, _, path = self._name.partition(":")
        found: Any = sys.modules.get(module)
        for step in path.split("."):
            found = getattr(found, step, None)
        return path if found is self else (CachedFunction, (self.__wrapped__, self._tiers.options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given, instances = self._describe(args, kwargs)
        if self._identity is None or self._identity.is_outdated():
            self._identity = self._identify(self._add_code, self._identity)
            self._function = self.__wrapped__
            if self._tiers.disk is not None and (spies := tracked_readers(self._identity.builtins)):
                self._function = Replica(self.__wrapped__, spies, private=False).root
        known = [self._identity, *instances]
        job = Job(
            functools.partial(self._compute, known, args, kwargs),
            [given.finish(), *(identity.digest for identity in known)],
            Names([*given.classes, *(kind for i in known for kind in i.names.classes.values())]),
            [*given.generators, *(generator for i in known for generator in i.generators)],
            given.paths,
            [file for identity in known for file in identity.files],
            any(identity.may_hide_draws for identity in known),
        )
        try:
            result, outcome = fetch(self._tiers, job)
            if self._is_due_a_check(known) and outcome != "computed":
                with self._allowance.spending():
                    if not same(job.compute(), result):
                        raise NotFixed(result)
        except NotFixed:
            raise NbgpuError(
                f"{self._name.partition(':')[2]} cannot be cached, since the same arguments give "
                "different results: it draws random numbers, or depends on the clock, a worker's "
                "seed or a count of calls. Cache only the fixed part (reading, decoding, "
                "resizing), and apply the random steps to what that returns."
            ) from None
        return result

    def _compute(self, known: list[Identity], args: Any, kwargs: Any) -> Any:
        try:
            result = self._function(*args, **kwargs)
        finally:
            moves_state = [identity.accept() for identity in known]
        if any(moves_state) and not self._has_repeated:  # it may count its calls
            self._has_repeated = True
            if not same(self._compute(known, args, kwargs), result):
                self._has_repeated = False
                raise NotFixed(result)
        return result

    def _is_due_a_check(self, known: list[Identity]) -> bool:
        """Whether the code names the clock or its worker, and that has moved on."""
        called = set[str]().union(*(identity.called for identity in known))
        second = called & CLOCK and int(time.time())
        worker = called & WORKER and (os.getpid(), torch.initial_seed())
        now = second, worker
        last, self._checked_in = self._checked_in, now
        return any(now) and now != last and self._allowance.is_left()

    def _describe(self, args: Any, kwargs: Any) -> tuple[Fingerprint, list[Identity]]:
        """The plain arguments together, and each object of the user's own, such as `self`."""
        key, given, instances = self._tiers.options.key, Fingerprint(), []
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        if callable(key):
            given.add_argument(_call_key(key, args, kwargs))
            given.paths += [str(a) for a in arguments.values() if isinstance(a, str | os.PathLike)]
            arguments = {}
        elif key is not None and self._is_method:
            del arguments[next(iter(arguments))]
        for name, value in arguments.items():
            is_instance = is_users_class(type(value)) and type(value).__weakrefoffset__
            given.add_argument((name.encode(), None if is_instance else value))
            if is_instance:
                instances.append(self._instance(name, value))
        if given.opaque:
            raise NbgpuError(
                f"nbgpu.cache cannot tell one {type(given.opaque[0]).__name__} from another. "
                "Pass plain values, such as paths and numbers, or add key=: a function that takes "
                "the same arguments, and returns a name for the item."
            )
        return given, instances

    def _instance(self, name: str, value: Any) -> Identity:
        slot = name, id(value)
        last = self._instances.get(slot)
        if last is None or last.is_outdated():
            if last is None:
                weakref.finalize(value, _drop, weakref.ref(self), slot).atexit = False
            function = self.__wrapped__
            self._instances[slot] = self._identify(
                lambda f: f.argument(function, name, value), last
            )
        return self._instances[slot]

    def _identify(self, describe: Callable[[Fingerprint], None], last: Identity | None) -> Identity:
        describe(fingerprint := Fingerprint())
        identity = Identity(fingerprint, self._tiers, last)
        identity.names = identity.class_names  # parts would keep `self` alive
        return identity

    def _add_code(self, fingerprint: Fingerprint) -> None:
        fingerprint.add(self.__wrapped__)
        fingerprint.add(self._tiers.options.key)

    def _forget_earlier_definition(self) -> None:
        """Frees the cache of the function that this one replaces.

        After a cell is run again, old instances or the output history may hold the old one.
        """
        if isinstance(self.__wrapped__, types.FunctionType) and "<" not in self._name:
            earlier = _defined.get(self._name)
            if earlier is not None and earlier.__wrapped__ is not self.__wrapped__:
                earlier.release()
            _defined[self._name] = self


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise NbgpuError(
            f"{function.__name__} is a generator or an async function, which cannot be cached. "
            "Cache a plain function that returns one item."
        )
    try:
        return inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # written in C
        return inspect.signature(lambda *args, **kwargs: None)


def _call_key(key: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return key(*args, **kwargs)
    except TypeError as error:
        raise NbgpuError(
            f"key= failed: {error}. It must take the cached function's arguments, self included."
        ) from error


def _drop(function: "weakref.ref[CachedFunction]", slot: tuple[str, int]) -> None:
    if (alive := function()) is not None:
        alive._instances.pop(slot, None)

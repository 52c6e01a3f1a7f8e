"""The one change detector: has anything that a `Fingerprint` reached been changed since?

Names and short containers are compared in microseconds, so at every reading. Long containers,
arrays, tables and the files that they list are compared in full, as often as their cost allows.
"""

import operator
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, islice
from pathlib import PurePath
from types import CellType, ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from nbgpu._items.parts import SCALARS, SHORT, Internal, slots_of, value_in
from nbgpu._items.rng import is_generator
from nbgpu._items.snapshots import columns, files_unchanged, is_table, unchanged, version_of
from nbgpu._items.workers import Passes

Ignored = Collection[int | tuple[int, object]]  # ids of containers, and (id of an owner, a name)

CHECKING_SHARE = 0.005  # of the time that passes; two loaders, with two checks each, take 2%
_HEAD_START = 0.1  # seconds of checking that are allowed before any have been earned
_QUICK_ITEM = 0.005  # seconds
_FREE_SECONDS = 0.003  # the cheapest comparisons are made in every epoch, up to this
_SHORTEST_PATIENCE = 0.001
_SMALL_ARRAY = 4096  # values


class Allowance:
    """The time that a check may take: a share of what passes, of which `savings` can be put by.

    It starts with those, or else in `debt`.
    """

    def __init__(self, savings: float, debt: float = 0) -> None:
        self._savings, self._credit = savings, -debt if debt else savings
        self._since = time.perf_counter()

    @classmethod
    def for_data(cls) -> Self:
        return cls(_HEAD_START)

    @classmethod
    def for_items(cls, seconds: float) -> Self:
        """An allowance for items that take so long. A slow one could outlast a fixed epoch."""
        return cls(_HEAD_START / 3, debt=seconds if seconds > _QUICK_ITEM else 0)

    def is_left(self) -> bool:
        now = time.perf_counter()
        self._credit = min(self._savings, self._credit + CHECKING_SHARE * (now - self._since))
        self._since = now
        return self._credit > 0

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._credit -= time.perf_counter() - started


@dataclass(frozen=True)
class Change:
    """What has changed, by name. A removal sets it to None, as people do to free memory."""

    name: str
    is_removal: bool = False


class _Look(NamedTuple):
    """What a quick look sees. It holds the objects, so that no id can be used again."""

    bound: list[object]
    values: list[object]
    lengths: list[int]
    entries: list[object]


@dataclass(eq=False)
class _Comparison:
    """A slow check of one piece of data against what it was."""

    name: str
    is_same: Callable[[], bool]
    seconds: float = 0.0


class Changes(Internal):
    """Notices changes to what it watches.

    Tell it what to watch, then `start`. `ignored` is what reading an item changes by itself.
    """

    def __init__(self, ignored: Ignored = ()) -> None:
        self._ignored, self._muted, self._name = ignored, 0, "The dataset"
        # Kept in parallel lists, so that one call in C goes through each.
        self._getters: list[Callable[[str], object]] = []
        self._keys: list[str] = []
        self._values: list[Callable[[], object]] = []
        self._containers: list[Collection[object]] = []
        self._names: dict[str, list[str]] = {"keys": [], "values": [], "containers": []}
        self._data: list[tuple[str, Any]] = []
        self._indices: set[int] = set()  # read since the last thorough look
        self._passes = Passes()
        self._paths: list[str | PurePath] = []

    def get(self, owner: object, space: Mapping[str, Any], name: str, default: object) -> Any:
        """`space[name]`, which is watched from now on, as an attribute or a global of `owner`."""
        if not self._muted and (id(owner), name) not in self._ignored:
            last = self._name
            self._watch_key(space.get, name, name if owner is space else _full_name(owner, name))
            self._name = self._name if name in space else last
        return space.get(name, default)

    def watch_slots(self, owner: object) -> None:
        """Watches the attributes that a class with `__slots__` keeps outside a `__dict__`."""
        for name in () if self._muted else slots_of(owner):
            if (id(owner), name) not in self._ignored:
                self._watch_key(
                    lambda key: getattr(owner, key, None), name, _full_name(owner, name)
                )

    def watch_names(self, owner: object, left_out: Collection[str] = ()) -> None:
        """Watches for attributes being added or deleted."""
        names = vars(owner).keys()
        ignored = {key[1] for key in self._ignored if type(key) is tuple and key[0] == id(owner)}
        name = f"An attribute of {type(owner).__name__}"
        self.watch_value(partial(operator.sub, names, {*left_out, *ignored}), name)

    def watch_value(self, value: Callable[[], object], name: str = "") -> None:
        """Watches what `value` gives. Without a name, it goes by the last one that was got."""
        if not self._muted:
            self._name = name or self._name
            self._values.append(value)
            self._names["values"].append(self._name)

    def watch_cell(self, cell: CellType, name: str) -> None:
        """Watches a closure's variable."""
        if not self._muted and id(cell) not in self._ignored:
            self._watch_key(lambda _: value_in(cell), name, name)

    def watch(self, data: Any) -> None:
        """Watches a container, an array or a pandas table for edits in place."""
        if self._muted or id(data) in self._ignored:
            return
        if isinstance(data, torch.Tensor):
            self.watch_value(partial(version_of, data))
        elif isinstance(data, np.ndarray):
            step = 1 if data.size <= _SMALL_ARRAY else data.size // 16 + 1
            self.watch_value(lambda: data.flat[::step].tobytes())
        elif is_table(data) or len(data) > SHORT:
            self.watch_value(lambda: data.shape if is_table(data) else len(data))
        else:
            for entries in (data, data.values()) if isinstance(data, dict) else (data,):
                self._containers.append(entries)
                self._names["containers"].append(self._name)
            return
        self._data.append((self._name, data))

    def watch_file(self, entry: object) -> None:
        """Watches the file that an entry of a list names, if it does."""
        if not self._muted and isinstance(entry, str | PurePath):
            self._paths.append(entry)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Watches nothing in the block: `watch` covers a long container's entries more cheaply."""
        self._muted += 1
        try:
            yield
        finally:
            self._muted -= 1

    def start(self) -> None:
        """Takes everything as it is now to be unchanged."""
        self._comparisons: list[_Comparison] = []
        for name, data in self._data:
            for part in columns(data) if is_table(data) else [lambda data=data: data]:
                self._compare(name, partial(unchanged, part, self._paths))
        self._compare("A file", partial(files_unchanged, self._paths))
        self.files_are_same = self._comparisons[-1].is_same
        self._data, self._paths, self._allowance = [], [], Allowance.for_data()
        seconds = sum(each.seconds for each in self._comparisons)
        self._patience = max(seconds / CHECKING_SHARE, _SHORTEST_PATIENCE)
        self._compared, self._process = time.perf_counter(), os.getpid()
        self.accept()

    def accept(self) -> None:
        """Accepts what a reading has just set, such as a file that it opened on first use.

        It cannot tell who set it, so the user's loop must not have run since the last look.
        """
        self._before = self._now()

    def quick(self) -> Change | None:
        """A change that shows without going through the data."""
        now, was = self._now(), self._before
        if now.lengths != was.lengths or not all(map(operator.is_, now.entries, was.entries)):
            pairs = zip(self._containers, was.lengths, strict=True)
            entries = iter(was.entries)
            differs = ([*map(id, c)] != [*map(id, islice(entries, n))] for c, n in pairs)
            return Change(next(compress(self._names["containers"], differs), "A list"))
        if not all(map(operator.is_, now.bound, was.bound)):
            for name, new, old in zip(self._names["keys"], now.bound, was.bound, strict=True):
                if new is not old and not _is_as_good(new, old):
                    return Change(name, is_removal=new is None)
        if now.values != was.values:
            are_new = map(operator.ne, now.values, was.values)
            return Change(next(compress(self._names["values"], are_new)))
        return None

    def poll(self, index: int | None = None) -> Change | None:
        """For each reading: a quick look, and a thorough one when enough time has passed.

        Not every loader says when an epoch starts. A DataLoader's new pass shows it, and else an
        index that comes again is a sign.
        """
        if index is not None and self._passes.has_new():
            change = self.thorough()
        elif index in self._indices and self._allowance.is_left():
            with self._allowance.spending():
                change = self.thorough()
        else:
            is_due = time.perf_counter() - self._compared > self._patience
            is_due |= os.getpid() != self._process
            change = self._compare_all() if is_due else self.quick()
        if index is not None:
            self._indices.add(index)
        return change

    def thorough(self) -> Change | None:
        """For each epoch: every cheap comparison, and the costly ones in turn."""
        self._indices.clear()
        return self._compare_all()

    def _watch_key(self, getter: Callable[[str], object], key: str, name: str) -> None:
        self._name = name
        self._getters.append(getter)
        self._keys.append(key)
        self._names["keys"].append(name)

    def _now(self) -> _Look:
        return _Look(
            [*map(operator.call, self._getters, self._keys)],
            [*map(operator.call, self._values)],
            [*map(len, self._containers)],
            [*chain.from_iterable(self._containers)],
        )

    def _compare_all(self) -> Change | None:
        if change := self.quick():
            return change
        free, costly = _FREE_SECONDS, []
        for comparison in sorted(self._comparisons, key=lambda each: each.seconds):
            if (free := free - comparison.seconds) < 0:
                costly.append(comparison)
            elif not comparison.is_same():
                return Change(comparison.name)
        for comparison in [each for each in self._comparisons if each in costly]:
            if self._allowance.is_left():
                with self._allowance.spending():
                    if not comparison.is_same():
                        return Change(comparison.name)
                self._comparisons.remove(comparison)
                self._comparisons.append(comparison)  # the others go first next time
        self._compared, self._process = time.perf_counter(), os.getpid()
        return None

    def _compare(self, name: str, prepare: Callable[[], list[Callable[[], bool]]]) -> None:
        for is_same in prepare():
            started = time.thread_time()
            is_same()
            self._comparisons.append(_Comparison(name, is_same, time.thread_time() - started))


def _full_name(owner: object, name: str) -> str:
    home = owner if isinstance(owner, type | ModuleType) else type(owner)
    return f"{home.__name__}.{name}"


def _is_as_good(new: object, old: object) -> bool:
    """Whether one value can replace another. What is kept has drawn from no generator."""
    is_equal = isinstance(new, SCALARS) and type(new) is type(old) and new == old
    return is_equal or (is_generator(new) and is_generator(old))

"""Reading a few items of a replica, to learn about a source without leaving a trace."""

import functools
import random
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import GeneratorType
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import DataLoader

from nbgpu._batches import copied, same
from nbgpu._errors import NbgpuError
from nbgpu._items.changes import Changes, Ignored
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.parts import Internal, Parts, package
from nbgpu._items.replica import Replica
from nbgpu._items.rng import Generators
from nbgpu._items.slots import assign, value_of
from nbgpu._items.source import Item, Read, Source
from nbgpu._items.workers import Indexed, as_it_is, can_fork, start_worker, stop
from nbgpu._one_off import one_off

SAMPLE_SIZE = 8
_LEAST_SAMPLE, _ITEMS_PER_SAMPLED, _SLOW_SECONDS = 3, 64, 5e-3
# Names that give a value which no generator's state shows, and which two quick readings share.
CLOCK = {"time", "time_ns", "now", "utcnow", "today"}
WORKER = {"get_worker_info", "initial_seed", "getpid", "current_process"}
_EPOCHS_AHEAD = (1, 1, 1, 7, 1000)  # counters are wound forward by each of these in turn


class StatefulError(NbgpuError):
    """Reading an item takes something from an iterator, so no two readings are alike."""


class Advanced(BaseException):
    """An untouchable iterator was used. As no `Exception`, it gets past the dataset's handlers."""


class _Untouchable:
    """Stands for an iterator in a replica: it could neither be copied nor be put back."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        raise Advanced


class _Reading(NamedTuple):
    item: Item
    has_drawn: bool
    mark: object  # of the generators, after it
    seconds: float


class Probe(Internal):
    """A replica of `source`, as `copy`, and what reading it shows. Read it inside `quietly()`."""

    def __init__(self, source: Source, *, spares_iterators: bool = True) -> None:
        self.source, self.parts = source, Parts(source)
        substitutes = untouchable_iterators(self.parts) if spares_iterators else {}
        self.replica = Replica(source, substitutes, parts=self.parts)
        self.copy = self.replica.root
        self.sample = self.spread(SAMPLE_SIZE)
        self._readings: dict[int, _Reading] = {}
        self.kept: dict[int, Item] = {}  # what `keep` last read, and the seconds of each
        self.kept_seconds: list[float] = []

    @functools.cached_property
    def generators(self) -> Generators:
        # A few of the user's own may still be reached, as through `super()`.
        copies = [self.replica.to_copies[id(part)] for part in self.parts]
        return Generators(
            {id(p): p for p in (*copies, *self.parts)}.values(), unseeded=self.parts.by_id
        )

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """What the source's code names and reaches."""
        return Fingerprint(hashing=False).add_source(self.source)

    @property
    def item_seconds(self) -> float:
        """The time of the quickest reading so far, which noise has slowed the least."""
        return min((reading.seconds for reading in self._readings.values()), default=0.0)

    def spread(self, count: int) -> list[int]:
        """Indices from all over the source, which is often sorted by class or size."""
        length = len(self.source)
        if length <= count:
            return list(range(length))
        return [0, length - 1, *random.Random(count).sample(range(1, length - 1), count - 2)]

    def trim_sample(self) -> None:
        """Samples fewer of a few slow items, where the probe would cost as much as an epoch."""
        count = max(_LEAST_SAMPLE, len(self.source) // _ITEMS_PER_SAMPLED)
        are_slow = (self._expected(index).seconds > _SLOW_SECONDS for index in self.sample[:count])
        if self.sample == self.spread(SAMPLE_SIZE) and all(are_slow):
            del self.sample[count:]

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Hides the block from a watch, and takes back its random draws."""
        with one_off(), self.generators.preserved():
            yield

    def read(self, index: int, read: Read | None = None) -> Item:
        """Reads an item of the replica, and names it if that fails."""
        try:
            return (read or self.copy.read)(index)
        except Advanced:
            raise StatefulError(
                f"This {self.source.name} takes values from an iterator as its items are read, so "
                "they differ in each epoch and cannot be kept. Work them out from the index."
            ) from None
        except NbgpuError:
            raise
        except Exception as error:
            raise self.source.failure(index, error) from error

    def keep(self, fixed: Read) -> dict[int, Item]:
        """Reads the sample's fixed parts, and holds them for whoever sizes a store."""
        self.kept, self.kept_seconds = {}, []
        for index in self.sample:
            started = time.perf_counter()
            self.kept[index] = self.read(index, fixed)
            self.kept_seconds.append(time.perf_counter() - started)
        return self.kept

    def first_reading(self, index: int) -> Item:
        return self._expected(index).item

    def draws(self, index: int, read: Read | None = None) -> bool:
        """Whether reading this item moves a generator."""
        return (self._seeded(index, read) if read else self._expected(index)).has_drawn

    def agrees(self, index: int, read: Read | None = None) -> bool:
        """Whether `read` gives the item's first reading and its draws, under equal seeds."""
        # `read` goes first, so that it cannot lean on what the source has just left behind.
        ours, theirs = self._seeded(index, read), self._expected(index)
        return ours.mark == theirs.mark and same(ours.item, theirs.item)

    def scratch(self) -> Ignored:
        """What reading changes in the user's objects, such as a file opened on first use."""
        originals = self.replica.to_originals
        slots = [(originals[id(holder)], key) for holder, key in self.replica.modified()]
        return {(id(holder), key) for holder, key in slots} | {id(holder) for holder, _ in slots}

    def changes(self) -> Changes:
        """A detector of changes to the source from now on. It is good for `quick()` looks only."""
        fingerprint = Fingerprint(ignored=self.scratch(), hashing=False).add_source(self.source)
        fingerprint.changes.accept()
        return fingerprint.changes

    def counts_reads(self, read: Read) -> bool:
        """Whether items depend on a number that `read` moves, as on a count of calls.

        Such a number may change nothing for epochs, so it is wound forward to see.
        """
        slots = [slot for slot in self.replica.modified() if _is_number(value_of(slot))]
        if not slots:
            return False
        self.read(index := self.sample[0], read)
        starts = [(slot, copied(value_of(slot))) for slot in slots]
        self.read(index, read)
        steps = [
            (slot, value_of(slot) - was) for slot, was in starts if not same(value_of(slot), was)
        ]
        try:
            for epochs in _EPOCHS_AHEAD if steps else ():
                with suppress(NbgpuError, OverflowError):  # no run could have got so far
                    for slot, step in steps:
                        assign(slot, value_of(slot) + step * epochs * len(self.source))
                    if not self.agrees(index):
                        return True
            return False
        finally:
            for slot, was in starts:
                assign(slot, was)

    def follows_order(self) -> bool:
        """Whether items depend on those before them, as with a vocabulary that grows."""
        # Albumentations' steps note their latest draw, and never look at it again.
        if all(package(holder) == "albumentations" for holder, _ in self.replica.modified()):
            return False
        backwards = Probe(self.source)
        return not all(
            same(backwards._expected(index).item, self._expected(index).item)
            for index in reversed(self.sample)
        )

    def follows_clock(self) -> bool:
        """Whether items that name the clock change with its next second."""
        if not CLOCK & self.fingerprint.names:
            return False
        wait_for_next_second()
        return not all(map(self.agrees, self.sample[:3]))

    def differs_in_workers(self, excused: Callable[[], object] = bool) -> bool:
        """Whether real workers, after `worker_init_fn`, make other items than this process.

        One in which `excused()` is true may make others, unless the code asks for its worker.
        """
        source, names_worker = self.source, bool(WORKER & self.fingerprint.names)
        if not (self.sample and (names_worker or source.worker_init)) or not can_fork():
            return names_worker and bool(self.sample)
        expected = {index: self._expected(index).item for index in self.sample[:3]}

        def agrees(_: int) -> bool:
            probe = Probe(source)
            items = {index: probe._seeded(index, None).item for index in expected}
            return (bool(excused()) and not names_worker) or same(items, expected)

        count = 1 if self.parts.holds_open_files() else min(source.workers or 2, 2)
        with warnings.catch_warnings(action="ignore"):  # of more workers than cores
            loader = DataLoader(
                Indexed(agrees),
                None,
                sampler=range(count),
                collate_fn=as_it_is,
                num_workers=count,
                worker_init_fn=functools.partial(start_worker, source.dataset, source.worker_init),
                multiprocessing_context="fork",
            )
            answers = iter(loader)
        try:
            return not all(answers)
        except Exception:  # they cannot make the items at all
            return True
        finally:
            stop(answers)

    @functools.cached_property
    def why_workers_matter(self) -> str | None:
        """Why items would change with the number of workers or their lifetime, if so."""
        if "initial_seed" in self.fingerprint.names:  # a comparison under equal seeds hides this
            return "its items may depend on their worker's seed, which these settings would change"
        try:
            with self.quietly():
                for index in self.sample[:1]:
                    # Hidden randomness also differs between readings, but between replicas too.
                    is_repeatable = self.agrees(index) and not self.counts_reads(self.copy.read)
                    if not is_repeatable and self._starts_alike(index):
                        return "its items depend on how many have been read"
                # With neither, workers can only give it fresh draws where it had none.
                if (self.source.workers or self.source.worker_init) and self.differs_in_workers():
                    return "its items depend on the worker that makes them"
        except StatefulError:
            return "reading its items uses up an iterator"
        except NbgpuError:  # only a trial can tell
            return None
        return None

    def _starts_alike(self, index: int) -> bool:
        first, second = (Probe(self.source)._expected(index).item for _ in range(2))
        return same(first, second)

    def _expected(self, index: int) -> _Reading:
        reading = self._readings.get(index) or self._seeded(index, None)
        if index in self.sample:
            self._readings[index] = reading
        return reading

    def _seeded(self, index: int, read: Read | None) -> _Reading:
        self.generators.seed(index)
        before, started = self.generators.mark(), time.perf_counter()
        item = self.read(index, lambda index: copied((read or self.copy.read)(index)))
        seconds, after = time.perf_counter() - started, self.generators.mark()
        return _Reading(item, after != before, after, seconds)


def wait_for_next_second() -> None:
    """Sleeps until code that goes by `int(time.time())` would give another result."""
    time.sleep(1.01 - time.time() % 1)


def untouchable_iterators(parts: Parts) -> dict[int, object]:
    """A replica's substitutes for the iterators among `parts`, which raise `Advanced`."""
    return {id(part): _Untouchable() for part in parts if _is_iterator(part)}


def _is_iterator(part: object) -> bool:
    """Whether it is an iterator that a replica cannot copy.

    Files and cursors are read by position, and one written in Python is copied.
    """
    is_in_c = isinstance(part, Iterator) and type(part).__dictoffset__ == 0
    return isinstance(part, GeneratorType) or (is_in_c and not hasattr(part, "close"))


def _is_number(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "iuf"
    if isinstance(value, torch.Tensor):
        return value.dtype != torch.bool
    return type(value) in (int, float)

"""Recording one pass of a stream, which must end, fit, and be what any other pass would be."""

import bisect
import dis
import inspect
import io
import itertools
import pickle
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from nbgpu._batches import same
from nbgpu._errors import NbgpuError
from nbgpu._items.changes import Changes
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.packing import Packer, decoded
from nbgpu._items.parts import Internal, package
from nbgpu._items.probe import CLOCK, Advanced, Probe, wait_for_next_second
from nbgpu._items.rng import Generators
from nbgpu._items.slots import assign, value_of
from nbgpu._items.source import Item, Source
from nbgpu._items.workers import can_fork, start_worker, stop, with_settings
from nbgpu._one_off import Progress
from nbgpu._units import format_bytes

_PATIENCE_SECONDS = 20  # after which a stream of unknown length is taken to have no end
_COMPARED, _COMPARING_SECONDS = 256, 0.5  # of a second pass, if nothing makes it suspect
_OVERHEAD = 80  # bytes that Python takes to hold a packed batch
_SAMPLED = 16  # items, from which the size of a stream of known length is estimated
_MANY_PASSES = 1009  # a prime, so that it shows a count that is taken modulo something
_USE_LESS = "Preload a part of it, list(itertools.islice(dataset, n)), or use nbgpu.prefetch."
Pass = Generator[tuple[int, bytes], None, None]  # each batch's size, and its items as bytes


def is_stream(dataset: object) -> bool:
    """Whether it is an iterator or an `IterableDataset`.

    A DataPipe does not count: only a loader that holds it can shard and shuffle it.
    """
    is_iterator = isinstance(dataset, Iterator) and not hasattr(dataset, "__getitem__")
    return (is_iterator or isinstance(dataset, IterableDataset)) and not isinstance(
        dataset, IterDataPipe
    )


class Stream(Source):
    """A source whose one item is a whole pass. A bare stream is read in this process."""

    def __init__(self, dataset: object, loader: DataLoader[Any] | None = None) -> None:
        self.dataset, self._settings = dataset, _Settings(loader)

    @property
    def loader(self) -> DataLoader[Any] | None:
        return self._settings.loader

    def __len__(self) -> int:
        return 1

    def read(self, index: int) -> Item:
        return iter(self.dataset)


class _Settings(Internal):
    """A loader as it is now, out of a replica's reach."""

    def __init__(self, loader: DataLoader[Any] | None) -> None:
        self.loader = None if loader is None else with_settings(loader)


class _Differs(Exception):
    """Another pass would not give the same items. Its argument says why."""


class _TokenPickler(pickle.Pickler):
    """For builtin types and tensors of token ids, many times quicker than a `Packer`."""

    def reducer_override(self, value: Any) -> Any:
        if value is _token_ids:
            return NotImplemented
        if type(value) is not torch.Tensor or value.dtype != torch.int64 or value.ndim > 1:
            raise TypeError
        return _token_ids, (value.numpy().tobytes(), value.ndim)


def _token_ids(raw: bytes, ndim: int) -> torch.Tensor:
    ids = np.frombuffer(bytearray(raw), np.int64)
    return torch.from_numpy(ids if ndim else ids.reshape(()))


class _Guarded(IterableDataset[Item]):
    """A replica of a stream. It notices draws in whichever process reads it."""

    def __init__(self, probe: Probe, *, may_draw: bool) -> None:
        self._probe, self._may_draw = probe, may_draw

    def __iter__(self) -> Iterator[Item]:
        before = self._probe.generators.mark()
        try:
            for count, item in enumerate(self._probe.copy.read(0), 1):
                if count.bit_count() == 1:  # ever more seldom, since a draw stays visible
                    self._check(before)
                yield item
        except Advanced:
            raise _Differs("it is used up by one pass") from None
        self._check(before)

    def _check(self, before: object) -> None:
        if not self._may_draw and self._probe.generators.mark() != before:
            raise _Differs("it draws random numbers")


class RecordedPass(Internal):
    """One pass of a stream, as a dataset. The loader's batches lie between its `bounds`."""

    def __init__(self, stream: Stream, room: int, *, freeze: bool) -> None:
        self.stream, self.bounds = stream, [0]
        self.changes: Changes | None = None
        self._packer, self._packs, self._opened = Packer(), list[bytes](), dict[int, Item]()
        probe = Probe(stream, spares_iterators=not freeze)
        try:
            with probe.quietly(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
                read = self._reader(probe, stack, may_draw=freeze)
                self._record(read, room)
                if not freeze:
                    self._verify(probe, read)
        except BaseException as error:
            self._packs = []  # a notebook keeps the traceback
            if isinstance(error, NbgpuError) or not isinstance(error, Exception):
                raise
            raise self._refusal(error) from (None if isinstance(error, _Differs) else error)

    def __len__(self) -> int:
        return self.bounds[-1]

    def __getitem__(self, index: int) -> Item:
        if index not in self._opened:
            number = bisect.bisect_right(self.bounds, index) - 1
            items = self._packer.loads(self._packs[number])
            self._opened = dict(enumerate(items, self.bounds[number]))
        return self._opened.pop(index)

    def forget(self) -> None:
        """Keeps only the first batch, for `starts_alike`."""
        self._packs, self._opened = self._packs[:1] if self.changes else [], {}

    def starts_alike(self) -> bool | None:
        """Whether the stream still starts as it did. None if it can no longer be read."""
        probe = Probe(self.stream)
        with suppress(Exception), probe.quietly(), ExitStack() as stack:
            return self._repeats(self._reader(probe, stack, may_draw=True), most=1)
        return None

    def _reader(self, probe: Probe, stack: ExitStack, *, may_draw: bool) -> Callable[[], Pass]:
        for part in probe.parts:  # a replica shares open files
            if isinstance(part, io.IOBase) and not may_draw:
                with suppress(OSError, ValueError):
                    stack.callback(part.seek, part.tell())
        guarded, own = _Guarded(probe, may_draw=may_draw), self.stream.loader
        if own is None:
            return lambda: (self._packed([item]) for item in guarded)
        init = partial(start_worker, probe.copy.dataset, own.worker_init_fn)
        pack = self._packed if own.batch_sampler is not None else lambda item: self._packed([item])
        ours = {"dataset": guarded, "worker_init_fn": init, "collate_fn": pack}
        ours |= {"multiprocessing_context": "fork"} if can_fork() else {}
        loader = with_settings(own, **ours, generator=None, pin_memory=False)
        stack.callback(lambda: stop(loader._iterator, persistent=True))
        return partial(_pass_of, loader)

    def _packed(self, items: list[Item]) -> tuple[int, bytes]:
        try:
            _TokenPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(items)
            return len(items), file.getvalue()
        except (RuntimeError, TypeError):
            return len(items), self._packer.dumps(decoded(items))

    def _record(self, read: Callable[[], Pass], room: int) -> None:
        dataset, name, length, nbytes = self.stream.dataset, self.stream.name, 0, 0
        if _never_returns(getattr(type(dataset), "__iter__", None)):
            raise NbgpuError(f"This {name} never ends: its __iter__ loops for ever. {_USE_LESS}")
        with suppress(NotImplementedError, TypeError):
            length = len(dataset)
        deadline = time.perf_counter() + _PATIENCE_SECONDS
        bar = Progress(total=length or None, desc="Reading the stream", unit=" items")
        with bar, closing(read()) as batches:
            for count, pack in batches:
                self._packs.append(pack)
                self.bounds.append(len(self) + count)
                bar.update(count)
                nbytes += len(pack) + _OVERHEAD
                in_all = nbytes * length // len(self) if len(self) >= _SAMPLED else 0
                if (needed := max(nbytes, in_all)) > room:
                    raise NbgpuError(
                        f"This {name} will not fit: reading it takes {format_bytes(needed)} or "
                        f"more, and a stream may take {format_bytes(room)} of RAM. {_USE_LESS}"
                    )
                if len(self) > 2 * length and time.perf_counter() > deadline:
                    raise NbgpuError(
                        f"This {name} has not ended after {_PATIENCE_SECONDS} s and {len(self):,} "
                        "items. If it does end, give it a __len__, even a rough one, or preload "
                        f"list(dataset). {_USE_LESS}"
                    )

    def _verify(self, probe: Probe, read: Callable[[], Pass]) -> None:
        fingerprint, stream = Fingerprint(ignored=probe.scratch(), hashing=False), self.stream
        fingerprint.call(type(stream.dataset).__iter__, stream.dataset)
        # Hugging Face notes its position, which no pass starts from.
        state = [slot for slot in probe.replica.modified() if package(slot[0]) != "datasets"]
        if names_clock := bool(CLOCK & fingerprint.names):
            wait_for_next_second()
        is_suspect = state or names_clock or fingerprint.may_hide_draws
        numbers = [(slot, value_of(slot)) for slot in state if type(value_of(slot)) is int]
        Generators().seed(1)  # which changes `initial_seed`, and that of each worker
        if not self._repeats(read, most=None if is_suspect else _COMPARED):
            raise _Differs("it gives other items the second time, or is used up")
        counts = [slot for slot, was in numbers if value_of(slot) != was]  # a memo's stay put
        for slot in counts:  # a count of passes may change nothing for a while
            assign(slot, value_of(slot) + _MANY_PASSES)
        if counts and not self._repeats(read, most=_COMPARED):
            raise _Differs("it changes with the number of passes so far")
        for path in fingerprint.paths:
            fingerprint.changes.watch_file(path)
        self.changes = fingerprint.watched()

    def _repeats(self, read: Callable[[], Pass], most: int | None) -> bool:
        """Whether a new pass is the recorded one, in whole or in its first `most` items."""
        deadline, loads = time.perf_counter() + _COMPARING_SECONDS, self._packer.loads
        with closing(read()) as batches:
            pairs = itertools.zip_longest(self._packs, (pack for _, pack in batches))
            for number, (old, new) in enumerate(pairs, 1):
                if old != new and not (old and new and same(loads(old), loads(new))):
                    return False
                if most and (self.bounds[number] >= most or time.perf_counter() > deadline):
                    break
        return True

    def _refusal(self, error: Exception) -> NbgpuError:
        name = self.stream.name
        if not isinstance(error, _Differs):
            return NbgpuError(f"This {name} cannot be read: {type(error).__name__}: {error}")
        why = str(error).strip().rpartition(": ")[2]  # a worker's traceback may come first
        return NbgpuError(
            f"This {name} differs from pass to pass: {why}. Ways out:\n"
            "  - pass freeze=True, to keep one pass for every epoch\n"
            "  - to shuffle anew: nbgpu.preload(dataset, freeze=True).loader(n, shuffle=True)\n"
            "  - take a random step out of the stream, and pass it as batch_transform="
        )


def _pass_of(loader: DataLoader[Any]) -> Pass:
    batches = iter(loader)
    try:
        yield from batches
    finally:
        stop(batches)


def _never_returns(function: Any) -> bool:
    """Python leaves out the `return` of a generator whose loop has no way out."""
    steps = dis.get_instructions(function) if inspect.isgeneratorfunction(function) else None
    return steps is not None and not {"RETURN_VALUE", "RETURN_CONST"} & {s.opname for s in steps}

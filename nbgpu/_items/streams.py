"""Recording one pass of a stream, which must end, fit, and be what any other pass would be."""

import dis
import inspect
import io
import itertools
import pickle
import time
import warnings
from collections.abc import Iterator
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
from nbgpu._items.probe import CLOCK, Advanced, Probe
from nbgpu._items.replica import assign, value_of
from nbgpu._items.rng import Generators
from nbgpu._items.source import Item, Source
from nbgpu._items.workers import as_it_is, can_fork, start_worker, stop, with_settings
from nbgpu._one_off import Progress
from nbgpu._units import format_bytes

PATIENCE = 15.0  # seconds, for a stream that does not say how long it is
_COMPARED, _COMPARING_SECONDS = 256, 0.5  # of a second pass, if nothing makes it suspect
_OVERHEAD = 50  # bytes that Python takes to hold an item's
_SAMPLED, _MANY_PASSES = 16, 1009
_USE_LESS = "Preload a part, list(itertools.islice(dataset, n)), or hide its loading with prefetch."
Packs = list[bytes]


def is_stream(dataset: object) -> bool:
    """Not a DataPipe, which only a loader that holds it can shard and shuffle."""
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
    """Another pass would not give the same items."""


class _Tokens(pickle.Pickler):
    """For items of builtin types and tensors of token ids, many times quicker than a `Packer`."""

    @classmethod
    def dumps(cls, item: Item) -> bytes | None:
        with suppress(RuntimeError, TypeError):
            cls(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(item)
            return file.getvalue()
        return None

    def reducer_override(self, value: Any) -> Any:
        if value is _token_ids:
            return NotImplemented
        if type(value) is not torch.Tensor or value.dtype != torch.int64 or value.ndim > 1:
            raise TypeError
        return _token_ids, (value.numpy().tobytes(), value.ndim)


def _token_ids(raw: bytes, ndim: int) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(raw, np.int64).reshape((-1,) * ndim).copy())


class _Packing(IterableDataset[bytes]):
    """A stream's items as bytes. It notices draws in whichever process reads it."""

    def __init__(self, probe: Probe, packer: Packer, *, may_draw: bool) -> None:
        self._probe, self._packer, self._may_draw = probe, packer, may_draw

    def __iter__(self) -> Iterator[bytes]:
        generators = self._probe.generators
        before = generators.mark()
        try:
            for count, item in enumerate(self._probe.copy.read(0), 1):
                if count.bit_count() == 1 and not self._may_draw and generators.mark() != before:
                    raise _Differs
                yield _Tokens.dumps(item) or self._packer.dumps(decoded(item))
        except Advanced:
            raise _Differs from None
        if not self._may_draw and generators.mark() != before:
            raise _Differs


class RecordedPass(Internal):
    """One pass of a stream, as a dataset, with the `sizes` of the loader's batches."""

    def __init__(self, stream: Stream, room: int, *, freeze: bool) -> None:
        self.stream, self._packer, self._items = stream, Packer(), Packs()
        self.sizes: list[int] = []
        self.changes: Changes | None = None
        probe = Probe(stream, spares_iterators=not freeze)
        try:
            with probe.quietly(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
                loader = self._loader(probe, stack, may_draw=freeze)
                self._record(loader, room)
                if not freeze:
                    self._verify(probe, loader)
        except BaseException as error:
            self._items = []  # a notebook keeps the traceback
            if isinstance(error, NbgpuError) or not isinstance(error, Exception):
                raise
            raise self._refusal(error) from (None if isinstance(error, _Differs) else error)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Item:
        return self._packer.loads(self._items[index])

    def forget(self) -> None:
        """Keeps only the first batch, for `starts_alike`."""
        del self._items[self.sizes[0] if self.sizes and self.changes else 0 :]

    def starts_alike(self) -> bool | None:
        """Whether the stream still starts as it did. None if it can no longer be read."""
        probe = Probe(self.stream)
        with suppress(Exception), probe.quietly(), ExitStack() as stack:
            return self._repeats(self._loader(probe, stack, may_draw=True), most=len(self))
        return None

    def _loader(self, probe: Probe, stack: ExitStack, *, may_draw: bool) -> DataLoader[Any]:
        for part in probe.parts:  # a replica shares open files
            if isinstance(part, io.IOBase) and not may_draw:
                with suppress(OSError, ValueError):
                    stack.callback(part.seek, part.tell())
        packing, own = _Packing(probe, self._packer, may_draw=may_draw), self.stream.loader
        if own is None:
            return DataLoader(packing, _SAMPLED, collate_fn=as_it_is)
        init = partial(start_worker, probe.copy.dataset, own.worker_init_fn)
        ours = {"dataset": packing, "worker_init_fn": init, "collate_fn": as_it_is}
        ours |= {"multiprocessing_context": "fork"} if can_fork() else {}
        loader = with_settings(own, **ours, generator=None, pin_memory=False)
        stack.callback(lambda: stop(loader._iterator, persistent=True))
        return loader

    def _record(self, loader: DataLoader[Any], room: int) -> None:
        dataset, name, length, nbytes = self.stream.dataset, self.stream.name, 0, 0
        if _never_returns(getattr(type(dataset), "__iter__", None)):
            raise NbgpuError(f"This {name} never ends: its __iter__ loops for ever. {_USE_LESS}")
        with suppress(NotImplementedError, TypeError):
            length = len(dataset)
        deadline, promised = time.perf_counter() + PATIENCE, length * max(1, loader.num_workers)
        bar = Progress(total=length or None, desc="Reading the stream", unit=" items")
        with bar, closing(_batches(loader)) as batches:
            for packs in batches:
                self._items += packs
                self.sizes.append(len(packs))
                bar.update(len(packs))
                nbytes += sum(map(len, packs)) + _OVERHEAD * len(packs)
                in_all = nbytes * length // len(self) if len(self) >= _SAMPLED else 0
                if (needed := max(nbytes, in_all)) > room:
                    raise NbgpuError(
                        f"This {name} will not fit: reading it takes {format_bytes(needed)} or "
                        f"more, and RAM has room for {format_bytes(room)} of a stream. {_USE_LESS}"
                    )
                if len(self) > promised and time.perf_counter() > deadline:
                    raise NbgpuError(
                        f"This {name} has not ended after {len(self):,} items and {PATIENCE:.0f} "
                        "seconds, and may never. If it does end, give it a __len__ that says "
                        f"when, or pass list(dataset). If not: {_USE_LESS}"
                    )

    def _verify(self, probe: Probe, loader: DataLoader[Any]) -> None:
        fingerprint, stream = Fingerprint(ignored=probe.scratch(), hashing=False), self.stream
        fingerprint.call(type(stream.dataset).__iter__, stream.dataset)
        # Hugging Face notes its position, which no pass starts from.
        state = [slot for slot in probe.replica.modified() if package(slot[0]) != "datasets"]
        if names_clock := bool(CLOCK & fingerprint.names):
            time.sleep(1.01 - time.time() % 1)
        is_suspect = state or names_clock or fingerprint.may_hide_draws
        Generators().seed(1)  # which changes `initial_seed`, and that of each worker
        if not self._repeats(loader, most=None if is_suspect else _COMPARED):
            raise _Differs
        counts = [slot for slot in state if type(value_of(slot)) is int]
        for slot in counts:  # a count of passes may change nothing for a while
            assign(slot, value_of(slot) + _MANY_PASSES)
        if counts and not self._repeats(loader, most=_COMPARED):
            raise _Differs
        for path in fingerprint.paths:
            fingerprint.changes.watch_file(path)
        self.changes = fingerprint.watched()

    def _repeats(self, loader: DataLoader[Any], most: int | None) -> bool:
        """Whether a new pass is the recorded one, in whole or as it starts."""
        deadline, loads = time.perf_counter() + _COMPARING_SECONDS, self._packer.loads
        with closing(_batches(loader)) as batches:
            pairs = itertools.zip_longest(self._items, itertools.chain.from_iterable(batches))
            for old, new in itertools.islice(pairs, most):
                if old != new and not (old and new and same(loads(old), loads(new))):
                    return False
                if most and time.perf_counter() > deadline:
                    break
        return True

    def _refusal(self, error: Exception) -> NbgpuError:
        name = self.stream.name
        if not isinstance(error, _Differs):
            return NbgpuError(f"This {name} cannot be read: {type(error).__name__}: {error}")
        return NbgpuError(
            f"This {name} differs from pass to pass: it draws random numbers, keeps count, or is "
            "used up. Keeping one pass would freeze that. Ways out:\n"
            "  - pass freeze=True, to keep one pass for every epoch\n"
            "  - to shuffle anew: nbgpu.preload(dataset, freeze=True).loader(n, shuffle=True)\n"
            "  - take a random step out of the stream, and pass it as batch_transform="
        )


def _batches(loader: DataLoader[Any]) -> Any:
    batches = iter(loader)
    try:
        yield from (batch if isinstance(batch, list) else [batch] for batch in batches)
    finally:
        stop(batches)


def _never_returns(function: Any) -> bool:
    """Python leaves out the `return` of a generator whose loop has no way out."""
    steps = dis.get_instructions(function) if inspect.isgeneratorfunction(function) else None
    return steps is not None and not {"RETURN_VALUE", "RETURN_CONST"} & {s.opname for s in steps}

"""The plan that suits any source: keep the fixed part of each item."""

import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from nbgpu._augment.declining import NotBatched, refusal, remark
from nbgpu._batches import as_tensor, bytes_in, flatten, same
from nbgpu._items.packing import Packer
from nbgpu._items.probe import SAMPLE_SIZE, Probe
from nbgpu._items.reader import ItemReader
from nbgpu._items.shrink.shrinker import sizes_in
from nbgpu._items.source import Array, Item, Read
from nbgpu._items.split.pausing import PausingSplit
from nbgpu._machine.accelerator import is_cuda
from nbgpu._machine.host import usable_cores
from nbgpu._marks import IGNORED, marked
from nbgpu._stores.batched.rest import is_fastais
from nbgpu._stores.budget import budget_on
from nbgpu._stores.preload.augmented import AugmentedWriter, rest_of
from nbgpu._stores.preload.filling import read_all, workers_for
from nbgpu._stores.preload.packed import PackedWriter
from nbgpu._stores.preload.plan import Plan, PreloadOptions, Storage, ensure_all_fit
from nbgpu._stores.preload.sequences.storage import SequenceWriter
from nbgpu._stores.preload.table import Irregular
from nbgpu._stores.preload.table_writer import TableWriter, layouts

_RUN_BYTES, _RUN_SECONDS, _RUN_ITEMS = 2_000_000, 0.2, 512
_MAX_SURPRISES = 4
_MAX_NUMBERS = 16
# Roughly twice what it takes to fetch one kept item.
_FETCH_SECONDS, _FETCH_SECONDS_PER_BYTE = 2e-4, 5e-10
_UNSTACKABLE = Irregular, RuntimeError, TypeError, ValueError  # the last three are torch's
_LARGE_SIDE = 256
_SHRINK = (
    f"Or pass shrink={_LARGE_SIDE} to scale the images down to that side, which changes pixels."
)
_WAYS_OUT = (
    "take the random step out of the dataset, and pass it as batch_transform=",
    "pass freeze=True to make each item once, and serve that in every epoch",
)


class _Drew(Exception):
    """An item outside the sample drew a random number in what was taken for its fixed part."""

    def __init__(self, index: int) -> None:
        self.index = index


@marked(IGNORED)
class ItemPlan(Plan):
    """Keeps the fixed part of each item: in a table if they are alike, else packed."""

    way_out = (
        "Make the items smaller before any random step, preload a Subset, or keep what fits with "
        "nbgpu.cache."
    )

    def __init__(self, probe: Probe, device: torch.device, options: PreloadOptions) -> None:
        super().__init__(probe, device)
        self.options, self._alike, self._are_sequences = options, True, True
        self._decide()
        self.reader.check_workers()

    @property
    def needs(self) -> tuple[torch.device, int]:
        return self._writer.device, 0 if self._shared() else self._writer.nbytes

    @property
    def stored_bytes(self) -> int:
        return self.needs[1] and (self._writer.written or self.needs[1])

    @property
    def run_length(self) -> int:
        """How many items are read between two writes."""
        most = min(_RUN_BYTES / self._item_bytes, _RUN_SECONDS / (self.item_seconds + 1e-9))
        return max(1, min(int(most), _RUN_ITEMS))

    def fill(self) -> Storage:
        """Reads everything. An item that belies the sample joins it, and reading starts over."""
        while True:
            try:
                return self._fill()
            except _Drew as drew:
                self.probe.sample.append(drew.index)
                if len(self.probe.sample) > SAMPLE_SIZE + _MAX_SURPRISES:
                    with self.probe.quietly():
                        raise self.reader.refusal(self.probe, drew.index, "is random") from None
            except Irregular:
                self._alike = False
                self._are_sequences &= not isinstance(self._writer, SequenceWriter)
            self._decide()
            ensure_all_fit([self])

    def _decide(self) -> None:
        probe, length = self.probe, len(self.source)
        freeze, shrink = self.options.freeze, self.options.shrink
        traces = bool(self._alike and self.source.stack) and self.options.batch_augment is not False
        self.reader = ItemReader(probe, _WAYS_OUT, freeze=freeze, shrink=shrink, traces=traces)
        started = time.perf_counter()
        sample = [self.reader.as_kept(part, index) for index, part in probe.kept.items()]
        shrinking = (time.perf_counter() - started) / max(1, len(sample))
        seconds = [each + shrinking for each in probe.kept_seconds]
        self._packer = Packer(probe.replica.to_originals if self.reader.is_random else None)
        with probe.quietly():
            table = self._table_writer(sample)
        if (sizes := sample and sizes_in(sample[0])) and min(sizes[0]) > _LARGE_SIDE:
            self.way_out = f"{ItemPlan.way_out} {_SHRINK}"
        self._writer = table or self._host_writer(sample)
        self.item_seconds = statistics.fmean(seconds or [0.0])
        raw = bytes_in(sample) / max(1, len(sample))
        self._item_bytes = max(1, raw, self._writer.nbytes / max(1, length))
        self.cached_bytes, self.by_item = round(self._item_bytes * length), table is None
        fetching = _FETCH_SECONDS + self._item_bytes * _FETCH_SECONDS_PER_BYTE
        self.spares_work = statistics.median(seconds or [0.0]) > fetching

    def _host_writer(self, sample: list[Item]) -> PackedWriter | SequenceWriter:
        packed = PackedWriter(sample, self._packer, len(self.source))
        if sample and self._are_sequences and not self.reader.is_random:
            with suppress(Irregular):
                writer = SequenceWriter(sample, self._packer, len(self.source))
                if writer.nbytes <= 2 * packed.nbytes:  # which keeps a flat image as bytes
                    return writer
        return packed

    def _table_writer(self, sample: list[Item]) -> TableWriter | None:
        """A writer for a table, if a table of the sample gives the sample's items back."""
        source = self.source
        if self.reader.is_random:
            return self._augmented_writer(sample)
        if not (self._alike and sample and source.stack):
            return None
        leaves = flatten(sample[0])[0]
        # A bare dataset may be read item by item, which from a column per token id is very slow.
        if source.workers is None and sum(type(leaf) is int for leaf in leaves) > _MAX_NUMBERS:
            return None
        with suppress(*_UNSTACKABLE):
            writer = TableWriter(sample, layouts(sample, source.stack), len(source), self.device)
            first = writer.trial().item(0)
            if self.options.freeze or same(first, sample[0]):
                return writer
        return None

    def _augmented_writer(self, sample: list[Item]) -> TableWriter | None:
        """A writer for a table that augments its batches. Without one, `remark` says why."""
        wanted = self.options.batch_augment
        try:
            return None if wanted is False else self._batching_writer(sample)
        except NotBatched as why:
            if wanted:
                raise refusal(why) from None
            if self.reader.cuts and not is_fastais(sample[0]):  # which has `batch_tfms` for that
                self.remark = remark(why)
            return None

    def _batching_writer(self, sample: list[Item]) -> TableWriter:
        source, is_forced = self.source, self.options.batch_augment
        if not source.stack:
            raise NotBatched("the loader has a collate_fn of its own")
        if self._alike and isinstance(self.reader.split, PausingSplit):
            raise NotBatched("the dataset does more than call a Compose and convert its result")
        with suppress(*_UNSTACKABLE):
            if self._alike:
                rest = rest_of(sample)
                if not is_forced:
                    workers = usable_cores() - 1 if source.workers is None else source.workers
                    rest.ensure_quicker(self.device, workers)
                arranged = layouts(
                    [self.probe.first_reading(self.probe.sample[0])] * 2, source.stack
                )
                writer = AugmentedWriter(sample, rest, arranged, len(source), self.device)
                if is_cuda(self.device) and writer.nbytes > budget_on(self.device).room:
                    raise NotBatched(f"the images do not fit in {self.device}")
                writer.trial()
                # A bare dataset may yet go to a DataLoader that has workers, or pins.
                writer.copies_to_host = source.workers is None and not (is_forced or rest.is_simple)
                return writer
        raise NotBatched("the items differ in more than the size of their images")

    def _arrays(self) -> Sequence[Array] | None:
        """The source's own arrays, if their rows are what is kept."""
        as_they_are = isinstance(self._writer, TableWriter) and not self.options.shrink
        return self.source.arrays() if as_they_are else None

    def _shared(self) -> list[torch.Tensor] | None:
        """The source's own tensors, if they are where they should be."""
        arrays = self._arrays()
        if arrays and all(getattr(array, "device", None) == self.device for array in arrays):
            return [as_tensor(array) for array in arrays]
        return None

    def _fill(self) -> Storage:
        writer = self._writer
        if isinstance(writer, TableWriter) and (tensors := self._shared()):
            writer.share(tensors)
            return writer.finish()
        # A new replica, since forked workers would share the files that the first has opened.
        probe = Probe(self.source, spares_iterators=not self.options.freeze)
        self._packer.share(probe.replica.to_originals if self.reader.is_random else {})
        try:
            with probe.quietly():
                self._write_all(probe)
            storage: Storage = writer.finish()
            if not (self.options.freeze or self.source.arrays()):
                self.reader.check_by_rereading(probe, storage.holds)
        except BaseException:
            writer.discard()  # a notebook keeps the traceback, and with it every variable here
            raise
        return storage

    def _write_all(self, probe: Probe) -> None:
        length, writer = len(self.source), self._writer
        arrays = self._arrays()
        fixed, seconds = self.reader.kept_by(probe), 0 if arrays else self.item_seconds * length
        started = time.perf_counter()
        read_all(
            partial(_rows_of, arrays) if arrays else partial(self._read_run, probe, fixed),
            lambda run, pack: writer.write(run.start, pack),
            probe,
            count=length,
            step=max(1, int(_RUN_BYTES / self._item_bytes)) if arrays else self.run_length,
            seconds=seconds,
            unit="items",
            lends=isinstance(writer, TableWriter | PackedWriter),
        )
        spent = (time.perf_counter() - started) * max(1, workers_for(probe, seconds))
        self.item_seconds = min(self.item_seconds, spent / max(1, length))

    def _read_run(self, probe: Probe, fixed: Read, run: range) -> Any:
        before, prepare = probe.generators.mark(), self._writer.prepare
        if not self.reader.is_random and (together := probe.copy.read_together(run)):
            fixed = dict(zip(run, map(self.reader.as_kept, together, run), strict=True)).__getitem__
        items = [probe.read(index, lambda index: prepare(fixed(index))) for index in run]
        if not self.options.freeze and probe.generators.mark() != before:
            raise _Drew(next((index for index in run if probe.draws(index, fixed)), run[0]))
        return self._writer.pack(items)


def _rows_of(arrays: Sequence[Array], run: range) -> list[torch.Tensor]:
    return [as_tensor(array[run.start : run.stop]) for array in arrays]

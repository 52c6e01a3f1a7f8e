"""Deciding from a sample how a source will be stored, then storing it."""

import statistics
import time
from functools import partial
from typing import Any

import torch

from nbgpu._batches import as_tensor, bytes_in, flatten
from nbgpu._errors import NbgpuError
from nbgpu._feed.augment.field import AugmentedField
from nbgpu._feed.budget import ensure_fits
from nbgpu._feed.reading import read_all
from nbgpu._feed.storage import Store
from nbgpu._feed.storage.fields import Field, Irregular, TableWriter, decoded, layouts
from nbgpu._feed.storage.packed import PackedWriter, Packer
from nbgpu._feed.storage.unfinished import Unfinished
from nbgpu._marks import IGNORED, marked
from nbgpu._sources import guard
from nbgpu._sources.deferring import Deferred, DeferringSplit
from nbgpu._sources.probe import SAMPLE_SIZE, Probe
from nbgpu._sources.source import Source
from nbgpu._sources.torch_source import TorchSource

_RUN_BYTES, _RUN_SECONDS, _RUN_ITEMS = 2_000_000, 0.2, 512
_MAX_SURPRISES = 4
_MAX_NUMBERS = 16
# Roughly twice what it takes to fetch one kept item.
_FETCH_SECONDS, _FETCH_SECONDS_PER_BYTE = 2e-4, 5e-10


class _Drew(Exception):
    """An item outside the sample drew a random number in what was taken for its fixed part."""

    def __init__(self, index: int) -> None:
        self.index = index


@marked(IGNORED)
class Plan:
    """Making one allocates nothing of size."""

    way_out = (
        "Make the items smaller before any random step, preload a Subset, or keep what fits with "
        "nbgpu.cache."
    )
    cached_bytes: int  # what `cache` would take, which keeps items in their own dtype
    by_item = False  # whether an epoch still has work to do for each item
    spares_work = True  # whether making an item takes clearly longer than fetching a kept one

    def __init__(self, source: Source, device: torch.device, *, freeze: bool) -> None:
        self.probe = Probe(source)
        self.split: guard.Split | None = None
        self._source, self.device, self.freeze = source, device, freeze
        with self.probe.quietly():
            source.examine(self.probe)
            self._alike = source.stack is not None
            self._decide()

    @classmethod
    def of(cls, source: Source, device: torch.device, *, freeze: bool) -> "Plan":
        adapter = None if freeze else source.own_adapter()
        return (adapter and adapter.plan(source, device)) or cls(source, device, freeze=freeze)

    @property
    def is_random(self) -> bool:
        return self.split is not None

    @property
    def needs(self) -> tuple[torch.device, int]:
        return self._writer.device, 0 if self._shared() else self._writer.nbytes

    def fill(self) -> Store:
        """Reads everything. An item that belies the sample joins it, and reading starts over."""
        while True:
            try:
                return self._fill()
            except _Drew as drew:
                self.probe.sample.append(drew.index)
            except Irregular:
                self._alike = False
            with self.probe.quietly():
                if len(self.probe.sample) > SAMPLE_SIZE + _MAX_SURPRISES:
                    raise guard.refusal(self.probe, self.probe.sample[-1], "draws random numbers")
                self._decide()
            ensure_all_fit([self])

    def _decide(self) -> None:
        probe, self.split = self.probe, None
        packer = Packer()
        if not self.freeze:
            with_parts = Packer(probe.parts.by_id)
            self.split = guard.find_split(probe, lambda v: with_parts.loads(with_parts.dumps(v)))
            packer = with_parts if self.split else packer
        self._fixed = self.split.fixed if self.split else self._source.read
        sample, seconds = [], []
        for index in probe.sample:
            started = time.perf_counter()
            sample.append(probe.read(index, lambda i: decoded(self._fixed(i))))
            seconds.append(time.perf_counter() - started)
        count = max(1, len(sample))
        self._item_seconds = sum(seconds) / count
        self._writer: TableWriter | PackedWriter = self._table_writer(sample) or PackedWriter(
            sample, packer, len(self._source)
        )
        raw = bytes_in(sample) / count
        self._item_bytes = max(1, raw, self._writer.nbytes / max(1, len(self._source)))
        self.cached_bytes = round(self._item_bytes * len(self._source))
        self.by_item = isinstance(self._writer, PackedWriter)
        fetching = _FETCH_SECONDS + self._item_bytes * _FETCH_SECONDS_PER_BYTE
        self.spares_work = statistics.median(seconds or [0.0]) > fetching

    def _table_writer(self, sample: list[Any]) -> TableWriter | None:
        """A writer for a table, if a table of the sample gives the sample's items back."""
        split, stack = self.split, self._source.stack
        if not (self._alike and sample and stack) or not isinstance(split, DeferringSplit | None):
            return None
        # A bare dataset may be read item by item, which from a column per token id is very slow.
        is_bare = isinstance(self._source, TorchSource) and self._source.loader is None
        if is_bare and sum(type(leaf) is int for leaf in flatten(sample[0])[0]) > _MAX_NUMBERS:
            return None
        try:
            fields = [
                AugmentedField(leaf) if isinstance(leaf, Deferred) else Field(leaf)
                for leaf in flatten(sample[0])[0]
            ]
            items = [self.probe.read(index) for index in self.probe.sample[:2]] if split else sample
            writer = TableWriter(
                sample, fields, layouts(items, stack), len(self._source), self.device
            )
            trial = writer.trial()
            trial.batch(torch.zeros(1, dtype=torch.int64, device="cpu"))
            first = self.probe.sample[0]
            if self.freeze or self.probe.agrees(first, lambda _: trial.item(0)):
                return writer
        except NbgpuError:
            raise
        except Exception:  # whatever a table cannot hold can still be packed
            return None
        return None

    def _shared(self) -> list[torch.Tensor] | None:
        """The source's own tensors, if they are where they should be."""
        arrays = self._source.arrays() if isinstance(self._writer, TableWriter) else None
        if arrays and all(getattr(array, "device", None) == self.device for array in arrays):
            return [as_tensor(array) for array in arrays]
        return None

    def _fill(self) -> Store:
        writer = self._writer
        if isinstance(writer, TableWriter) and (tensors := self._shared()):
            writer.share(tensors)
            return writer.finish()
        try:
            with self.probe.quietly():
                self._write_all()
            store: Store = writer.finish()
            if self.split and isinstance(writer, PackedWriter):
                store = Unfinished(store, self.split, self.probe)
            if not (self.freeze or self._source.arrays()):
                with self.probe.quietly():
                    guard.check_by_rereading(self.probe, store.item)
        except BaseException:
            writer.discard()  # a notebook keeps the traceback, and with it every variable here
            raise
        return store

    def _write_all(self) -> None:
        length, writer = len(self._source), self._writer
        arrays = self._source.arrays() if isinstance(writer, TableWriter) else None
        size = _RUN_BYTES / self._item_bytes
        size = size if arrays else min(size, _RUN_ITEMS, _RUN_SECONDS / (self._item_seconds + 1e-9))
        read_all(
            partial(_rows_of, arrays) if arrays else self._read_run,
            lambda run, pack: writer.write(run.start, pack),
            self.probe,
            count=length,
            step=max(1, int(size)),
            seconds=0 if arrays else self._item_seconds * length,
            unit="items",
        )

    def _read_run(self, run: range) -> Any:
        probe = self.probe
        before = probe.streams.mark()
        items = [probe.read(index, self._keep) for index in run]
        if not self.freeze and probe.streams.mark() != before:
            raise _Drew(next((index for index in run if probe.draws(index, self._fixed)), run[0]))
        return self._writer.pack(items)

    def _keep(self, index: int) -> Any:
        return self._writer.prepare(self._fixed(index))


def _rows_of(arrays: Any, run: range) -> list[torch.Tensor]:
    return [as_tensor(array[run.start : run.stop]) for array in arrays]


def ensure_all_fit(plans: list[Plan]) -> None:
    needs = [plan.needs for plan in plans]
    for device in {device for device, _ in needs}:
        nbytes = sum(nbytes for place, nbytes in needs if place == device)
        count = sum(len(plan.probe.source) for plan in plans)
        ensure_fits(nbytes, device, f"this data ({count:,} items)", plans[0].way_out)

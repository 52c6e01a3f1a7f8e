"""The plan for items that overlap: keep what they are cut from."""

from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from nbgpu._batches import as_tensor, flatten, same
from nbgpu._items.bytecode import runs_any
from nbgpu._items.probe import Probe
from nbgpu._items.reader import RandomItemsError
from nbgpu._marks import IGNORED, marked
from nbgpu._stores.budget import budget_on
from nbgpu._stores.preload.fields import field_of
from nbgpu._stores.preload.filling import read_all
from nbgpu._stores.preload.item_plan import ItemPlan
from nbgpu._stores.preload.plan import Plan, Storage, ensure_all_fit
from nbgpu._stores.preload.table import Irregular, Numbers, Texts
from nbgpu._stores.preload.table_writer import by_field, layouts
from nbgpu._stores.preload.windows.bases import Bases
from nbgpu._stores.preload.windows.table import WindowTable
from nbgpu._stores.preload.windows.tracing import Trace, traces_of

_WORTHWHILE = 2 / 3  # of what the items would take
_FREE_TRACES = 32
_ROWS_PER_TRACE, _BYTES_PER_TRACE = 256, 250_000  # the reading or the memory that repays one
_BYTES_PER_SECOND = 500e6  # roughly how fast a series is converted and copied


@marked(IGNORED)
class WindowPlan(Plan):
    """Keeps the series of which the items are windows. It reads only what no trace has proved.

    If an item differs from its trace, `items` keeps every item after all.
    """

    way_out = "That is its series alone, without its windows. Use a smaller dtype, or fewer rows."

    def __init__(self, items: ItemPlan, example: Any, traces: list[Trace]) -> None:
        super().__init__(items.probe, items.device)
        self._items, self._example, self._has_failed = items, example, False
        self.reader, self.options, self.spares_work = items.reader, items.options, items.spares_work
        self.cached_bytes, length = items.cached_bytes, len(self.source)
        leaves, self._structure = flatten(example)
        self._fields = [field_of([leaf]) for leaf in leaves]
        numeric = {n: as_tensor(x) for n, x in enumerate(leaves) if not isinstance(x, str | bytes)}
        self._bases = Bases(traces, numeric, length)
        is_read = np.logical_or.reduce([each.is_read for each in self._bases.fields.values()])
        for trace in traces:
            is_read[trace.rows] |= not trace.is_proved
        self._to_read = np.flatnonzero(is_read)
        seconds = items.item_seconds * len(self._to_read) + self._bases.nbytes / _BYTES_PER_SECOND
        self.item_seconds = seconds / length

    @staticmethod
    def may_replace(plan: Plan) -> bool:
        """Whether the items could be windows: a quick look, which spares most the tracing."""
        source = plan.source
        is_table = source.stack and source.is_plain and not (plan.by_item or source.reads_batches)
        is_fixed = not (plan.reader.is_random or plan.options.shrink)
        return (
            bool(is_table) and is_fixed and len(source) > 1 and runs_any(plan.probe.parts, "SLICE")
        )

    @classmethod
    def in_place_of(cls, items: ItemPlan) -> Self | None:
        """This plan, if the items are windows that overlap, with no random step."""
        if not cls.may_replace(items):
            return None
        with suppress(Exception), (probe := items.probe).quietly():  # `items` will always do
            leaves, structure = flatten(example := probe.read(0))
            traces = traces_of(probe, structure, len(leaves), _most_traces(items))
            if traces and all(_agrees(probe, trace) for trace in traces):
                plan = cls(items, example, traces)
                return plan if plan.needs[1] <= _WORTHWHILE * items.needs[1] else None
        return None

    @property
    def needs(self) -> tuple[torch.device, int]:
        return self._items.needs if self._has_failed else (self.device, self._bases.nbytes)

    def fill(self) -> Storage:
        with suppress(Irregular, RandomItemsError, FloatingPointError):
            return self._fill()
        self._has_failed = True
        ensure_all_fit([self._items])
        storage = self._items.fill()
        self.reader = self._items.reader
        return storage

    def _fill(self) -> WindowTable:
        # A new replica, since forked workers would share the files that the first has opened.
        probe, length = Probe(self.source), len(self.source)
        assert self.source.stack
        arranged, windows = layouts([self._example], self.source.stack), {}
        try:
            windows = self._bases.columns(self.device)
            columns = [
                windows[n] if n in windows else Texts(length) for n in range(len(self._fields))
            ]
            table = WindowTable(columns, *arranged, self.device)
            with probe.quietly():
                self._read_rest(probe, table)
            self.reader.check_by_rereading(probe, table.holds)
        except BaseException:
            for column in windows.values():  # a notebook keeps the traceback, and with it these
                vars(column).clear()
            raise
        return table

    def _read_rest(self, probe: Probe, table: WindowTable) -> None:
        if count := len(self._to_read):
            read_all(
                partial(self._read_run, probe),
                lambda run, stacks: self._write(table, self._to_read[run], stacks),
                probe,
                count=count,
                step=self._items.run_length,
                seconds=self._items.item_seconds * count,
                unit="items",
                lends=True,
            )

    def _read_run(self, probe: Probe, run: range) -> list[Any]:
        before = probe.generators.mark()
        items = [*map(probe.read, self._to_read[run].tolist())]
        if probe.generators.mark() != before:
            raise Irregular
        values = by_field(items, self._structure)
        return [field.stack(column) for field, column in zip(self._fields, values, strict=True)]

    def _write(self, table: WindowTable, rows: Numbers, stacks: list[Any]) -> None:
        """Stores the values that have no cut, and compares the others with theirs."""
        for field, (column, values) in enumerate(zip(table.columns, stacks, strict=True)):
            if isinstance(column, Texts):
                column.values[rows] = values
                continue
            at = self._bases.fields[field]
            if (is_own := at.is_read[rows]).any():
                own = rows[is_own]
                starts = own * at.starts.step if isinstance(at.starts, range) else at.starts[own]
                places = torch.from_numpy(np.add.outer(starts, at.offsets + at.first))
                column.data[places.to(self.device)] = values[is_own].to(self.device)
            if not same(column.take(torch.from_numpy(rows).to(self.device)), values):
                raise Irregular


def _most_traces(items: ItemPlan) -> int:
    """How many traces are worth making.

    Each group of windows takes a trace, so small ones are better read, if they fit.
    """
    (device, nbytes), length = items.needs, len(items.source)
    if nbytes > budget_on(device).room:
        return length
    return _FREE_TRACES + max(length // _ROWS_PER_TRACE, nbytes // _BYTES_PER_TRACE)


def _agrees(probe: Probe, trace: Trace) -> bool:
    """Whether the cuts give a real item, which stand-ins might have led another way."""
    for place in {0, len(trace.rows) - 1} if any(trace.cuts) else ():
        leaves = flatten(probe.read(int(trace.rows[place])))[0]
        for cut, leaf in zip(trace.cuts, leaves, strict=True):
            if cut and not same(as_tensor(cut.read(slice(place, place + 1))[0]), as_tensor(leaf)):
                return False
    return True

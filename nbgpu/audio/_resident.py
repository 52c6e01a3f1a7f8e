"""`preload` for clips: the recordings go to the device, and clips are cut from them there."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from nbgpu._items.probe import Probe
from nbgpu._items.reader import ItemReader
from nbgpu._items.split.base import Split, Whole
from nbgpu._machine.peaks import empty_data
from nbgpu._stores.preload.filling import read_all
from nbgpu._stores.preload.plan import Plan, Storage
from nbgpu._stores.preload.table import Column, Rows, Table
from nbgpu._stores.preload.table_writer import layouts
from nbgpu.audio._in_memory import encode

if TYPE_CHECKING:
    from nbgpu.audio._clips import Clips

Array = np.ndarray[Any, Any]

_RUN_FRAMES = 1_000_000  # handed over by a worker at once
_FRAMES_PER_SECOND = 20e6  # roughly how fast ogg decodes


class _ClipReader(ItemReader):
    """Splits nothing and reads nothing again: the storage cuts each clip afresh."""

    def __init__(self, probe: Probe, clips: "Clips") -> None:
        super().__init__(probe)
        self.can_be_checked = False
        self.is_random = clips._windows.is_random or clips.transform is not None

    def _find_split(self, probe: Probe, saves_time: Callable[[Split], bool]) -> Split:
        return Whole(probe.copy)


class ClipPlan(Plan):
    """The plan for preloading clips. It needs no sample: what is random in a clip is known."""

    way_out = (
        "Pass a lower sample_rate=, preload a Subset, or keep what fits with nbgpu.cache. "
        "Print the clips to see what each way takes."
    )

    def __init__(self, probe: Probe, device: torch.device, clips: "Clips") -> None:
        super().__init__(probe, device)
        self.reader, self._clips = _ClipReader(probe, clips), clips
        self._pieces, self._owners = clips._windows.pieces(clips._recordings.lengths)
        self._bounds = np.cumsum([0, *(piece.stop - piece.first for piece in self._pieces)])
        self._shape = clips._recordings.channels, int(self._bounds[-1])
        self.cached_bytes = clips._stored_bytes
        # Clips that are finished one by one stay in RAM, where workers can reach them.
        self._gathers = self.source.stack is not None and clips.transform is None
        self._place = device if self._gathers else torch.device("cpu")

    @property
    def needs(self) -> tuple[torch.device, int]:
        labels = sum(column[0].nbytes for column in self._clips._columns) * len(self._clips)
        return self._place, self._shape[0] * self._shape[1] * self._clips._dtype.itemsize + labels

    def fill(self) -> Storage:
        codes = empty_data(self._shape, self._clips._dtype, self._place)
        try:
            with self.probe.quietly():
                scales = self._decode_into(codes)
        except BaseException:
            # A notebook keeps the traceback, and with it every variable here.
            codes.set_(codes.new_empty(0).untyped_storage())
            raise
        firsts = np.array([piece.first for piece in self._pieces], np.int64)
        origins = (self._bounds[:-1] - firsts)[self._owners]
        tape = Tape(self._clips, codes, origins, scales[self._owners])
        return ClipTable(tape, self.source.stack) if self._gathers and len(tape) else tape

    def _decode_into(self, codes: torch.Tensor) -> Array:
        count, frames = len(self._pieces), self._shape[1]
        scales = np.empty(count, np.float32)

        def write(run: range, pack: list[tuple[torch.Tensor, int]]) -> None:
            for number, (part, exponent) in zip(run, pack, strict=True):
                codes[:, self._bounds[number] : self._bounds[number + 1]] = part
                scales[number] = 2.0**exponent

        read_all(
            self._decode_run,
            write,
            self.probe,
            count=count,
            step=max(1, _RUN_FRAMES * count // max(1, frames)),
            seconds=frames / _FRAMES_PER_SECOND,
            unit="recordings",
        )
        return scales

    def _decode_run(self, run: range) -> list[tuple[torch.Tensor, int]]:
        clips, paths = self._clips, self._clips._recordings.paths
        pieces = self._pieces[run.start : run.stop]
        return [encode(clips._cut(*p), clips._dtype, paths[p.recording]) for p in pieces]


class Tape:
    """Recordings laid end to end and already padded, so that a clip is a plain slice.

    For each clip, `origins` is the place on the tape of its recording's frame 0.
    """

    def __init__(self, clips: "Clips", codes: torch.Tensor, origins: Array, scales: Array) -> None:
        self.clips, self.codes, self.origins, self.scales = clips, codes, origins, scales
        self.device = codes.device
        self.tensors: tuple[torch.Tensor, ...] = (codes,)

    def __len__(self) -> int:
        return len(self.origins)

    def holds(self, row: int, fixed: object) -> bool:
        return True

    def item(self, row: int) -> Any:
        first = self.clips._windows.draw(row)
        place = int(self.origins[row]) + first
        clip = self.codes[:, place : place + self.clips._windows.frames] * float(self.scales[row])
        return self.clips._item(row, clip, first)


class ClipTable(Table):
    """Cuts a whole batch with one gather, and without waiting for the device."""

    def __init__(self, tape: Tape, stack: Any) -> None:
        clips, device = tape.clips, tape.device
        self._tape, self._windows = tape, clips._windows
        columns = [Column(c[self._windows.row].to(device)) for c in clips._columns]
        example = clips._item(0, torch.empty(0, device="cpu"), 0)
        super().__init__(columns, *layouts([example], stack), device)
        channels, length = tape.codes.shape
        origins = tape.origins[:, None] + np.arange(channels) * length
        self._first, self._slack, self._origins, self._scales = (
            torch.as_tensor(values, device=device)
            for values in (self._windows.first, self._windows.slack, origins, tape.scales)
        )
        self._rate = torch.tensor(clips.sample_rate, dtype=torch.float64, device=device)
        # A view with a row for every place at which a clip could start.
        self._everywhere = tape.codes.view(-1).unfold(0, self._windows.frames, 1)

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return (*self._tape.tensors, *super().tensors)

    def __len__(self) -> int:
        return len(self._tape)

    def item(self, row: int) -> Any:
        return self._item.arrange([field[0] for field in self.take(self._first.new_tensor([row]))])

    def take(self, rows: Rows) -> list[Any]:
        first = self._first[rows] + self._windows.shifts(self._slack[rows])
        codes = self._everywhere[self._origins[rows] + first[:, None]]
        clips = codes.float().mul_(self._scales[rows, None, None])
        starts = [first / self._rate] if self._tape.clips._return_start else []
        return [clips, *super().take(rows), *starts]

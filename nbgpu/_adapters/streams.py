"""A preloaded stream: a dataset of its items, and a loader that makes the batches that it made."""

import itertools
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, SequentialSampler, get_worker_info
from torch.utils.data.dataloader import _DatasetKind

from nbgpu._adapters.torch_source import TorchSource
from nbgpu._errors import NbgpuWarning
from nbgpu._items.changes import Allowance, Change
from nbgpu._items.streams import RecordedPass, Stream
from nbgpu._stores.budget import CPU, budget_on
from nbgpu._stores.preload.plan import PreloadOptions
from nbgpu._stores.preload.store import PreloadedData


class RecordedBatches:
    """The batch sampler of a recorded pass, in which each worker may have had a short batch."""

    bounds: list[int]

    def __iter__(self) -> Iterator[list[int]]:
        return ([*range(start, end)] for start, end in itertools.pairwise(self.bounds))

    def __len__(self) -> int:
        return len(self.bounds) - 1


class StreamData(PreloadedData):
    """One pass of a stream. Unless it is frozen, a change to the stream has it recorded again."""

    _recording: RecordedPass | None = None

    def __init__(self, stream: Stream, device: torch.device, options: PreloadOptions) -> None:
        self.device, self.options, self.version = device, options, 0
        self.original, self.batches = stream.dataset, RecordedBatches()
        self._record(stream)

    def index(self, loader: DataLoader[Any]) -> None:
        """Makes a new copy of the stream's loader ask for these items by their numbers."""
        batches = None if loader.batch_sampler is None else self.batches
        vars(loader).update(_dataset_kind=_DatasetKind.Map, batch_sampler=batches)
        vars(loader).update(sampler=SequentialSampler(loader.dataset))  # type: ignore[arg-type]

    def refresh(self, row: int | None = None, *, thorough: bool = False) -> None:
        recording = self._recording
        if recording is None or not recording.changes or get_worker_info():
            return
        if not (thorough or row == 0):  # a pass over a bare dataset may show in no other way
            return
        change = recording.changes.thorough()
        if not change and self._allowance.is_left():
            with self._allowance.spending():
                change = Change("The first batch") if recording.starts_alike() is False else None
            recording.changes.accept()  # what that reading has set
        if change and change.is_removal and recording.starts_alike() is None:
            recording.changes = None  # the user has freed what it was read from
        elif change or self._storage is None:
            name = change.name if change else "The stream"
            message = (
                f"{name} has changed since preloading, so the stream is read again. If it changes "
                "every epoch, preloading only slows it: pass freeze=True, and shuffle the result."
            )
            warnings.warn(message, NbgpuWarning, stacklevel=2)
            self._drop()
            self._record(recording.stream)

    def release(self) -> None:
        self._recording = self.original = None
        super().release()

    def _record(self, stream: Stream) -> None:
        started = time.perf_counter()
        # Half of the room, since the items are held twice while they are stored.
        recording = RecordedPass(stream, budget_on(CPU).room // 2, freeze=self.options.freeze)
        batch_seconds = (time.perf_counter() - started) / len(recording.bounds)
        try:
            source = TorchSource(recording, stream.loader)
            source.gains_from_workers = False  # it is in memory, and only has to be unpacked
            data = PreloadedData.of(source, self.device, self.options._replace(freeze=True))
        finally:
            recording.forget()
        self._storage, self.length = data.storage, data.length
        self.batches.bounds = recording.bounds
        self._recording, self._allowance = recording, Allowance.for_items(batch_seconds)

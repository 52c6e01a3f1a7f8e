"""The dataset of clips."""

import copy
import operator
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Dataset

from nbgpu._errors import NbgpuError
from nbgpu._items.probe import Probe
from nbgpu._stores.cache.options import Options
from nbgpu._stores.preload.plan import KeepsRecordings
from nbgpu._units import format_bytes, format_seconds, plural
from nbgpu.audio._cached import CachedRecordings
from nbgpu.audio._checks import as_count, as_list, as_number, as_path, one_of
from nbgpu.audio._labels import encode_labels
from nbgpu.audio._recordings import Recordings
from nbgpu.audio._resident import ClipPlan
from nbgpu.audio._windows import Windows, padded


class Clips(Dataset[Any], KeepsRecordings):
    """Clips of equal length from long recordings. Only the clip is decoded.

    An item is `(clip, label, weight, start)`, less the fields not asked for; a clip with no
    other field comes alone. A clip is float32 `(channels, frames)`. Print the dataset to see
    the memory that each way of keeping it would take.

    Args:
        paths: wav, flac, ogg or mp3 files. One may appear many times.
        labels: For each path a number, a name, a row of numbers, or a list of names or a dict
            of names and strengths, which are served multi-hot.
        seconds: The length of a clip.
        start: "random", drawn afresh at each reading; "all", for every window of every file;
            or seconds, as one number or one for each path.
        sample_rate: Resample to this. By default the files' own rate, which they must share.
        channels: 1 mixes files down. With more, a mono file fills every channel.
        pad: What fills a clip after its recording ends: "zero", or "repeat" what there is.
        transform: Called with each padded clip, on the host, every time it is served.
        classes: The names that label numbers stand for. By default those in `labels`, sorted.
        weights: A number for each path, served as float32, such as a weight for the loss.
        return_start: Also serve where the clip starts, in seconds.
        keep: "files" reads from disk; "bytes" holds the files in RAM, shared by all workers.
        exact: Have `cache` and `preload` keep float32 samples, in twice the memory of 16 bits.
    """

    def __init__(
        self,
        paths: Iterable[Any],
        labels: Any = None,
        *,
        seconds: float,
        start: Any = "random",
        sample_rate: int | None = None,
        channels: int = 1,
        pad: Literal["zero", "repeat"] = "zero",
        transform: Callable[[torch.Tensor], Any] | None = None,
        classes: Iterable[Any] | None = None,
        weights: Iterable[float] | None = None,
        return_start: bool = False,
        keep: Literal["files", "bytes"] = "files",
        exact: bool = False,
    ) -> None:
        files = [str(Path(as_path(path)).absolute()) for path in as_list("paths", paths)]
        if not files:
            raise NbgpuError("paths is empty. Check the folder or the pattern that it came from.")
        if transform is not None and not callable(transform):
            raise NbgpuError(
                f"transform is a {type(transform).__name__}. Pass one function that takes a clip."
            )
        self.transform, self._return_start = transform, return_start
        self._pad = one_of("pad", pad, "zero", "repeat")
        self._dtype = torch.float32 if exact else torch.int16
        self._columns: list[torch.Tensor] = []
        self._classes = None if classes is None else as_list("classes", classes)
        if labels is not None:
            column, self._classes = encode_labels(labels, self._classes, len(files))
            self._columns.append(column)
        if weights is not None:
            entries = as_list("weights", weights, len(files))
            checked = [as_number("A weight", weight, "a number") for weight in entries]
            self._columns.append(torch.tensor(checked, dtype=torch.float32, device="cpu"))
        seconds = as_number("seconds", seconds)
        numbers = {file: number for number, file in enumerate(dict.fromkeys(files))}
        self._recordings = Recordings(
            list(numbers),
            None if sample_rate is None else as_count("sample_rate", sample_rate),
            as_count("channels", channels),
            in_memory=one_of("keep", keep, "files", "bytes") == "bytes",
        )
        self._cache: CachedRecordings | None = None
        if not (frames := round(seconds * self.sample_rate)):
            raise NbgpuError(f"seconds is {seconds:g}, less than one frame. Pass a longer time.")
        in_rows = np.array([numbers[file] for file in files])
        self._windows = Windows.of(start, frames, in_rows, self._recordings)

    @property
    def sample_rate(self) -> int:
        return self._recordings.rate

    @property
    def classes(self) -> list[Any] | None:
        """What label numbers, or the columns of multi-hot labels, stand for."""
        return self._classes

    @property
    def paths(self) -> list[str]:
        """The file of each item: with `start="all"`, one entry for each window."""
        return list(self._recordings.paths[self._windows.recording].tolist())

    def release(self) -> None:
        """Frees the RAM that `nbgpu.cache` has filled. Later clips fill it again."""
        if self._cache:
            self._cache.tiers.clear()

    def __len__(self) -> int:
        return len(self._windows.row)

    def __getitem__(self, index: int) -> Any:
        windows, index = self._windows, operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self):,} clips")
        first = windows.draw(index)
        clip = self._cut(int(windows.recording[index]), first, first + windows.frames)
        return self._item(index, clip, first)

    def __repr__(self) -> str:
        recordings, windows = self._recordings, self._windows
        pieces, _ = windows.pieces(recordings.lengths)
        frame_bytes = recordings.channels * self._dtype.itemsize
        frames, reached = int(recordings.lengths.sum()), sum(p.stop - p.first for p in pieces)
        ways = {
            'keep="files"': (recordings.file_bytes, "on disk, no RAM"),
            'keep="bytes"': (recordings.file_bytes, "of RAM"),
            "cache(clips)": (self._stored_bytes, "of RAM or disk, or what fits"),
            "preload(clips)": (reached * frame_bytes, "on the device"),
        }
        title = (
            f"{plural(len(self), 'clip')} of {windows.frames / self.sample_rate:g} s at "
            f"{self.sample_rate:,} Hz from {plural(len(recordings.paths), 'recording')} "
            f"({format_seconds(frames / self.sample_rate)})"
        )
        lines = (f"  {way:<15}{format_bytes(n):>7} {where}" for way, (n, where) in ways.items())
        usage = [self._cache.tiers.table("recordings")] if self._cache else []
        return "\n".join([title, *lines, *usage])

    @property
    def _stored_bytes(self) -> int:
        """The size of the decoded recordings, which are what the fixes keep."""
        recordings = self._recordings
        return int(recordings.lengths.sum()) * recordings.channels * self._dtype.itemsize

    @property
    def _fix(self) -> str | None:
        return "cache" if self._cache else None

    def _preload_plan(self, probe: Probe, device: torch.device, rows: Any) -> ClipPlan | None:
        if (type(self).__getitem__, type(self).__len__) != (Clips.__getitem__, Clips.__len__):
            return None  # a subclass makes items of its own
        clips = self if rows is None else self._with(_windows=self._windows.select(rows))
        return ClipPlan(probe, device, clips)

    def _cached(self, options: Options) -> "Clips":
        if options.gpu != 0:
            raise NbgpuError(
                "Clips are cached in RAM and on disk. Leave gpu= out, or put the recordings on "
                "the GPU with nbgpu.preload(clips)."
            )
        if self._cache and self._cache.tiers.options == options:
            return self
        return self._with(_cache=CachedRecordings(self._recordings, self._dtype, options))

    def _cut(self, recording: int, first: int, stop: int) -> torch.Tensor:
        count = min(stop, int(self._recordings.lengths[recording])) - first
        samples = (self._cache or self._recordings).read(recording, first, count)
        return padded(samples, stop - first, self._pad)

    def _item(self, index: int, clip: torch.Tensor, first: int) -> Any:
        values = (column[self._windows.row[index]] for column in self._columns)
        fields = [v.clone() if v.is_floating_point() else v.item() for v in values]
        if self._return_start:
            fields.append(first / self.sample_rate)
        served = clip if self.transform is None else self.transform(clip)
        return (served, *fields) if fields else served

    def _with(self, **attributes: Any) -> "Clips":
        clips = copy.copy(self)
        vars(clips).update(attributes)
        return clips

"""Files of any rate and number of channels, read as if they all had the same."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from nbgpu._errors import NbgpuError
from nbgpu._one_off import Progress
from nbgpu._units import plural
from nbgpu.audio._checks import library
from nbgpu.audio._decoding import AudioFile, Header, Samples
from nbgpu.audio._in_memory import Contents

_FILTER_REACH = 256  # frames at the lower rate; soxr's filter has died away by then
_MAX_NAMED = 10


class Recordings:
    """A set of audio files. Places and lengths are counted in frames at `rate`.

    Everything is in arrays, which forked workers share, whereas they would each copy a list.
    """

    def __init__(
        self, paths: Sequence[str], rate: int | None, channels: int, *, in_memory: bool
    ) -> None:
        self.paths, self.channels = np.array(paths), channels
        self._headers = np.array(_headers(paths), np.int64)
        frames, self._rates, own_channels = self._headers.T
        self.rate = rate or self._common_rate()
        self.lengths = np.maximum(1, (frames * self.rate + self._rates // 2) // self._rates)
        if channels > 1 and (odd := ~np.isin(own_channels, (1, channels))).any():
            raise NbgpuError(
                f"{self.paths[odd][0]} has {own_channels[odd][0]} channels, which cannot be made "
                f"into {channels}. Pass channels=1 to mix every file down."
            )
        stats = (Path(path).stat() for path in paths)
        self.stamps = np.array([(stat.st_size, stat.st_mtime_ns) for stat in stats])
        sizes = self.stamps[:, 0].tolist()
        self.file_bytes = sum(sizes)
        self.contents = Contents(paths, sizes) if in_memory else None

    def read(self, number: int, first: int, count: int) -> torch.Tensor:
        """float32 `(channels, count)`, which must lie within the recording."""
        if self._rates[number] == self.rate:
            samples = self._mixed(number, first, count)
        else:
            samples = self._resampled(number, first, count)
        planar = torch.from_numpy(np.ascontiguousarray(samples.T))
        return planar if len(planar) == self.channels else planar.repeat(self.channels, 1)

    def _mixed(self, number: int, first: int, count: int) -> Samples:
        content = None if self.contents is None else self.contents[number]
        header = Header(*self._headers[number].tolist())
        samples = AudioFile(str(self.paths[number]), content).read(first, count, header)
        channels = samples.shape[1]
        if channels > self.channels:  # NumPy's mean is slow along so short an axis
            mono = sum(samples.T[1:], samples[:, 0]) / np.float32(channels)
            return mono[:, None]
        return samples

    def _resampled(self, number: int, first: int, count: int) -> Samples:
        """That slice of the whole recording resampled, with no filter edge at the clip's ends."""
        frames, own_rate, _ = self._headers[number].tolist()
        # Reading starts on a beat: an instant that is a frame at both rates.
        beats = math.gcd(own_rate, self.rate)
        own_step, step = own_rate // beats, self.rate // beats
        reach = math.ceil(_FILTER_REACH * max(1, self.rate / own_rate))
        beat = max(0, first - reach) // step
        begin, end = beat * own_step, math.ceil((first + count + reach) * own_step / step)
        samples = self._mixed(number, begin, min(end, frames) - begin)
        samples = np.pad(samples, ((0, max(0, end - frames)), (0, 0)))
        resampled: Samples = library("soxr").resample(samples, own_rate, self.rate)
        return resampled[first - beat * step :][:count]

    def _common_rate(self) -> int:
        rates, firsts = np.unique(self._rates, return_index=True)
        if len(rates) > 1:
            found = (f"{r:,} Hz ({self.paths[i]})" for r, i in zip(rates, firsts, strict=True))
            raise NbgpuError(
                f"The files have different sample rates: {', '.join(found)}. "
                "Pass sample_rate= to resample them all to one."
            )
        return int(rates[0])


def _headers(paths: Sequence[str]) -> list[Header]:
    """Finds every bad file now, and not one at a time, hours into training."""
    library("soundfile")
    headers, failures = [], []
    for path in Progress(paths, desc="Checking", unit=" files", delay=1):
        file = AudioFile(path)
        try:
            headers.append(file.header())
            if not headers[-1].frames:
                raise file.failure("it holds no audio")
        except NbgpuError as error:
            failures.append(str(error))
    if failures:
        more = len(failures) - _MAX_NAMED
        rest = [f"The same goes for {plural(more, 'more file')}."] if more > 0 else []
        raise NbgpuError("\n".join(failures[:_MAX_NAMED] + rest))
    return headers

"""Decoding a part of a file, with the samples that decoding all of it would give."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._errors import NbgpuError
from nbgpu._machine.interrupts import interrupts_deferred
from nbgpu.audio._checks import as_number, as_path, library
from nbgpu.audio._in_memory import MemoryFile

Samples = np.ndarray[Any, np.dtype[np.float32]]  # (frames, channels)

_BLOCK = 1 << 16  # frames
_UNKNOWN_LENGTH = 1 << 62
_OGG_PAGE = re.compile(rb"OggS\0.(.{8})", re.DOTALL)  # the group is the frame count so far
_OGG_PAGE_BYTES = 65_307  # at most
_VORBIS_PAGE_SECONDS = 20  # at most 255 packets, and encoders keep a packet under 80 ms


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int


class AudioFile(NamedTuple):
    """One audio file. Each method opens it anew: a decoder that has been used seeks inexactly."""

    path: str
    content: memoryview | None = None  # the file's bytes, if they are in memory

    def header(self) -> Header:
        with self._opened() as sound:
            header = Header(sound.frames, sound.samplerate, sound.channels)
            if sound.format != "MP3" and header.frames < _UNKNOWN_LENGTH:
                return header
        # The length is missing, or in an mp3 may be a guess. Look for the real end, from the back.
        back = _BLOCK // 8 if header.frames < _UNKNOWN_LENGTH else header.frames
        while True:
            first, back = max(0, header.frames - back), back * 8
            with self._opened() as sound:
                self._seek(sound, first)
                found = _skip(sound, header.frames - first)
            if found or not first:
                return header._replace(frames=first + found)

    def read(self, first: int, count: int, header: Header) -> Samples:
        """Decodes frames that `header`, read earlier, says are there."""
        with self._opened() as sound:
            if (sound.samplerate, sound.channels) != (header.rate, header.channels):
                raise self.failure("it has changed since the clips were made")
            samples = self._read(sound, first, count)
        if len(samples) < count:
            raise self.failure("it ends early, so it is damaged or has been changed")
        return samples

    def _read(self, sound: Any, first: int, count: int) -> Samples:
        """`count` frames, or fewer if the file ends before."""
        count = min(count, sound.frames - first)
        if count <= 0:
            return np.empty((0, sound.channels), np.float32)
        self._seek(sound, first)
        samples: Samples = sound.read(count, dtype="float32", always_2d=True)
        # libsndfile goes on after a damaged page, and what follows would be out of place.
        if "libogg reports a hole" in sound.extra_info:
            raise self.failure(f"it is damaged near {first / sound.samplerate:.0f} s")
        return samples

    def failure(self, reason: str) -> NbgpuError:
        return NbgpuError(
            f"{self.path} cannot be read: {reason}. Leave it out, or replace it with a whole "
            "wav, flac, ogg or mp3 file."
        )

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        soundfile = library("soundfile")
        file = os.fsencode(self.path) if self.content is None else MemoryFile(self.content)
        # An interrupt inside a call from libsndfile to Python would be lost, and spoil the read.
        guard = nullcontext() if self.content is None else interrupts_deferred()
        try:
            with guard, soundfile.SoundFile(file) as sound:
                # Or soundfile seeks after each read, which garbles an mp3's next frames.
                sound.seekable = lambda: False
                yield sound
        except (soundfile.SoundFileError, OSError, TypeError) as error:  # TypeError: a .raw file
            raise self.failure(self._reason(error)) from error

    def _reason(self, error: Exception) -> str:
        try:
            if not self._tail(1):
                return "the file is empty"
        except OSError as cause:  # libsndfile says only "System error"
            error = cause
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        return str(reason).rstrip(".")

    def _seek(self, sound: Any, first: int) -> None:
        """Seeks to a place from which decoding is exact, and decodes the rest of the way."""
        place, codec = first, sound.subtype
        if codec == "VORBIS":
            if first > sound.frames - _VORBIS_PAGE_SECONDS * sound.samplerate:
                place = min(first, sound.frames - self._last_page_frames(sound.frames))
        elif codec == "OPUS":
            place -= sound.samplerate  # the decoder's state takes a while to converge
        elif codec.startswith("MPEG"):
            place -= _mp3_run_up(sound.samplerate, sound.channels)
        elif not type(sound).seekable(sound):
            place = 0
        if place > 0:
            sound.seek(place)
        if place < first:
            _skip(sound, first - max(0, place))

    def _last_page_frames(self, frames: int) -> int:
        """The frames in an ogg's last page, or all `frames` if that page is not found.

        libsndfile miscounts after a seek into an ogg's last page, whose end is trimmed.
        """
        for size in (_OGG_PAGE_BYTES // 4, _OGG_PAGE_BYTES * 3):
            counts = {struct.unpack("<q", n)[0] for n in _OGG_PAGE.findall(self._tail(size))}
            if len(ends := sorted(counts - {-1})) > 1:
                return int(ends[-1] - ends[-2])
        return frames

    def _tail(self, size: int) -> bytes | memoryview:
        if self.content is not None:
            return self.content[-size:]
        with Path(self.path).open("rb", buffering=0) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read(size)


def read_clip(path: str | os.PathLike[str], start: float, seconds: float) -> torch.Tensor:
    """Decodes one clip of a wav, flac, ogg or mp3 file, and not the rest of it.

    Args:
        path: The file.
        start: Where the clip starts, in seconds, rounded to the nearest frame.
        seconds: Its length, rounded likewise.

    Returns:
        float32 `(channels, frames)` at the file's own rate: that slice of the whole recording,
        so it is shorter where the recording ends before the clip does.
    """
    file = AudioFile(as_path(path))
    start, seconds = as_number("start", start), as_number("seconds", seconds)
    with file._opened() as sound:
        rate = sound.samplerate
        samples = file._read(sound, round(start * rate), round(seconds * rate))
    return torch.from_numpy(np.ascontiguousarray(samples.T))


def _skip(sound: Any, frames: int) -> int:
    """Decodes and drops frames. Gives how many there were."""
    done = 0
    while done < frames and (found := len(sound.read(min(_BLOCK, frames - done), "float32"))):
        done += found
    return done


def _mp3_run_up(rate: int, channels: int) -> int:
    """How far back a sample may depend: an mp3 frame keeps its bits in the frames before it."""
    if rate >= 32_000:  # MPEG-1
        frames, reservoir, lowest_bitrate, side_info = 1152, 511, 32_000, (17, 32)
    else:
        frames, reservoir, lowest_bitrate, side_info = 576, 255, 8_000, (9, 17)
    least_room = frames * lowest_bitrate // (8 * rate) - 6 - side_info[channels - 1]
    return frames * (reservoir // least_room + 3)

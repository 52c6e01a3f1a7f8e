"""`cache` for clips: a recording is decoded whole, once, and later clips read a slice of it."""

import hashlib
from functools import partial

import torch

from nbgpu._items.parts import Internal
from nbgpu._stores.cache.codec import Names
from nbgpu._stores.cache.memo import Job, fetch
from nbgpu._stores.cache.options import Options
from nbgpu._stores.cache.tiers import Tiers
from nbgpu.audio._in_memory import encode
from nbgpu.audio._recordings import Recordings

_FORMAT = 1  # of a record: rows of an exponent, then `_ROW` frames of each channel in turn
_ROW = 512


class _NoRoom(Exception):
    """The recording would not be kept, so only the clip is worth decoding."""


class CachedRecordings(Internal):
    """Reads frames from a cache of whole recordings."""

    def __init__(self, recordings: Recordings, dtype: torch.dtype, options: Options) -> None:
        self._recordings, self._dtype = recordings, dtype
        settings = _FORMAT, recordings.rate, recordings.channels, dtype, options.key
        self._settings = repr(settings).encode()
        name = hashlib.sha256(self._settings + recordings.paths.tobytes()).hexdigest()[:16]
        self.tiers = Tiers(name, options)

    def read(self, number: int, first: int, count: int) -> torch.Tensor:
        recordings, rows = self._recordings, slice(first // _ROW, -(-(first + count) // _ROW))
        path = str(recordings.paths[number])
        facts = [self._settings, repr((path, recordings.stamps[number].tolist())).encode()]
        files = [] if recordings.contents else [path]
        job = Job(
            partial(self._decode, number), facts, Names([]), [], files, rows=rows, is_probed=True
        )
        try:
            found, _ = fetch(self.tiers, job)
        except _NoRoom:
            return recordings.read(number, first, count)
        codes = found[:, 1:].unflatten(1, (-1, _ROW)).transpose(0, 1).flatten(1)
        samples: torch.Tensor = codes[:, first % _ROW :][:, :count] * 2.0 ** int(found[0, 0])
        return samples

    def __reduce__(self) -> tuple[type, tuple[Recordings, torch.dtype, Options]]:
        """Pickled, it goes without its records. A spawned worker finds them by the name."""
        return CachedRecordings, (self._recordings, self._dtype, self.tiers.options)

    def _decode(self, number: int) -> torch.Tensor:
        recordings = self._recordings
        length = int(recordings.lengths[number])
        nbytes = -(-length // _ROW) * (1 + recordings.channels * _ROW) * self._dtype.itemsize
        # With more than a record's header and checksums, or a near fit is decoded every time.
        if not self.tiers.has_room(nbytes + nbytes // 1000 + 1000):
            raise _NoRoom
        samples = recordings.read(number, 0, length)
        codes, exponent = encode(samples, self._dtype, recordings.paths[number])
        rows = torch.nn.functional.pad(codes, (0, -length % _ROW)).unflatten(1, (-1, _ROW))
        return torch.nn.functional.pad(rows.transpose(0, 1).flatten(1), (1, 0), value=exponent)

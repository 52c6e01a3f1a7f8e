"""Audio in little memory: files' bytes, still compressed, or 16 bits a sample."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbgpu._errors import NbgpuError
from nbgpu._one_off import Progress
from nbgpu._stores.budget import ensure_fits

_LEAST_EXPONENT = -100  # silence; float32 could not hold the inverse of much less


class Contents:
    """The bytes of all files, in one tensor, which forked and spawned workers can both share."""

    def __init__(self, paths: Sequence[str], sizes: Sequence[int]) -> None:
        self._bounds = np.cumsum([0, *sizes])
        way_out = "Leave them on disk with keep='files', or pass fewer."
        ensure_fits(sum(sizes), torch.device("cpu"), "the files' content", way_out)
        self._bytes = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        for number, path in enumerate(Progress(paths, desc="Reading", unit=" files", delay=1)):
            with Path(path).open("rb") as file:
                if file.readinto(self[number]) != sizes[number]:
                    raise NbgpuError(f"{path} changed while it was read. Run this again.")

    def __getitem__(self, number: int) -> memoryview:
        return self._bytes.numpy()[self._bounds[number] : self._bounds[number + 1]].data


class MemoryFile:
    """What soundfile needs of a file. `BytesIO` would copy all of it for each clip."""

    def __init__(self, content: memoryview) -> None:
        self._content, self._place = content, 0

    def tell(self) -> int:
        return self._place

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, (0, self._place, len(self._content))[whence] + offset)
        return self._place

    def readinto(self, buffer: Any) -> int:
        part = self._content[self._place : self._place + len(buffer)]
        buffer[: len(part)] = part
        self._place += len(part)
        return len(part)


def encode(samples: torch.Tensor, dtype: torch.dtype, path: str) -> tuple[torch.Tensor, int]:
    """Codes, and the exponent for which `codes * 2**exponent` is the samples.

    With a power of two for each recording, 16-bit files come back bit for bit, quiet ones keep
    their detail, and the peaks above 1 that lossy formats decode to are not clipped.
    """
    if dtype == samples.dtype:
        return samples, 0
    values = samples.numpy()
    step = max(float(values.max()) / 32767, float(values.min()) / -32768)
    if not math.isfinite(step):
        raise NbgpuError(f"{path} holds samples that are not finite. Repair it, or leave it out.")
    exponent = math.ceil(math.log2(max(step, 2.0**_LEAST_EXPONENT)))
    return torch.from_numpy(np.rint(values * 2.0**-exponent).astype(np.int16)), exponent

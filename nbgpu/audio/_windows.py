"""Where each clip lies in its recording."""

from typing import Any, NamedTuple

import numpy as np
import torch

from nbgpu._errors import NbgpuError
from nbgpu.audio._checks import as_list, as_number, one_of
from nbgpu.audio._recordings import Recordings

Numbers = np.ndarray[Any, np.dtype[np.int64]]


class Piece(NamedTuple):
    """Frames of a recording. Those past its end are padding."""

    recording: int
    first: int
    stop: int


class Windows(NamedTuple):
    """One entry for each clip, which starts up to `slack` frames after `first`."""

    row: Numbers  # of the user's paths and labels
    recording: Numbers
    first: Numbers
    slack: Numbers
    frames: int
    is_random: bool

    @classmethod
    def of(cls, start: Any, frames: int, numbers: Numbers, recordings: Recordings) -> "Windows":
        """`numbers` gives the recording in each row."""
        lengths, rows = recordings.lengths[numbers], np.arange(len(numbers))
        zeros = np.zeros_like(rows)
        if isinstance(start, str):
            if one_of("start", start, "random", "all") == "random":
                return cls(rows, numbers, zeros, np.maximum(0, lengths - frames), frames, True)
            rows = np.repeat(rows, -(-lengths // frames))
            first = (np.arange(len(rows)) - np.searchsorted(rows, rows)) * frames
            return cls(rows, numbers[rows], first, np.zeros_like(rows), frames, False)
        is_one = not hasattr(start, "__iter__") or getattr(start, "ndim", None) == 0
        starts = [start] * len(rows) if is_one else as_list("start", start, len(rows))
        places = np.round([as_number("start", each) * recordings.rate for each in starts])
        if (is_late := places >= lengths).any():
            row = is_late.argmax()
            raise NbgpuError(
                f"start is {starts[row]} s for {recordings.paths[numbers[row]]}, which lasts "
                f"{lengths[row] / recordings.rate:.2f} s. Pass a start in seconds, before its end."
            )
        return cls(rows, numbers, places.astype(np.int64), zeros, frames, False)

    def select(self, indices: Numbers) -> "Windows":
        arrays = (self.row, self.recording, self.first, self.slack)
        row, recording, first, slack = (array[indices] for array in arrays)
        return self._replace(row=row, recording=recording, first=first, slack=slack)

    def draw(self, index: int) -> int:
        """The first frame of a clip."""
        slack = torch.tensor(self.slack[index], device="cpu")
        return int(self.first[index]) + int(self.shifts(slack))

    def shifts(self, slack: torch.Tensor) -> torch.Tensor:
        """Fresh draws, always from torch's generator on the host.

        A DataLoader seeds that one for each worker and epoch, and one draw for a batch gives
        the numbers of one draw per clip, so a seed picks the same clips wherever they are kept.
        """
        if not self.is_random:
            return slack
        draws = torch.rand(slack.shape, dtype=torch.float64, device="cpu")
        return (draws.to(slack.device, non_blocking=True) * (slack + 1)).long()

    def pieces(self, lengths: Numbers) -> tuple[list[Piece], Numbers]:
        """The stretches that clips can touch, joined where they meet, and each clip's stretch."""
        pieces: list[Piece] = []
        owners = np.empty_like(self.first)
        wanted = np.stack([self.recording, self.first, self.first + self.slack + self.frames], 1)
        for index in np.lexsort((self.first, self.recording)):
            new = Piece(*wanted[index].tolist())
            last = pieces[-1] if pieces else Piece(-1, 0, 0)
            meets = new.recording == last.recording and new.first <= last.stop
            if meets and new.stop <= lengths[new.recording]:  # padding suits only its own clip
                pieces[-1] = last._replace(stop=new.stop)
            elif new != last:
                pieces.append(new)
            owners[index] = len(pieces) - 1
        return pieces, owners


def padded(samples: torch.Tensor, frames: int, pad: str) -> torch.Tensor:
    """A clip made `frames` long, with zeros or by repeating it."""
    missing = frames - samples.shape[1]
    if not missing:
        return samples
    if pad == "zero":
        return torch.nn.functional.pad(samples, (0, missing))
    return samples.repeat(1, -(-frames // samples.shape[1]))[:, :frames].contiguous()

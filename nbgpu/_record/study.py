"""Studies each loader's first batches for their size, place, randomness and repeats."""

from collections import Counter
from typing import Any

import torch

from nbgpu._batches import arrays_in, bytes_in
from nbgpu._items.rng import Generators
from nbgpu._machine.accelerator import is_cuda
from nbgpu._record.ledger import Pass
from nbgpu._record.recording import LoaderNote

_STUDIED_BATCHES = 4


class BatchStudy:
    """Fills in the parts of a loader's note that only its batches show."""

    def __init__(self) -> None:
        self._studied: Counter[int] = Counter()  # batches, by loader
        self._generators = Generators(gpus=False)  # a batch transform on the GPU is no item's draw
        self._states: object = None
        self._fingerprint: int | None = None

    def wants(self, current: Pass) -> bool:
        return self._studied[current.loader] < _STUDIED_BATCHES

    def before_fetch(self, current: Pass) -> None:
        self._states = self._generators.mark() if self.wants(current) else None

    def add(self, note: LoaderNote, current: Pass, batch: Any, samples: int) -> None:
        self._studied[current.loader] += 1
        note.sample_bytes = max(note.sample_bytes or 0, bytes_in(batch) / max(1, samples)) or None
        note.on_device = any(
            is_cuda(a.device) for a in arrays_in(batch) if isinstance(a, torch.Tensor)
        )
        if current.batches:  # the first fetch of a pass also shuffles
            note.random = note.random or self._generators.mark() != self._states
        if note.streamed and note.workers > 1 and current.batches < 2:
            previous, self._fingerprint = self._fingerprint, _fingerprint(batch)
            note.repeated = current.batches == 1 and self._fingerprint == previous is not None


def _fingerprint(batch: Any) -> int | None:
    """A hash of a batch's values, or None where reading them would wait for a device."""
    tensors = [array for array in arrays_in(batch) if isinstance(array, torch.Tensor)]
    if not tensors or any(tensor.device.type != "cpu" for tensor in tensors):
        return None
    probes = [tensor.detach().flatten()[:: tensor.numel() // 256 + 1] for tensor in tensors]
    if all(len(probe.unique()) < 2 for probe in probes):  # constant data proves nothing
        return None
    return hash(tuple(tuple(probe.tolist()) for probe in probes))

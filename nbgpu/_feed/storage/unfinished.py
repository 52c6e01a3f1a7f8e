"""A store of the fixed parts of items, which runs the random rest at each reading."""

from typing import Any

from nbgpu._feed.storage import Store
from nbgpu._sources.guard import Split, finished
from nbgpu._sources.probe import Probe


class Unfinished:
    def __init__(self, fixed: Store, split: Split, probe: Probe) -> None:
        self._fixed, self._split, self._probe = fixed, split, probe
        self.device, self.tensors = fixed.device, fixed.tensors

    def __len__(self) -> int:
        return len(self._fixed)

    def item(self, row: int) -> Any:
        saved, source = self._fixed.item(row), self._probe.source
        lazily = bool(self._probe.parts.bookkeeping)
        return finished(self._split, saved, source, row, opens_lazily=lazily)

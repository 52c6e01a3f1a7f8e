"""A store of the fixed parts of items, which runs the random rest at each reading."""

from typing import Any

from nbgpu._feed.storage import Store
from nbgpu._sources.guard import Split
from nbgpu._sources.probe import Probe


class Unfinished:
    def __init__(self, fixed: Store, split: Split, probe: Probe) -> None:
        self._fixed, self._split, self._probe = fixed, split, probe
        self.device, self.tensors = fixed.device, fixed.tensors

    def __len__(self) -> int:
        return len(self._fixed)

    def item(self, row: int) -> Any:
        try:
            return self._split.rest(self._fixed.item(row))
        except Exception:
            if not self._probe.parts.bookkeeping:
                raise
        # The rest may need a file that the fixed part opens, once in each process.
        return self._probe.source.read(row)

"""What a fetch costs an asynchronous device, found without ever waiting for it."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch

from nbgpu._machine.forks import guard_forks


class Device(Protocol):
    """A queue of work that can be marked with events like `torch.cuda.Event`."""

    uuids: list[str]  # of the cards that this process has used
    allocated: int | None

    def refresh(self) -> None:
        """Look again at which cards are in use."""

    def mark(self) -> Any:
        """An event recorded now, or None if there is nothing to record it on."""


class Cuda:
    """Follows CUDA once the user's code has started it. For the training thread only."""

    def __init__(self) -> None:
        self.uuids: list[str] = []
        self.allocated: int | None = None
        self._index: int | None = None

    def refresh(self) -> None:
        if not torch.cuda.is_initialized():
            return
        # An event on an unused card would create a context there, and take its memory.
        allocated = {i: torch.cuda.memory_allocated(i) for i in range(torch.cuda.device_count())}
        used = [index for index, size in allocated.items() if size]
        if used:
            current = torch.cuda.current_device()
            self._index = current if current in used else used[0]
            self.allocated = sum(allocated.values())
            uuids = (str(torch.cuda.get_device_properties(index).uuid) for index in used)
            self.uuids = sorted({*self.uuids, *uuids})

    def mark(self) -> Any:
        if self._index is None:
            return None
        with torch.cuda.device(self._index):
            if torch.cuda.is_current_stream_capturing():
                return None
            guard_forks()
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        return event


class WaitMeter:
    """Charges each fetch the smaller of the host's time in it and the device's gap around it.

    The host may wait while the device works through its queue, and the gap may be filled by
    the batch's own copy; in neither case is the whole of it lost.
    """

    def __init__(self, charge: Callable[[Any, float], None]) -> None:
        self._charge = charge
        self._pending: deque[tuple[Any, float, Any, Any]] = deque()

    def add(self, account: Any, host_seconds: float, before: Any, after: Any) -> None:
        if after is None:  # a graph capture began during the fetch
            self._charge(account, host_seconds)
        else:
            self._pending.append((account, host_seconds, before, after))

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def settle(self) -> None:
        """Charge the fetches that the device has got past. It is still busy before the rest."""
        while self._pending:
            account, host_seconds, before, after = self._pending[0]
            if not (after.query() and before.query()):
                return
            self._pending.popleft()
            self._charge(account, min(host_seconds, max(0.0, before.elapsed_time(after) / 1000)))

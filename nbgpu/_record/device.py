"""What a fetch costs an asynchronous device, found without ever waiting for it."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from nbgpu._record.ledger import Pass


class Event(Protocol):
    """A point in a device's queue, as CUDA's events are."""

    def query(self) -> bool: ...

    def elapsed_time(self, end: Any, /) -> float: ...


class Device(Protocol):
    """A queue of work that can be marked with events."""

    holding: list[str]  # UUIDs of the cards on which this process has had tensors
    allocating: list[str]  # of those on which it has made any since the watch began
    allocated: int | None

    def refresh(self) -> None:
        """Look again at which cards are in use."""

    def mark(self) -> Event | None:
        """An event recorded now, or None if there is nothing to record it on."""


class WaitMeter:
    """Charges each fetch the smaller of the host's time in it and the device's gap around it.

    The host may wait while the device works through its queue, and the gap may be filled by
    the batch's own copy; in neither case is the whole of it lost.
    """

    def __init__(self, charge: Callable[[Pass, float], None]) -> None:
        self._charge = charge
        self._pending: deque[tuple[Pass, float, Event, Event]] = deque()

    def add(self, current: Pass, host_seconds: float, before: Event, after: Event | None) -> None:
        if after is None:  # a graph capture began during the fetch
            self._charge(current, host_seconds)
        else:
            self._pending.append((current, host_seconds, before, after))

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def close(self) -> int:
        """Drop the events that are left, and give the number of fetches that they stood for.

        If they waited for the garbage collector, a forked worker's might free them, and abort.
        """
        left = len(self._pending)
        self._pending.clear()
        return left

    def settle(self) -> None:
        """Charge the fetches that the device has got past. It is still busy before the rest."""
        while self._pending:
            current, host_seconds, before, after = self._pending[0]
            if not (after.query() and before.query()):
                return
            self._pending.popleft()
            self._charge(current, min(host_seconds, max(0.0, before.elapsed_time(after) / 1000)))

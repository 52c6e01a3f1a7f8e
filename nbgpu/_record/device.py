"""What a fetch costs an asynchronous device, found without ever waiting for it."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch


class Device(Protocol):
    """A queue of work that can be marked with events like `torch.cuda.Event`."""

    holding: list[str]  # UUIDs of the cards on which this process has had tensors
    allocating: list[str]  # of those on which it has made any since the watch began
    allocated: int | None

    def refresh(self) -> None:
        """Look again at which cards are in use."""

    def mark(self) -> Any:
        """An event recorded now, or None if there is nothing to record it on."""


class Cuda:
    """Follows CUDA once the user's code has started it. For the training thread only."""

    def __init__(self) -> None:
        self.holding: list[str] = []
        self.allocating: list[str] = []
        self.allocated: int | None = None
        self._index: int | None = None
        self._earlier: dict[int, int] | None = None  # allocations, at the first look

    def refresh(self) -> None:
        cards = _usage()
        if self._earlier is None:
            self._earlier = {index: usage.allocations for index, usage in cards.items()}
        if not cards:
            return
        active = [i for i, usage in cards.items() if usage.allocations != self._earlier.get(i)]
        # An event on an unused card would create a context there, and take its memory.
        candidates, current = active or list(cards), torch.cuda.current_device()
        self._index = current if current in candidates else candidates[0]
        self.allocated = sum(usage.nbytes for usage in cards.values())
        uuids = {index: str(torch.cuda.get_device_properties(index).uuid) for index in cards}
        self.holding = list(uuids.values())
        self.allocating = [uuids[index] for index in active]

    def mark(self) -> Any:
        if self._index is None:
            return None
        with torch.cuda.device(self._index):
            if torch.cuda.is_current_stream_capturing():
                return None
            # Not torch.Event: freeing one makes a context on the current card.
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._index))  # quicker given the index
        return event


class _Usage(NamedTuple):
    nbytes: int  # now
    allocations: int  # so far


def _usage() -> dict[int, _Usage]:
    """torch's use of each card on which it has ever allocated."""
    cards = {}
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        stats = torch.cuda.memory_stats_as_nested_dict(index)
        usage = _Usage(
            stats["allocated_bytes"]["all"]["current"], stats["allocation"]["all"]["allocated"]
        )
        if any(usage):
            cards[index] = usage
    return cards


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
            account, host_seconds, before, after = self._pending[0]
            if not (after.query() and before.query()):
                return
            self._pending.popleft()
            self._charge(account, min(host_seconds, max(0.0, before.elapsed_time(after) / 1000)))

"""Which fix suits a loader: one pure function, for the verdict and `speed_up` alike."""

from dataclasses import dataclass
from typing import Literal

Fix = Literal["preload", "cache", "tune", "prefetch"]

WORTHWHILE_CACHE = 0.25  # of the data; a cache hits as often as the share that it holds


@dataclass(frozen=True)
class Situation:
    """What is known of a loader and of the machine."""

    nbytes: float | None  # of the data as it would be stored; None if it cannot be indexed
    device_room: float
    ram_room: float
    items_matter: bool  # making items is a good part of the cost, beside batching them
    workers_wrong: bool  # more, fewer or persistent workers would help
    on_cuda: bool
    applied: frozenset[str] = frozenset()


def choose_fix(situation: Situation) -> Fix | None:
    """The strongest fix that keeps training the same and is not in place yet."""
    nbytes, applied = situation.nbytes, situation.applied
    if nbytes is not None and "preload" not in applied:
        if nbytes <= situation.device_room:
            return "preload"
        worthwhile = situation.items_matter and nbytes * WORTHWHILE_CACHE <= situation.ram_room
        if worthwhile and "cache" not in applied:
            return "cache"
    if situation.workers_wrong and "preload" not in applied:
        return "tune"
    if situation.on_cuda and not applied & {"prefetch", "preload"}:
        return "prefetch"
    return None

"""Which fix suits a loader: one pure function, for the verdict and `speed_up` alike."""

import math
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
    ruled_out: frozenset[str] = frozenset()  # they refused, or gained nothing
    by_item: bool = False  # even preloaded, items are finished one by one


def choose_fix(situation: Situation) -> Fix | None:
    """The strongest fix that keeps training the same and is not in place yet."""
    nbytes = math.inf if situation.nbytes is None else situation.nbytes
    is_preloaded = "preload" in situation.applied
    is_worth_caching = situation.items_matter and nbytes * WORTHWHILE_CACHE <= situation.ram_room
    helps: dict[Fix, bool] = {
        "preload": nbytes <= situation.device_room,
        "cache": is_worth_caching and not is_preloaded,
        "tune": situation.workers_wrong and (situation.by_item or not is_preloaded),
        "prefetch": situation.on_cuda and not is_preloaded,
    }
    spent = situation.applied | situation.ruled_out
    return next((fix for fix, does in helps.items() if does and fix not in spent), None)

"""Projects when training will end, from the pace at which its loops advance."""

from dataclasses import dataclass, replace

from nbgpu._user_code.loops import Loop

BATCH = "batch"
LEAST_SECONDS = 0.4  # over which a pace is worth projecting


@dataclass
class Progress:
    """How far the outermost loop of known length has come."""

    unit: str  # the loop's variable, or BATCH if only the running pass's length is known
    done: int
    total: int
    seconds_left: float
    may_stop_early: bool = False


class Forecast:
    """Follows the share of the work that is done, and extends the line."""

    def __init__(self) -> None:
        self._outermost: Loop | None = None
        self._first = self._latest = (0.0, 0.0)  # a time, and the share that was done by then
        self._unusable: set[tuple[str, int]] = set()
        self._projected: tuple[float, Progress] | None = None  # and when

    def observe(self, now: float, loops: list[Loop], batches: Loop | None) -> None:
        """Notes where the running loops are, and the pass over a loader inside them."""
        loops = [each for each in (*loops, batches) if each and each.place not in self._unusable]
        if not loops:
            self._outermost = self._projected = None
            return
        share = 0.0
        for loop in reversed(loops):
            share = (loop.done + share) / loop.total
        outermost, before = loops[0], self._outermost
        self._outermost = outermost
        if not before or before.place != outermost.place or before.done > outermost.done:
            self._first, self._projected = (now, share), None
        elif share < self._latest[1]:
            # A turn holds several passes, as a fold holds epochs, and their number is not known.
            self._unusable.add(outermost.place)
            self._projected = None
        elif now - self._first[0] >= LEAST_SECONDS and share > self._latest[1]:
            left = (1 - share) * (now - self._first[0]) / (share - self._first[1])
            _, unit, done, total, may_break = outermost
            self._projected = now, Progress(unit, done, total, left, may_break)
        self._latest = now, share

    def at(self, now: float) -> Progress | None:
        """The latest projection, counted down to `now`. Safe to call from any thread."""
        if not (projected := self._projected):
            return None
        then, progress = projected
        left = progress.seconds_left - (now - then)
        return replace(progress, seconds_left=left) if left > 0 else None

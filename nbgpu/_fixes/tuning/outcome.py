"""What a search found, as a table."""

import statistics
from dataclasses import dataclass, field

from nbgpu._items.workers import WorkerSettings
from nbgpu._units import format_count, format_seconds

_NONE = WorkerSettings(0, None, False, False)


@dataclass
class Outcome:
    """What a search found. `times` holds each trial's estimate of an epoch's seconds."""

    own: WorkerSettings
    best: WorkerSettings
    note: str = ""
    title: str = ""
    times: dict[WorkerSettings, list[float]] = field(default_factory=dict)
    failures: dict[WorkerSettings, str] = field(default_factory=dict)

    @classmethod
    def untried(cls, why: str) -> "Outcome":
        return cls(_NONE, _NONE, why)

    def __str__(self) -> str:
        return f"{self.title}\n{self._table()}".lstrip("\n")

    def _table(self) -> str:
        if not self.times:
            return f"Kept the loader as it is: {self.note}."
        lines = ["workers  depth  persistent  pinned     epoch"]
        lines += map(self._row, sorted(self.times, key=lambda s: (s[0], s[1] or 0, *s[2:])))
        lines += [f"Other numbers of workers were not tried: {self.note}."] * bool(self.note)
        return "\n".join([*lines, *self._conclusion()])

    def _row(self, setting: WorkerSettings) -> str:
        workers, depth, *flags = setting
        persistent, pinned = ("yes" if flag else "no" for flag in flags)
        failure = self.failures.get(setting)
        result = "failed" if failure else format_seconds(self._time(setting))
        remarks = ["yours"] * (setting == self.own) + ["chosen"] * (setting == self.best)
        row = f"{workers:7}  {depth or '-':>5}  {persistent:>10}  {pinned:>6}  {result:>8}"
        return f"{row}  {failure or ', '.join(remarks)}".rstrip()

    def _conclusion(self) -> list[str]:
        own, best = self.own, self.best
        if best == own:
            return ["Kept your settings: no others were clearly faster."]
        new = (f"{n}={b}" for n, a, b in zip(own._fields, own, best, strict=True) if a != b)
        gain = format_count(min(self.times[own]) / self._time(best))
        return [f"Chose {', '.join(new)}: about {gain}× as fast."]

    def _time(self, setting: WorkerSettings) -> float:
        return statistics.median_low(self.times[setting])

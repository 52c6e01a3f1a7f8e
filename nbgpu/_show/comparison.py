"""Runs side by side. The first is the baseline, and time alone decides which is better."""

import math
from dataclasses import dataclass, replace
from html import escape

from nbgpu._explain import Finding
from nbgpu._record.recording import LoaderNote, Recording
from nbgpu._show.markup import div, faint, legend, stacked_bar, swatch
from nbgpu._show.palette import BLUE, ORANGE, PINK
from nbgpu._units import format_count, format_seconds, plural

NOISE = 1.05  # identical runs differ by about this much, however long they are
SHORT_RUN_NOISE = 0.3  # and by this much more if they last a second, falling with its square root
_LEAST_LOADING = 0.05  # seconds
_BAR_LABEL = "clear:both;float:left;width:130px;overflow-wrap:break-word"
_PARTS = {"Waiting for data": ORANGE, "Everything else": BLUE, "nbgpu's loading": PINK}


@dataclass
class Entry:
    """One run in a comparison."""

    label: str
    recording: Recording
    promise: Finding | None  # its first finding that has a fix
    in_steps: bool = False  # work is counted in steps, as some run's samples are unknown

    @property
    def seconds(self) -> float:
        """Its time without the loading."""
        return self.recording.working_seconds

    @property
    def loading(self) -> float:
        """What the fixes took to get ready, in the watch or just before it."""
        seconds = self.recording.one_off_seconds + self.recording.earlier_loading_seconds
        return seconds if seconds > _LEAST_LOADING else 0.0

    @property
    def work(self) -> int:
        training = self.recording.training
        return training.batches if self.in_steps else training.samples

    @property
    def rate(self) -> float:
        return self.work / self.seconds if self.seconds > 0 else 0.0

    @property
    def main(self) -> LoaderNote:
        return max(self.recording.loaders, key=lambda note: note.training.batches)

    @property
    def fixes(self) -> set[str]:
        return {fix for loader in self.recording.loaders for fix in loader.fixes}

    def seconds_for(self, later: "Entry", speedup: float = 1.0) -> float:
        """Its time for a later run's work. A longer run has more steps, but no more set-up."""
        seconds = self.seconds / speedup
        setup = self.recording.setup_seconds if self.recording.setup_seconds < seconds else 0.0
        return setup + (seconds - setup) * later.work / self.work

    def predicted_seconds(self, later: "Entry") -> float | None:
        """What this run's verdict promised for `later`, if that has followed it."""
        promise, added = self.promise, later.fixes - self.fixes
        followed = promise and any(f"nbgpu.{fix}(" in (promise.fix or "") for fix in added)
        if not (promise and promise.speedup and followed and self.rate):
            return None
        promised = self.seconds_for(later, promise.speedup)
        if "cache" not in added:
            return promised
        # The promise is of a full cache, but its first epoch fills it, at the old pace.
        filling = min(1.0, (later.main.pass_batches or 0) / max(1, later.main.training.batches))
        return promised + filling * (self.seconds_for(later) - promised)


class SideBySide:
    """What is said about several runs: a conclusion, a table and bars."""

    def __init__(self, entries: list[Entry]) -> None:
        self._in_steps = any(entry.recording.is_loaderless for entry in entries)
        self._entries = [replace(entry, in_steps=self._in_steps) for entry in entries]

    def _gain(self, entry: Entry, seconds: float | None, loading: float = 0.0) -> float | None:
        """The baseline's time for a run's work, with this much loading, over `seconds`."""
        first = self._entries[0]
        if not (first.rate and entry.rate and seconds):
            return None
        return (first.seconds_for(entry) + loading) / seconds

    def _gain_with_loading(self, entry: Entry) -> float | None:
        return self._gain(entry, entry.seconds + entry.loading, self._entries[0].loading)

    def conclusion(self) -> str:
        first, *others = self._entries
        best = max(others, key=lambda entry: self._gain(entry, entry.seconds) or 0)
        if not (gain := self._gain(best, best.seconds)):
            return "These runs cannot be compared: one of them trained on no batches."
        shorter = max(0.1, min(first.seconds, best.seconds))
        if NOISE < max(gain, 1 / gain) <= NOISE + SHORT_RUN_NOISE / math.sqrt(shorter):
            return (
                f"No clear change: {best.label} had {_times(gain)} the throughput of "
                f"{first.label}, but runs this short differ that much by chance."
            )
        if gain > NOISE:
            repeats = ", counting echoed samples" if "echo" in best.fixes else ""
            faster = f"{best.label} is {_times(gain)} as fast as {first.label}{repeats}."
            return f"{faster} {self._payback(best)}" if best.loading > first.loading else faster
        if gain < 1 / NOISE:
            verdict = f"{best.label} is slower than {first.label} ({_times(gain)} its throughput)"
        else:
            verdict = f"{best.label} is no faster than {first.label}"
        before, after = first.recording.gpu_utilization, best.recording.gpu_utilization
        busier = before is not None and after is not None and after > before + 0.05
        verdict += ": the GPU is busier, but gets no more done." if busier else "."
        if best.loading > first.loading:
            verdict += f" Its {format_seconds(best.loading)} of loading will not pay back."
        return verdict

    def _payback(self, entry: Entry) -> str:
        """When a faster run wins back the time that it spent loading."""
        first = self._entries[0]
        runs = (entry.loading - first.loading) / (first.seconds_for(entry) - entry.seconds)
        main = entry.main
        steps = runs * main.training.batches
        if main.pass_batches:
            when = f"in epoch {math.ceil(steps / main.pass_batches):,}"
        else:
            when = f"after {plural(math.ceil(steps), 'step')}"
        loading, gain = format_seconds(entry.loading), _times(self._gain_with_loading(entry))
        if runs <= 1:
            return f"Counting {loading} of loading, which paid back {when}, it is {gain} as fast."
        return f"Its {loading} of loading has not paid back yet, and would {when}."

    def table(self) -> list[list[str]]:
        rate = "Steps/s" if self._in_steps else "Samples/s"
        heads = ["Run", "Time", rate, "Data wait", "GPU busy", "Predicted", "Actual"]
        rows = [heads + ["With loading"] * any(entry.loading for entry in self._entries)]
        for previous, entry in zip([None, *self._entries], self._entries, strict=False):
            recording, gains = entry.recording, list[float | None]([None] * 3)
            if previous:
                times = previous.predicted_seconds(entry), entry.seconds
                gains = [*(self._gain(entry, t) for t in times), self._gain_with_loading(entry)]
            extra = f" + {format_seconds(entry.loading)} loading" if entry.loading else ""
            row = [
                entry.label,
                format_seconds(entry.seconds) + extra,
                format_count(entry.rate) if recording.loaders else "–",
                _percent(recording.data_wait),
                _percent(recording.gpu_utilization),
                *map(_times, gains),
            ]
            rows.append(row[: len(rows[0])])
        return rows

    def bars_html(self) -> str:
        """Bars of the time per thousand samples, so that a trial can stand beside a whole run."""
        entries = [entry for entry in self._entries if entry.rate]
        costs = [1000 * (entry.seconds + entry.loading) / entry.work for entry in entries]
        shown = list(_PARTS.items())[: 3 if any(entry.loading for entry in entries) else 2]
        html = legend([(swatch(color), label) for label, color in shown])
        html += faint(f" time per 1,000 {'steps' if self._in_steps else 'samples'}")
        html = div(html, "margin:8px 0 0 140px;font-size:12px")
        for entry, cost in zip(entries, costs, strict=True):
            scale = cost / max(costs) / (entry.seconds + entry.loading)
            wait = min(entry.seconds, (entry.recording.data_wait or 0) * entry.recording.seconds)
            times = wait, entry.seconds - wait, entry.loading
            parts = [(*part, t * scale) for part, t in zip(_PARTS.items(), times, strict=True)]
            html += div(escape(entry.label), _BAR_LABEL)
            html += div(format_seconds(cost), "float:right;width:60px;text-align:right")
            html += div(stacked_bar(parts), "margin:0 60px 0 140px;overflow:hidden")
        return div(html, "overflow:hidden")


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.0%}"


def _times(gain: float | None) -> str:
    return "–" if not gain else f"{gain:.2f}×" if gain < 2 else f"{format_count(gain)}×"

"""Runs side by side. The first is the baseline, and throughput alone decides which is better."""

from dataclasses import dataclass
from html import escape

from nbgpu._explain import Finding
from nbgpu._marks import IGNORED, marked
from nbgpu._record.recording import Recording
from nbgpu._show.chart import BLUE, ORANGE
from nbgpu._show.markup import Box, block, image, picture, rectangle, table, text, title
from nbgpu._show.report import printable
from nbgpu._units import format_count, format_seconds, format_table

NOISE = 1.05  # identical runs differ by about this much
_BAR_LEFT, _BAR_WIDTH, _ROW_HEIGHT = 150, 590, 26


@dataclass
class Entry:
    """One run in a comparison."""

    label: str
    recording: Recording
    promise: Finding | None  # its first finding that has a fix

    @property
    def seconds(self) -> float:
        return self.recording.seconds - self.recording.one_off_seconds

    @property
    def rate(self) -> float:
        return self.recording.training.samples / self.seconds if self.seconds > 0 else 0.0

    @property
    def fixes(self) -> set[str]:
        return {fix for loader in self.recording.loaders for fix in loader.fixes}

    def predicted_rate(self, later: "Entry") -> float | None:
        """What this run's verdict promised, if `later` has followed it."""
        promise, added = self.promise, later.fixes - self.fixes
        followed = promise and any(f"nbgpu.{fix}(" in (promise.fix or "") for fix in added)
        return self.rate * promise.speedup if promise and promise.speedup and followed else None


@marked(IGNORED)
class Comparison:
    """Runs side by side: a table and a chart in a notebook, and a table when printed."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries

    def __repr__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self._table()]
        return f"{printable(self._conclusion())}\n{format_table(rows, '<>>>>>>')}"

    def _repr_html_(self) -> str:
        conclusion = self._conclusion()
        bars = image(self._bars(), conclusion)
        return block(title(escape(conclusion)), table(self._table()), bars)

    def _conclusion(self) -> str:
        first, *others = self._entries
        best = max(others, key=lambda entry: entry.rate)
        if not (first.rate and best.rate):
            return "These runs cannot be compared: one of them trained on no batches."
        gain = best.rate / first.rate
        if gain > NOISE:
            repeats = ", counting echoed samples" if "echo" in best.fixes else ""
            return f"{best.label} is {_times(gain)} as fast as {first.label}{repeats}."
        if gain < 1 / NOISE:
            verdict = f"{best.label} is slower than {first.label} ({_times(gain)} its throughput)"
        else:
            verdict = f"{best.label} is no faster than {first.label}"
        before, after = first.recording.gpu_utilization, best.recording.gpu_utilization
        busier = before is not None and after is not None and after > before + 0.05
        return verdict + (": the GPU is busier, but gets no more done." if busier else ".")

    def _table(self) -> list[list[str]]:
        heads = ["Run", "Time", "Samples/s", "Data wait", "GPU busy", "Predicted", "Actual"]
        rows, baseline = [heads], self._entries[0].rate
        for previous, entry in zip([None, *self._entries], self._entries, strict=False):
            recording, loading = entry.recording, entry.recording.one_off_seconds
            extra = f" + {format_seconds(loading)} loading" if loading > 0.05 else ""
            rates = (previous.predicted_rate(entry), entry.rate) if previous else (None, None)
            rows.append(
                [
                    entry.label,
                    format_seconds(entry.seconds) + extra,
                    format_count(entry.rate) if recording.loaders else "–",
                    _percent(recording.data_wait),
                    _percent(recording.gpu_utilization),
                    *(_times(rate / baseline if rate and baseline else None) for rate in rates),
                ]
            )
        return rows

    def _bars(self) -> str:
        """Draws the time per thousand samples, so that a trial can stand beside a whole run."""
        entries = [entry for entry in self._entries if entry.rate]
        slowest = min((entry.rate for entry in entries), default=0)
        parts = [
            text(_BAR_LEFT, 14, "■ Data wait", color=ORANGE),
            text(_BAR_LEFT + 90, 14, "■ The rest", color=BLUE),
            text(_BAR_LEFT + _BAR_WIDTH, 14, "time per 1,000 samples", "end"),
        ]
        for row, entry in enumerate(entries, start=1):
            top, width = row * _ROW_HEIGHT, _BAR_WIDTH * slowest / entry.rate
            recording = entry.recording
            wait = width * (recording.training.wait + recording.validation.wait) / entry.seconds
            label = entry.label if len(entry.label) <= 20 else f"{entry.label[:19]}…"
            parts += [
                text(_BAR_LEFT - 8, top + 13, printable(label), "end"),
                rectangle(Box(_BAR_LEFT, top, wait, 18), ORANGE, 0.9),
                rectangle(Box(_BAR_LEFT + wait, top, max(0, width - wait), 18), BLUE, 0.9),
                text(_BAR_LEFT + width + 6, top + 13, format_seconds(1000 / entry.rate)),
            ]
        return picture("".join(parts), (len(entries) + 1) * _ROW_HEIGHT)


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.0%}"


def _times(gain: float | None) -> str:
    return "–" if not gain else f"{gain:.2f}×" if gain < 2 else f"{format_count(gain)}×"

"""What the chart shows, whichever way it is drawn."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

from nbgpu._record.recording import Point, Recording
from nbgpu._show.palette import BLUE, GREEN, GREY, ORANGE, PINK, RED, VIOLET
from nbgpu._units import format_bytes, format_count

# Lines in one panel differ in dash as well as colour.
CARD_LINES = [(BLUE, "solid"), (GREEN, "dashed"), (PINK, "solid"), (VIOLET, "dashed")]
RANK_LINES = [(ORANGE, "solid"), (RED, "dashed"), (RED, "solid"), (ORANGE, "dashed")]
MAX_EPOCH_MARKS = 30

Values = list[float | None]  # None where nothing was measured
Ticks = list[tuple[float, str]]
_PERCENT: Ticks = [(0, "0"), (0.5, "50%"), (1, "100%")]
_TIME_STEPS: tuple[float, ...] = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30)  # seconds
_TIME_STEPS += (60, 120, 300, 600, 900, 1800, 3600, 7200)


@dataclass
class Series:
    label: str
    color: str
    values: Values
    dash: str = "solid"
    filled: bool = False


@dataclass
class Panel:
    title: str
    series: list[Series]
    ticks: Ticks  # the last one is the top

    @property
    def top(self) -> float:
        return self.ticks[-1][0]


@dataclass
class Chart:
    """Three panels over one time axis: shares of the time, throughput, and memory."""

    times: list[float]
    span: float
    time_ticks: Ticks
    panels: list[Panel]
    epochs: list[float] = field(default_factory=list)  # when each after the first began
    validations: list[tuple[float, float]] = field(default_factory=list)


def describe_chart(recording: Recording) -> Chart:
    points = recording.points
    span, time_ticks = _time_axis(recording.seconds, grow=recording.outcome == "running")
    times = [point.time for point in points]
    rates = [_rates(each, times) for each in recording.ranks or [recording]]
    throughput = [
        None if all(rate is None for rate in moment) else sum(rate or 0 for rate in moment)
        for moment in zip(*(samples for _, samples in rates), strict=True)
    ]
    top = _round_up(max((rate or 0 for rate in throughput), default=0))
    waits = [] if recording.is_loaderless else _wait_series(recording, [wait for wait, _ in rates])
    rate = "steps/s" if recording.is_loaderless else "samples/s"
    shares = [
        *waits,
        *_gpu_series(recording, "utilization"),
        Series("CPU", GREY, _levels(points, "cpu"), dash="dotted"),
    ]
    speed = Series(rate, VIOLET, throughput, filled=True)
    memory = [*_gpu_series(recording, "memory"), *_host_memory(recording)]
    panels = [
        Panel("Activity", shares, _PERCENT),
        Panel("Throughput", [speed], [(0, "0"), (top, _si(top))]),
        Panel("Memory", memory, _PERCENT[::2]),
    ]
    for series in (series for panel in panels for series in panel.series):
        series.values[:0] = series.values[:1]  # the first point speaks for the time before it
    drawn_times = [0.0, *(round(time, 3) for time in times)] if times else []
    chart = Chart(drawn_times, span, time_ticks, panels)
    # The recording keeps only some spans of a run with very many, so those go unmarked.
    marked = recording.ranks[0] if recording.ranks else recording
    if marked.training.passes <= MAX_EPOCH_MARKS:
        chart.epochs = [each.start for each in marked.spans if not each.validation][1:]
    if marked.validation.passes <= 3 * MAX_EPOCH_MARKS:
        chart.validations = [(each.start, each.end) for each in marked.spans if each.validation]
    return chart


def _rates(recording: Recording, moments: list[float]) -> tuple[Values, Values]:
    """Wait share and throughput at each moment, over a trailing window of several batches."""
    points = [Point(0.0, 0.0, 0, 0), *recording.points]
    times = [point.time for point in points]
    per_batch = times[-1] / max(1, points[-1].batches)
    window = max(0.2, times[-1] / 100, min(6 * per_batch, times[-1] / 5))
    work = _work_done(recording, points)
    waits: Values = [None] * len(moments)
    throughputs: Values = [None] * len(moments)
    for index, moment in enumerate(moments):
        last = min(len(times) - 1, bisect_left(times, moment))
        first = max(0, bisect_right(times, times[last] - window) - 1)
        point, earlier = points[last], points[first]
        seconds = point.time - earlier.time
        if recording.loaders and seconds > 0 and moment <= times[-1] + 1:  # a rank may end early
            waits[index] = round(min(1.0, max(0.0, (point.wait - earlier.wait) / seconds)), 3)
            throughputs[index] = round(max(0, work[last] - work[first]) / seconds, 2)
    return waits, throughputs


def _work_done(recording: Recording, points: list[Point]) -> list[int]:
    """The samples or steps up to each point. As in the headline, validation is left out."""
    validates = bool(recording.validation.batches)  # or untrained passes are the work itself
    if recording.is_loaderless:
        return [point.batches - validates * point.untrained_batches for point in points]
    return [point.samples - validates * point.untrained_samples for point in points]


def _wait_series(recording: Recording, waits: list[Values]) -> list[Series]:
    """A line of data wait for each rank; of many ranks, for those that wait most."""
    if len(waits) == 1:
        return [Series("Data wait", ORANGE, waits[0], filled=True)]
    ranks = sorted(zip(recording.ranks, waits, strict=True), key=lambda r: -(r[0].data_wait or 0))
    shown = sorted(ranks[: len(RANK_LINES)], key=lambda each: each[0].rank or 0)
    return [
        Series(f"Rank {rank.rank} wait", color, wait, dash)
        for (rank, wait), (color, dash) in zip(shown, RANK_LINES, strict=False)
    ]


def _gpu_series(recording: Recording, metric: str) -> list[Series]:
    cards = [gpu for gpu in recording.gpus if gpu.visible or gpu.used]
    series = []
    for position, gpu in enumerate(cards):
        name = "GPU" if len(cards) == 1 else f"GPU {gpu.index}"
        capacity = gpu.memory_total if metric == "memory" else 1
        values = _levels(recording.points, f"gpu{gpu.index}.{metric}", capacity)
        if any(value is not None for value in values):
            name += f": {format_bytes(gpu.memory_peak or 0)}" if metric == "memory" else " busy"
            color, dash = CARD_LINES[position % len(CARD_LINES)]
            series.append(Series(name, color, values, dash))
    return series


def _host_memory(recording: Recording) -> list[Series]:
    machine, points = recording.machine, recording.points
    peak = max((point.levels.get("ram", 0) for point in points), default=0)
    label = f"RAM: {format_bytes(peak)}" if peak else "RAM"
    series = [Series(label, GREY, _levels(points, "ram", machine.ram_total), filled=True)]
    # Swap is drawn against RAM's size. These two appear only when they matter.
    for name, label, capacity, dash in (
        ("swap", "Swap", machine.ram_total, "dashed"),
        ("shm", "Shared", machine.shm_total, "dotted"),
    ):
        values = _levels(points, name, capacity)
        if any(value and value > 0.1 for value in values):
            series.append(Series(label, RED, values, dash))
    return series


def _levels(points: list[Point], name: str, capacity: float | None = 1) -> Values:
    levels = (point.levels.get(name) for point in points)
    return [None if n is None or not capacity else round(min(1.0, n / capacity), 3) for n in levels]


def _time_axis(seconds: float, grow: bool) -> tuple[float, Ticks]:
    """The axis's span and ticks. A live one grows in rare jumps, so that lines hold still."""
    span = 10 * 2 ** math.ceil(math.log2(max(1, seconds / 10))) if grow else max(seconds, 0.01)
    step = next((step for step in _TIME_STEPS if span / step <= 6), 3600 * math.ceil(span / 21600))
    unit, scale = ("h", 3600) if step >= 3600 else ("min", 60) if step >= 60 else ("s", 1)
    ticks = [index * step for index in range(int(span / step) + 1)]
    return span, [(tick, f"{tick / scale:g} {unit}" if tick else "0") for tick in ticks]


def _round_up(value: float) -> float:
    scale = 10 ** math.floor(math.log10(value)) if value > 0 else 1
    return float(next(step * scale for step in (1, 2, 3, 5, 10) if step * scale >= value))


def _si(value: float) -> str:
    for suffix, scale in (("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return format_count(value / scale) + suffix
    return f"{value:g}"

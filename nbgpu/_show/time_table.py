"""The table of a whole run's time, whichever way it is drawn."""

import math
from dataclasses import dataclass
from pathlib import PurePath

from nbgpu._explain.breakdown import Part, break_down
from nbgpu._explain.finding import Culprit, call_of, lines_among
from nbgpu._record.recording import Recording, Site, total_seconds
from nbgpu._show.palette import BLUE, GREEN, GREY, ORANGE, PINK, RED, VIOLET
from nbgpu._units import format_seconds

WAITING, STEP = "Waiting for data", "The step"
LINES_FROM = (3, 15)  # percent of the run from which a part lists one line, and two
LEAST_LINE, LEAST_CALL = 0.1, 0.25  # of its part, for a line of the user's and a library's call


@dataclass
class HeavyLine:
    seconds: str
    place: str
    source: str


@dataclass
class TimeRow:
    """A part of the run."""

    label: str
    seconds: str
    percent: int
    lines: list[HeavyLine]
    color: str


def describe_time(recording: Recording) -> list[TimeRow]:
    """Rows whose percents add up to 100."""
    time = break_down(recording)
    if not time.seconds:
        return []
    parts = {
        "Set-up": (time.setup, VIOLET),
        "nbgpu's loading": (time.loading, PINK),
        WAITING: (time.waiting, ORANGE),
        "Making batches": (time.making, RED),
        STEP: (time.step, BLUE),
        "Validation": (time.validation, GREEN),
        "The rest": (time.rest, GREY),
    }
    shares = {label: 100 * part.seconds / time.seconds for label, (part, _) in parts.items()}
    percents = _whole_percents(shares, kept=WAITING)  # as the headline gives it
    always = () if recording.data_wait is None else (WAITING, STEP)
    return [
        TimeRow(label, format_seconds(part.seconds), percent, _lines(part, percent), color)
        for label, (part, color) in parts.items()
        if (percent := percents[label]) or label in always
    ]


def _whole_percents(shares: dict[str, float], kept: str) -> dict[str, int]:
    """Rounds down, and then up where most was cut off. `kept` is rounded to the nearest."""
    percents = {label: int(share) for label, share in shares.items()} | {kept: round(shares[kept])}
    others = sorted(shares.keys() - {kept}, key=lambda label: (-(shares[label] % 1), label))
    for label in others[: 100 - sum(percents.values())]:
        percents[label] += 1
    return percents


def _lines(part: Part, percent: int) -> list[HeavyLine]:
    sampled = total_seconds(part.sites)
    heavy = [
        _line(each, each.share * sampled)
        for each in lines_among(part.sites)
        if each.share * sampled >= _least_share(each.site) * part.seconds
    ]
    return heavy[: sum(percent >= least for least in LINES_FROM)]


def _least_share(site: Site) -> float:
    """A builtin that a library calls says nothing, however heavy."""
    return LEAST_LINE if site.line else LEAST_CALL if "." in (call_of(site) or "") else math.inf


def _line(culprit: Culprit, seconds: float) -> HeavyLine:
    site = culprit.site
    if not site.line:
        return HeavyLine(format_seconds(seconds), "in", call_of(site) or "")
    place = f"{PurePath(site.file or '').name}, line {site.line}:"
    return HeavyLine(format_seconds(seconds), place, site.source or "")

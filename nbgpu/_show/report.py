"""What is said about a run, whichever way it is drawn, and its form as plain text."""

import re
import textwrap
from dataclasses import dataclass

from nbgpu._address import page
from nbgpu._explain import Finding
from nbgpu._explain.breakdown import break_down
from nbgpu._explain.setup_rules import epoch_seconds
from nbgpu._machine.gpus import harmful
from nbgpu._record.recording import Recording
from nbgpu._show.fix_text import code_text, diff_text
from nbgpu._show.time_table import TimeRow, describe_time
from nbgpu._units import format_bytes, format_count, format_seconds, format_table, plural

UNEVEN = 0.2  # between cards, as when nn.DataParallel leaves the gathering to the first
LEAST_GAIN = 1.05  # less would be shown as 1×
DILUTED = 1.25  # the loop's gain over the whole run's
_NO_LOADER = (
    "No loader, optimizer or backward pass was seen. If there is a loop, wrap what it iterates "
    "over in nbgpu.track()."
)
_TOO_SHORT = "Too short to judge: a verdict needs ten steps and half a second."
_WIDTH, _TABLE_WIDTH = 100, 120
_GLUE = "\N{NO-BREAK SPACE}"
_INDENT = " " * 9


@dataclass
class VerdictRow:
    """A labelled line of the verdict: words, then perhaps code."""

    label: str
    words: str
    code: str | None = None
    link: str | None = None  # to the manual
    diff: str | None = None  # in place of code, for the user's files


@dataclass
class Report:
    """The words about a run: a headline, the verdict's rows, a line of details and its time."""

    name: str | None
    headline: str
    rows: list[VerdictRow]
    details: str
    time: list[TimeRow]

    @property
    def title(self) -> str:
        return f"{self.name}: {self.headline}" if self.name else self.headline


def describe_run(recording: Recording, findings: list[Finding]) -> Report:
    if recording.outcome == "running":
        rows, time = _live_rows(findings), []
    else:
        rows = [*map(_rank_row, recording.ranks), *_rows(recording, findings)]
        only_died = [finding.cause for finding in findings] == ["out_of_memory"]
        time = [] if only_died else describe_time(recording)
    return Report(recording.name, headline(recording), rows, " · ".join(_details(recording)), time)


def headline(recording: Recording) -> str:
    wait, rate = recording.data_wait, recording.samples_per_second
    if recording.is_loaderless and recording.steps_per_second:
        return f"{format_count(recording.steps_per_second)} steps/s · {_gpu(recording)} · no loader"
    if wait is None or rate is None:
        when = "yet" if recording.outcome == "running" else "seen"
        return f"No batches {when} · {_gpu(recording)}"
    waiting = f"Waiting for data {wait:.0%} of the time"
    fresh = recording.fresh_samples_per_second or 0
    echoed = f" ({format_count(fresh)} fresh)" if fresh < rate else ""
    return f"{waiting} · {_gpu(recording)} · {format_count(rate)} samples/s{echoed}"


def _gpu(recording: Recording) -> str:
    shares = [g.utilization for g in recording.gpus if g.used and g.utilization is not None]
    if len(shares) == 1:
        return f"GPU {shares[0]:.0%} busy"
    if shares:
        uneven = " (uneven)" if max(shares) - min(shares) > UNEVEN else ""
        return f"{len(shares)} GPUs {min(shares):.0%} to {max(shares):.0%} busy{uneven}"
    if recording.on_cuda or recording.on_other_gpu:
        return "GPU utilization unknown"
    return "GPU not used" if recording.gpus or recording.on_other_gpu is not None else "no GPU"


def _live_rows(findings: list[Finding]) -> list[VerdictRow]:
    """The verdict so far. It is always one row, so that the chart does not jump."""
    if not findings:
        return [VerdictRow("Cause", "measuring…")]
    top = next((each for each in findings if each.cause != "setup"), findings[0])  # that is over
    where = f" ({top.file}, line {top.line})" if top.line else ""
    return [VerdictRow(_label(top), top.message.removesuffix(".") + where)]


def _rank_row(rank: Recording) -> VerdictRow:
    return VerdictRow(f"Rank {rank.rank}", f"{headline(rank)} · {_details(rank)[0]}")


def _rows(recording: Recording, findings: list[Finding]) -> list[VerdictRow]:
    rows: list[VerdictRow] = []
    advised = set()
    for finding in findings:
        label = "Also" if rows else _label(finding)
        if rows and finding.cause in ("compute_bound", "unknown"):  # after the set-up
            label = "Loop"
        words = f"{finding.message} {finding.evidence}".strip()
        link = page(f"docs/verdicts.md#{finding.cause}")
        rows.append(VerdictRow(label, words, finding.source, link))
        if finding.advice and finding.advice not in advised:  # several causes can share a fix
            advised.add(finding.advice)
            words = f"{_gain(finding)} {finding.advice}".strip()
            label = "Try" if finding.cause in ("compute_bound", "unknown") else "Fix"
            rows.append(VerdictRow(label, words, code_text(finding), diff=diff_text(finding)))
    if all(finding.cause == "setup" for finding in findings):
        rows.append(VerdictRow("Note", _TOO_SHORT if recording.loaders else _NO_LOADER))
    return rows


def _gain(finding: Finding) -> str:
    """What the fix gains: for the run, or for the loop where set-up dilutes that."""
    run = finding.speedup or 1.0
    loop = finding._loop_speedup or run
    if max(run, loop) < LEAST_GAIN:
        return ""
    is_diluted = loop >= DILUTED * run or run < LEAST_GAIN
    gain = f"{format_count(loop if is_diluted else run)}× faster"
    if is_diluted:
        gain += " in the loop"
        gain += f" ({format_count(run)}× with set-up)" if run >= LEAST_GAIN else ""
    return f"About {gain}, as tried on a sample." if finding._is_tried else f"An estimated {gain}."


def _label(finding: Finding) -> str:
    return {"compute_bound": "Healthy", "unknown": "Unclear"}.get(finding.cause, "Cause")


def _details(recording: Recording) -> list[str]:
    training, machine = recording.training, recording.machine
    parts = [f"{plural(training.batches, 'step')} in {format_seconds(recording.seconds)}"]
    if recording.ranks:
        parts[0] += f" on {plural(len(recording.ranks), 'rank')}"
    elif recording.outcome == "trial":
        parts[0] += ", stopped after the trial"
    elif recording.outcome in ("died", "interrupted", "failed"):
        parts[0] += f", {recording.outcome}"
    if training.batches:
        in_steps = break_down(recording).step.seconds * max(1, len(recording.ranks))
        wait, step = (format_seconds(t / training.batches) for t in (training.wait, in_steps))
        each = f"per batch {wait} waiting, {step} in the step"
        parts.append(f"{step} a step" if recording.is_loaderless else each)
    if recording.outcome != "finished" and (epoch := epoch_seconds(recording)):
        parts.append(f"about {format_seconds(epoch)} an epoch")
    if recording.one_off_seconds > 0.05:
        parts.append(f"{format_seconds(recording.one_off_seconds)} of one-off loading")
    parts.append(f"{plural(machine.cores, 'core')}, {format_bytes(machine.ram_total)} RAM")
    for gpu in recording.gpus:
        if gpu.used:
            parts.append(gpu.name)
            if gpu.throttled and (reasons := " and ".join(harmful(gpu.throttle_reasons))):
                parts.append(f"slowed by {reasons} {gpu.throttled:.0%} of the time")
            readings = {"utilization": gpu.utilization, "memory use": gpu.memory_peak}
            parts += [f"NVML gives no {name}" for name in readings if readings[name] is None]
    if machine.gpu_absence and recording.on_other_gpu is None:
        parts.append(machine.gpu_absence)
    return parts


def report_text(report: Report) -> str:
    lines = [printable(report.title), printable(f"({report.details})")]
    for row in report.rows:
        code = [f"{_INDENT}    {line}" for line in (row.code or "").splitlines()]
        lines += map(printable, _wrap(row) + code)
        if row.diff:  # as it is: `git apply` takes neither indentation nor escapes
            lines += ["", row.diff, ""]
    lines += _time_text(report.time)
    if link := next((row.link for row in report.rows if row.link), None):
        lines.append(printable("See".ljust(len(_INDENT)) + link))
    return "\n".join(lines)


def _wrap(row: VerdictRow) -> list[str]:
    """A row's label and words, with no break inside a path, or between a number and its unit."""
    glued = re.sub(r"(?<=\d) (?=([mµ]?s|min|h|[kMGT]?B)\b)", _GLUE, row.words)
    lines = textwrap.wrap(
        glued, _WIDTH - len(_INDENT), break_long_words=False, break_on_hyphens=False
    )
    return _labelled(row.label, [line.replace(_GLUE, " ") for line in lines])


def _labelled(label: str, lines: list[str]) -> list[str]:
    return [("" if n else label).ljust(len(_INDENT)) + line for n, line in enumerate(lines)]


def _time_text(rows: list[TimeRow]) -> list[str]:
    cells = []
    for row in rows:
        heavy = [(line.seconds, printable(f"{line.place} {line.source}")) for line in row.lines]
        first, *others = heavy or [("", "")]
        cells.append([row.label, row.seconds, f"{row.percent}%", "", *first])
        cells += [["", "", "", "", *other] for other in others]
    lines = format_table(cells, "<>><><").split("\n") if cells else []
    labelled = _labelled("Time", lines)
    return [
        line if len(line) <= _TABLE_WIDTH else f"{line[: _TABLE_WIDTH - 1]}…" for line in labelled
    ]


def status_line(report: Report) -> str:
    return printable(" · ".join([report.title, *(row.words for row in report.rows)]))


def printable(text: str) -> str:
    """Escapes control characters, so that a name or a line of source cannot drive a terminal."""
    return re.sub(
        r"[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text
    )

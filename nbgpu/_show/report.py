"""What is said about a run, whichever way it is drawn."""

from dataclasses import dataclass
from datetime import datetime

from nbgpu._address import page
from nbgpu._explain import Finding
from nbgpu._explain.breakdown import break_down
from nbgpu._explain.setup_rules import epoch_seconds
from nbgpu._machine.gpus import harmful
from nbgpu._record.progress import BATCH, Progress
from nbgpu._record.recording import Recording
from nbgpu._show.fix_text import code_text, diff_text
from nbgpu._show.time_table import TimeRow, describe_time
from nbgpu._units import format_bytes, format_count, format_seconds, plural

UNEVEN = 0.2  # between cards, as when nn.DataParallel leaves the gathering to the first
LEAST_GAIN = 1.05  # less would be shown as 1×
DILUTED = 1.25  # the loop's gain over the whole run's
_NO_LOADER = (
    "No loader, optimizer or backward pass was seen. If there is a loop, wrap what it iterates "
    "over in nbgpu.track()."
)
_NO_BATCH = "The code {} before its first batch, so there is nothing to judge."
_TOO_SHORT = "Too short to judge: a verdict needs ten steps and half a second."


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
    is_live: bool

    @property
    def title(self) -> str:
        return f"{self.name}: {self.headline}" if self.name else self.headline


def describe_run(recording: Recording, findings: list[Finding]) -> Report:
    is_live = recording.outcome == "running"
    if is_live:
        rows = _live_rows(findings)
    else:
        rows = [*map(_rank_row, recording.ranks), *_rows(recording, findings)]
    if recording.progress:
        rows.append(_finish_row(recording.progress, is_live))
    only_died = [finding.cause for finding in findings] == ["out_of_memory"]
    time = [] if only_died else describe_time(recording)
    details = " · ".join(_details(recording))
    return Report(recording.name, headline(recording), rows, details, time, is_live)


def page_title(name: str, recording: Recording) -> str:
    """A name with the run's date, which runs of release 0.1.0 do not have."""
    try:
        return f"{name}, {datetime.fromisoformat(recording.started or ''):%Y-%m-%d %H:%M %Z}"
    except ValueError:
        return name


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


def _finish_row(progress: Progress, is_live: bool) -> VerdictRow:
    """The projected finish, with the loop that it is of."""
    unit = progress.unit if len(progress.unit.strip("_")) > 2 else "round"  # not "i" or "_"
    place = f"{unit} {min(progress.done + 1, progress.total):,} of {progress.total:,}"
    left = f"about {format_seconds(max(1, round(progress.seconds_left)))}"
    work = "This epoch" if unit == BATCH else "The loop"
    early = ", unless it stops early" if progress.may_stop_early else ""
    if is_live:
        return VerdictRow("Finish", f"{work} ends in {left}{early} ({place}).")
    return VerdictRow("Finish", f"{work} would have taken {left} more{early} ({place}).")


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
        rows.append(VerdictRow("Note", _why_no_verdict(recording)))
    return rows


def _why_no_verdict(recording: Recording) -> str:
    if recording.loaders:
        return _TOO_SHORT
    endings = {"failed": "failed", "interrupted": "was interrupted", "died": "was killed"}
    ending = endings.get(recording.outcome)
    return _NO_BATCH.format(ending) if ending else _NO_LOADER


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
            parts.append(f"GPU {gpu.index}: {gpu.name}" if len(recording.gpus) > 1 else gpu.name)
            if gpu.throttled and (reasons := " and ".join(harmful(gpu.throttle_reasons))):
                parts.append(f"slowed by {reasons} {gpu.throttled:.0%} of the time")
            readings = {"utilization": gpu.utilization, "memory use": gpu.memory_peak}
            parts += [f"NVML gives no {name}" for name in readings if readings[name] is None]
    if machine.gpu_absence and recording.on_other_gpu is None:
        parts.append(machine.gpu_absence)
    return parts

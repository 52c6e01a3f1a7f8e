"""Tells the work that happens once from the loop, and reports it where it is much of the run."""

import re
from dataclasses import replace

from nbgpu._explain import thresholds
from nbgpu._explain.breakdown import break_down
from nbgpu._explain.finding import Finding, culprit_among, pin
from nbgpu._explain.recurrence import Recurrence
from nbgpu._record.lines import stages
from nbgpu._record.recording import (
    IN_TRAINING,
    IN_VALIDATION,
    OUTSIDE,
    SETUP,
    Recording,
    Site,
    total_seconds,
)
from nbgpu._units import format_seconds

_KEEP = "keep the result, in a cell of its own or in a file"
# A pattern in the line or the call beneath it -> the way out. The first that matches wins.
_WAYS_OUT = {
    r"download|urlopen|urlretrieve|requests\.|from_pretrained|\.hub\b|extractall|unpack_archive": (
        "Download and unpack into a folder that lasts between runs, and load it in a cell of its "
        "own."
    ),
    r"read_csv|read_excel|read_json|loadtxt|genfromtxt": (
        "Parse the file once, and save it with df.to_parquet or np.save, which load much faster. "
        "usecols= skips the columns that you do not need."
    ),
    r"iterrows|itertuples|\.(progress_)?apply\b|\.i?loc\[|_i?LocIndexer|_LocationIndexer": (
        f"Work on whole columns in place of one row at a time, and {_KEEP}."
    ),
    r"tokeniz": f"Give the tokenizer many texts in each call, and {_KEEP}.",
    r"PIL\.|imread|soundfile|librosa|torchaudio": (
        f"Decode the files once and {_KEEP}. nbgpu.load does that for a folder."
    ),
}
_OTHER_WAY_OUT = f"Do it once and {_KEEP}."
_IN_PASSES = (IN_TRAINING, IN_VALIDATION)
_SAME = "Training stays the same."


class OneOff:
    """A run's one-off work by kind, and the loop that is left. Figures are in seconds."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.time = recording, break_down(recording)
        self.recurrence = Recurrence(recording)
        setup = self.time.setup
        self.later = [site for site in self.time.rest.sites if self.recurrence.ran_once(site)]
        self.preparing: list[Site] = []
        self.repeated: list[Site] = []
        self.compiling: list[Site] = []
        self.imports: list[Site] = []
        is_compiled = any(map(_is_compiler, setup.sites))
        for site in setup.sites:
            if is_compiled and site.phase in _IN_PASSES:  # with what the compiler imports
                self.compiling.append(site)
            elif _is_import(site):
                self.imports.append(site)
            else:
                (self.repeated if self.recurrence.folds(site) else self.preparing).append(site)
        # With no samples to say otherwise, set-up is the user's own.
        unsampled = 0.0 if recording.sites else recording.setup_seconds
        self.avoidable = unsampled + total_seconds(
            self.preparing + self.repeated + self.compiling + self.later
        )
        self.seconds = setup.seconds + total_seconds(self.later)
        self.loop_seconds = self.time.seconds - self.time.loading.seconds - self.seconds

    def loop_alone(self) -> Recording:
        """The recording with all its one-off work filed as set-up, which the loop's rules skip."""
        recording, recurrence = self.recording, self.recurrence
        moved = total_seconds(
            [site for site in self.later + self.repeated if site.phase == OUTSIDE]
        )
        if recording.lead_in_seconds:
            in_passes = recording.lead_in.fetch + recording.lead_in.step
            moved += max(0.0, recording.lead_in_seconds - recording.setup_seconds - in_passes)
        sites = [
            replace(site, loader=None)
            if site.phase == SETUP or recurrence.ran_once(site) or recurrence.folds(site)
            else site
            for site in recording.sites
        ]
        return replace(recording, sites=sites, setup_seconds=recording.setup_seconds + moved)


def with_setup(one_off: OneOff, findings: list[Finding]) -> list[Finding]:
    """The loop's findings, and set-up: first if it outweighs the loop, or else after them.

    A short run stands for a long one, so imports and warm-up, which every run pays once and the
    user can do little about, never come before a verdict on the loop.
    """
    recording, loop, avoidable = one_off.recording, one_off.loop_seconds, one_off.avoidable
    if recording.outcome != "finished":
        loop = max(loop, epoch_seconds(recording) or 0.0)
    is_enough = avoidable >= thresholds.SETUP_SECONDS
    if is_enough and avoidable > loop:
        return [_avoidable(one_off), *findings]
    if is_enough and findings and avoidable >= thresholds.SETUP * (avoidable + loop):
        return [*findings, _avoidable(one_off)]
    unavoidable = one_off.seconds - avoidable
    is_wanted = findings or (not recording.loaders and recording.outcome in ("finished", "running"))
    if is_wanted and unavoidable > max(loop, thresholds.SETUP_SECONDS):
        return [*findings, _unavoidable(one_off, unavoidable)]
    is_healthy = findings and findings[0].cause == "compute_bound"
    if is_healthy and one_off.seconds >= thresholds.MENTION * recording.seconds:
        once = f"Other work took {format_seconds(one_off.seconds)}, which happens once."
        return [replace(findings[0], evidence=f"{findings[0].evidence} {once}"), *findings[1:]]
    return findings


def epoch_seconds(recording: Recording) -> float | None:
    """A training pass's time, projected from the batches so far."""
    loader = max(recording.loaders, key=lambda note: note.training.batches, default=None)
    if loader is None or not loader.pass_batches or loader.training.batches < 2:
        return None
    tally = loader.training
    later_batches = tally.batches - tally.passes
    if later_batches < 1:
        return None
    per_batch = (tally.fetch - tally.startup) / later_batches + tally.step / tally.batches
    # The host runs ahead of a GPU, so the time so far has paid for fewer steps than were launched.
    per_batch *= tally.batches / max(1, tally.batches - recording.queued_steps)
    return tally.startup / max(1, tally.passes) + per_batch * loader.pass_batches


def _avoidable(one_off: OneOff) -> Finding:
    sites = max(
        one_off.preparing, one_off.repeated, one_off.later, one_off.compiling, key=total_seconds
    )
    culprit = culprit_among(sites)
    if sites is one_off.compiling:
        message = "Compiling the model takes much of the run."
        advice = (
            "torch.compile pays back only in long runs: leave it out of short ones. Keep the "
            "folder in TORCHINDUCTOR_CACHE_DIR between runs, and pass dynamic=True if shapes vary. "
            "Training stays the same, up to rounding."
        )
    elif sites is one_off.repeated:
        times = one_off.recurrence.folds(max(sites, key=lambda site: site.seconds))
        message = f"Set-up is repeated {times} times, before each fold or new loader."
        advice = (
            f"Move the work that they all share above their loop, so that it runs once. {_SAME}"
        )
    elif sites is one_off.later:
        message = "One-off work outside the loop takes much of the run."
        advice = f"Run it on a sample, or apart from training, in a cell of its own. {_SAME}"
    else:
        is_over = one_off.recording.loaders or one_off.recording.outcome != "running"
        message = "Setting up takes much of the run." if is_over else "Still setting up."
        words = f"{culprit.site.source} {culprit.site.call}" if culprit else ""
        ways = (way for pattern, way in _WAYS_OUT.items() if re.search(pattern, words, re.I))
        advice = f"{next(ways, _OTHER_WAY_OUT)} {_SAME}"
    seconds = total_seconds(sites) or one_off.avoidable
    return pin(_finding(one_off, one_off.avoidable, seconds, message, advice), culprit)


def _unavoidable(one_off: OneOff, seconds: float) -> Finding:
    if total_seconds(one_off.imports) < seconds / 2:
        message = "The first steps are slow, while torch warms up. That happens once."
        return _finding(one_off, seconds, seconds, message)
    message = "Importing libraries is slow. That happens once for each script or kernel."
    return pin(_finding(one_off, seconds, seconds, message), culprit_among(one_off.imports))


def _finding(
    one_off: OneOff, cost: float, named: float, message: str, advice: str | None = None
) -> Finding:
    """`named` is the part of the `cost` that the message is about."""
    recording, loop = one_off.recording, format_seconds(one_off.loop_seconds)
    beside = f"against {loop} for the loop" if recording.loaders else "and no step was seen"
    share = min(1.0, cost / max(1e-9, recording.seconds - recording.one_off_seconds))
    evidence = f"It took {format_seconds(named)}, {beside}."
    return Finding("setup", share, message, evidence, advice=advice)


def _is_compiler(site: Site) -> bool:
    return site.phase in _IN_PASSES and bool(site.line) and "importlib" not in site.libraries


def _is_import(site: Site) -> bool:
    """Whether a library is loading. What the user's own module does on import is their work."""
    is_library = "importlib" in site.libraries or site.libraries == ["torch"] or not site.line
    return site.stage == stages.STARTUP and is_library

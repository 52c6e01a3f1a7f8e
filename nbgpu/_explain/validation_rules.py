"""The rule for time spent scoring the model."""

from collections.abc import Iterator
from dataclasses import replace

from nbgpu._explain import thresholds
from nbgpu._explain.breakdown import break_down
from nbgpu._explain.costs import Costs
from nbgpu._explain.finding import Finding, culprit_among, pin
from nbgpu._record.recording import (
    AMID_STEPS,
    IN_VALIDATION,
    OUTSIDE,
    LoaderNote,
    Recording,
    total_seconds,
)
from nbgpu._units import format_seconds

_SAME = "Training stays the same, unless a scheduler or early stopping uses the score."


def validation(costs: Costs) -> Iterator[Finding]:
    """Finds the training set being scored again, or else too much of any evaluation."""
    recording = costs.recording
    again = [note for note in recording.loaders if _scores_training_set(recording, note)]
    seconds = sum(note.validation.step + note.validation.wait for note in again)
    seconds -= recording.lead_in.step + recording.lead_in.wait  # which may have been theirs
    scoring = break_down(recording).validation
    unfed = [site for site in scoring.sites if site.phase in (OUTSIDE, AMID_STEPS)]
    outside = total_seconds(unfed)
    if costs.weight(seconds) >= thresholds.MATTERS:
        yield _rescoring(costs, max(again, key=lambda note: note.validation.step), seconds)
    elif costs.weight(scoring.seconds) >= thresholds.VALIDATION:
        finding = Finding(
            "validation",
            costs.share(scoring.seconds),
            "Validation is taking over the run.",
            advice="Validate less often or on a fixed subset, under torch.inference_mode() and "
            f"with a larger batch. {_SAME}",
        )
        if outside > scoring.seconds / 2:
            evidence = f"Evaluating the model without a loader took {format_seconds(outside)}."
            yield pin(replace(finding, evidence=evidence), culprit_among(unfed))
        else:
            samples = recording.validation.samples - recording.lead_in.samples
            evidence = f"It ran on {samples:,} samples"
            if trained := recording.training.samples:
                evidence += f", against {trained:,} for training"
            note = max(recording.loaders, key=lambda note: note.validation.step)
            yield _at_its_line(costs, replace(finding, evidence=f"{evidence}."), note)


def _scores_training_set(recording: Recording, note: LoaderNote) -> bool:
    """Whether it has passes with no learning, since training began, over all the training data."""
    samples = note.validation.samples - recording.lead_in.samples
    for trained in (each for each in recording.loaders if each.training.batches):
        # Samplers can split one dataset, so a second loader must serve all of it.
        is_whole = note.length and note.length == trained.length == note.pass_samples
        is_twin = is_whole and note.dataset_id and note.dataset_id == trained.dataset_id
        a_pass = trained.training.samples / max(1, trained.training.passes)
        if (trained is note or is_twin) and samples >= a_pass / 2 > 0:
            return True
    return False


def _rescoring(costs: Costs, note: LoaderNote, seconds: float) -> Finding:
    name = note.binding.name if note.binding and not note.binding.is_call else None
    if note.training.batches:
        loader = f"{name}, the training loader" if name else "the training loader"
    else:
        loader = f"{name + ', ' if name else ''}a second loader over the training data"
    finding = Finding(
        "validation",
        costs.share(seconds),
        f"The whole training set is scored again, through {loader}.",
        f"That took {format_seconds(seconds)}.",
        advice="Add up the loss and accuracy in the training pass, which has computed the "
        f"predictions already, or score a small fixed subset. {_SAME}",
    )
    return _at_its_line(costs, finding, note)


def _at_its_line(costs: Costs, finding: Finding, note: LoaderNote) -> Finding:
    """The finding, pointing at the line that starts the loader's passes, or else their heaviest."""
    if at := note.validated_at:
        evidence = f"{finding.evidence} It starts at {at.file}, line {at.line}:"
        return replace(finding, evidence=evidence, file=at.file, line=at.line, source=at.source)
    return pin(finding, culprit_among([s for s in costs.loop_sites if s.phase == IN_VALIDATION]))

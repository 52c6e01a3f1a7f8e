"""Rules for several processes that train in step."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace

from nbgpu._explain import thresholds
from nbgpu._explain.costs import Costs
from nbgpu._explain.finding import Finding, culprit_among, pin, without_gain
from nbgpu._explain.setup_rules import OneOff
from nbgpu._record.lines import stages
from nbgpu._record.recording import Recording, Site
from nbgpu._units import format_seconds


def across_ranks(
    ranks: list[Recording], explain: Callable[[Recording], list[Finding]]
) -> list[Finding]:
    """The straggler and its cause, or else the findings of the rank that has most to do."""
    trained = [(Costs(OneOff(rank).loop_alone()), rank) for rank in ranks if rank.training.batches]
    if not trained:
        return explain(max(ranks, key=lambda rank: rank.seconds))
    (slowest, recording), *others = sorted(trained, key=lambda each: -_own_work(each[0]))
    # Judged as if alone: what it loses in collectives is the network's doing, not a straggler's.
    findings = explain(replace(recording, world_size=1))
    cause = next((each for each in findings if each.cause != "setup"), None)
    if not cause or not others or recording.world_size == 1:
        return findings
    excess = _own_work(slowest) - statistics.median(_own_work(costs) for costs, _ in others)
    lost = excess * recording.training.batches
    if slowest.weight(lost) < thresholds.STRAGGLER:
        return findings
    at = findings.index(cause)
    if cause.cause in ("compute_bound", "unknown"):
        model = [site for site in slowest.loop_sites if site not in _waiting_sites(slowest)]
        advice = "Give every rank batches of similar size, and the same hardware."
        cause = Finding("", 0, "Its steps themselves are slower.", advice=advice)
        cause = pin(cause, culprit_among(model))
    straggler = replace(
        cause,
        cause="straggler",
        share=max(slowest.share(lost), cause.share),  # it stands for its cause too
        message=f"Rank {recording.rank} holds up the rest, "
        f"by {format_seconds(excess)} a step. {cause.message}",
    )
    findings[at] = straggler
    return [*map(without_gain, findings)]  # the next slowest rank would set the pace


def held_up(costs: Costs) -> Iterator[Finding]:
    """A straggler, as seen from one of the ranks that wait for it."""
    recording, seconds = costs.recording, _waiting(costs)
    if recording.world_size > 1 and costs.weight(seconds) >= thresholds.HELD_UP:
        per_step = format_seconds(seconds / max(1, recording.training.batches))
        finding = Finding(
            "straggler",
            costs.share(seconds),
            f"This rank waits for another of the {recording.world_size}, or for the network.",
            f"It is blocked for {per_step} a step.",
            advice="To find the slow rank, start the job with torchrun -m nbgpu run.",
        )
        yield pin(finding, culprit_among(_waiting_sites(costs), lambda site: site.blocked))


def _waiting_sites(costs: Costs) -> list[Site]:
    """Where a rank waits for others: in collectives, and on the CPU in the backward pass."""
    return [
        site
        for site in costs.loop_sites
        if site.stage == stages.COLLECTIVE
        or ("backward" in (site.call or "") and not costs.recording.on_cuda)
    ]


def _waiting(costs: Costs) -> float:
    return sum(site.blocked for site in _waiting_sites(costs))


def _own_work(costs: Costs) -> float:
    """A rank's seconds per step, without its waiting for the others."""
    recording = costs.recording
    if recording.on_cuda:  # a GPU that waits in a collective looks busy, so steps say nothing
        seconds = costs.data + costs.losses.overhead
    else:
        seconds = sum(feed.tally.fetch + feed.tally.step for feed in costs.feeds) - _waiting(costs)
    return seconds / recording.training.batches

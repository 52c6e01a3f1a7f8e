"""Finds steps that keep getting slower although their input stays the same."""

import re
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from statistics import fmean, median_low

from nbgpu._explain import thresholds
from nbgpu._explain.costs import Costs
from nbgpu._explain.finding import Culprit, Finding, culprit_among, pin
from nbgpu._record.lines import stages
from nbgpu._record.recording import IN_TRAINING, Site, total_seconds
from nbgpu._record.trend import Pace
from nbgpu._units import format_seconds

# A pattern in the line -> why it gets slower, and the way out. The first that matches wins.
_MISTAKES = {
    r"retain_graph\s*=\s*True": (
        "backward runs through all the steps before it",
        "Detach what is carried from one step to the next, such as a recurrent state: "
        "h = h.detach(). Then remove retain_graph=True. This changes training: gradients stop at "
        "the start of each batch.",
    ),
    r"^(\S+) *= *(\1 *\+ *\[|.*\b(cat|concat|concatenate|[vh]stack|append)\(.*(?<![\w.])\1(?!\w))"
    r"|^(\S+) *= *\4\._?append\(|\.loc\[len\(": (
        "all the results so far are copied to add one more",
        "Append to a list in the loop, and join its parts once after it. Training stays the same.",
    ),
    r"(?<![\w)\]]\.)\b(sum|max|min|sorted)\(|\b(np|numpy|torch|statistics|pd)\.(sum|f?mean|average"
    r"|median|std|stack|cat|concatenate|tensor|array|DataFrame)\(|_score\(": (
        "it goes through all the results so far",
        "Keep a running total and a count, or work it out once an epoch. Training stays the same.",
    ),
}
_OTHER_MISTAKE = (
    "one line has more to do each time",
    "Look for a list, table or file that grows at each step, and that this line goes through. "
    "Run it once an epoch. Training stays the same.",
)


@dataclass
class Growth:
    """Steps that went from `first` seconds to `last`, which lost `seconds` in all."""

    first: float
    last: float
    seconds: float
    culprit: Culprit | None = None  # only where the line explains it

    def __str__(self) -> str:
        return f"from {format_seconds(self.first)} to {format_seconds(self.last)}"


def find_growth(costs: Costs) -> Growth | None:
    """The growth over the run, or within each pass, that costs enough to matter."""
    recording = costs.recording
    index, note = max(enumerate(recording.loaders), key=lambda each: each[1].training.step)
    tally = note.training
    sites = [s for s in costs.loop_sites if s.loader == index and s.phase == IN_TRAINING]
    for paces in (note.run_trend, note.pass_trend):
        if not _rises(paces):
            continue
        share = 1 - paces[0].quickest / fmean(pace.quickest for pace in paces)
        last = median_low(pace.quickest for pace in paces[-3:])
        growth = Growth(paces[0].quickest, last, share * tally.step)
        is_hidden = recording.on_cuda and growth.last * tally.batches < tally.step / 2  # by a queue
        if is_hidden or costs.weight(growth.seconds) < thresholds.MATTERS:
            continue
        growth.culprit = _line_among([site for site in sites if _mistake_at(site)], sites, share)
        if growth.culprit:
            return growth
        if not _is_steady(paces) or (recording.run_queue_seconds or 0) > growth.seconds / 2:
            continue  # the machine may have grown busier
        host_work = [site for site in sites if site.stage in stages.OVERHEAD_STAGES]
        growth.culprit = _line_among(host_work, sites, share)
        # If every pass starts afresh and no line is to blame, the data is sorted by length.
        if growth.culprit or (paces is note.run_trend and paces[0].batch_bytes):
            return growth
    return None


def growth_finding(costs: Costs, growth: Growth, culprit: Culprit) -> Finding:
    why, advice = _mistake_at(culprit.site) or _OTHER_MISTAKE
    message = f"Each step is slower than the last, because {why}."
    evidence = f"Steps went {growth}."
    finding = Finding("loop_overhead", costs.share(growth.seconds), message, evidence)
    return pin(replace(finding, advice=advice), culprit)


def _rises(paces: list[Pace]) -> bool:
    """Whether the steps get slower, in more than one jump, while the batches get no larger."""
    if len(paces) < thresholds.MIN_STRETCHES:
        return False
    times = _quarter_times(paces)
    times = [min(times[index:]) for index in range(4)]  # what a later quarter beats was noise
    rises = [after - before for before, after in pairwise(times)]
    sizes = ([pace.batch_bytes for pace in part if pace.batch_bytes] for part in _quarters(paces))
    means = [fmean(measured) for measured in sizes if measured]
    return (
        times[-1] >= thresholds.GROWING_STEPS * times[0]
        and median_low(rises) > thresholds.STEADY_RISE * sum(rises)
        and (not means or means[-1] <= thresholds.EQUAL_INPUT * means[0])
    )


def _is_steady(paces: list[Pace]) -> bool:
    """Whether every quarter adds to the rise, and hardly a stretch beats an earlier one."""
    rises = [after - before for before, after in pairwise(_quarter_times(paces))]
    in_order = fmean(first.quickest < later.quickest for first, later in combinations(paces, 2))
    return min(rises) > thresholds.STEADY_RISE * sum(rises) and in_order >= thresholds.IN_ORDER


def _quarters(paces: list[Pace]) -> list[list[Pace]]:
    return [paces[len(paces) * i // 4 : len(paces) * (i + 1) // 4] for i in range(4)]


def _quarter_times(paces: list[Pace]) -> list[float]:
    return [median_low(pace.quickest for pace in quarter) for quarter in _quarters(paces)]


def _line_among(suspects: list[Site], sites: list[Site], share: float) -> Culprit | None:
    """The heaviest suspect, if it is enough of all the `sites` to hold the growth's `share`."""
    if not (culprit := culprit_among(suspects)) or not culprit.site.line:
        return None
    culprit.share *= total_seconds(suspects) / total_seconds(sites)
    return culprit if culprit.share >= share / 2 else None


def _mistake_at(site: Site) -> tuple[str, str] | None:
    matches = (
        words for pattern, words in _MISTAKES.items() if re.search(pattern, site.source or "")
    )
    return next(matches, None)

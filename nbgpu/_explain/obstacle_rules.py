"""Rules for time lost to data through how a loader is used, and not to its items."""

from collections.abc import Iterator
from dataclasses import replace

from nbgpu._explain import thresholds
from nbgpu._explain.costs import Costs
from nbgpu._explain.feed_costs import FeedCosts
from nbgpu._explain.finding import Finding, culprit_among, pin
from nbgpu._record.lines import stages
from nbgpu._units import format_seconds, plural

_ALL_CORES = "os.sched_setaffinity(0, range(os.cpu_count()))"


def obstacles(costs: Costs) -> Iterator[Finding]:
    """Finds a slow sampler, a new iterator for each batch, and a narrowed CPU affinity."""
    accounts = {"sampler": _slow_sampler, "restarts": _restarts, "affinity": _pinned_workers}
    for name, account in accounts.items():
        seconds = sum(feed.obstacles.get(name, 0.0) for feed in costs.feeds)
        seconds += sum(feed.teardown for feed in costs.feeds if name == "restarts")
        is_part = costs.weight(seconds) >= thresholds.MENTION and costs.matters(costs.data)
        if seconds and (is_part or costs.matters(seconds)):
            feed = max(costs.feeds, key=lambda feed: feed.obstacles.get(name, 0.0))
            yield replace(account(feed), share=costs.share(seconds))
    yield from _pinned_threads(costs)


def _slow_sampler(feed: FeedCosts) -> Finding:
    each = format_seconds(feed.obstacles["sampler"] / max(1, feed.tally.batches))
    culprit = culprit_among([site for site in feed.fetch_sites if site.stage == stages.SAMPLER])
    advice = (
        "Build its look-up tables once, in __init__, such as a dict from each label to its rows. "
        "Then pick a whole epoch's indices with array operations."
    )
    if culprit and not culprit.site.line:
        advice = (
            "It goes through the whole dataset at the start of each pass, so take more batches "
            "from each pass."
        )
    finding = Finding(
        "batch_assembly",
        0,
        "The sampler is slow to choose each batch's indices.",
        f"It costs {each} a batch, in the training process, where no worker can help.",
        advice=advice,
    )
    return pin(finding, culprit)


def _restarts(feed: FeedCosts) -> Finding:
    note, line = feed.main, feed.main.started_at
    name = note.binding.name if note.binding else "loader"
    each = format_seconds((feed.obstacles["restarts"] + feed.teardown) / feed.tally.passes)
    does = "shuffles the whole dataset" if note.shuffled else "starts again from the first batch"
    if note.workers:
        does = f"{'resets' if note.persistent else 'starts'} {plural(note.workers, 'worker')}"
    evidence = f"Each of the {feed.tally.passes:,} iterators {does}, which costs {each}."
    finding = Finding(
        "worker_startup" if note.workers else "batch_assembly",
        0,
        "A new iterator is made for each batch, as next(iter(loader)) does.",
        f"{evidence} They are made at {line.file}, line {line.line}:" if line else evidence,
        advice=f"Make it once, before the loop: batches = (batch for epoch in itertools.count() "
        f"for batch in {name}). Then call next(batches) at each step. This changes training: "
        "each sample then comes once an epoch.",
    )
    return replace(finding, file=line.file, line=line.line, source=line.source) if line else finding


def _pinned_workers(feed: FeedCosts) -> Finding:
    note, machine = feed.main, feed.recording.machine
    is_inherited = machine.cores <= (note.worker_cores or 0)
    if is_inherited:
        advice = "They inherit the CPU affinity that taskset, a scheduler or an import gave this "
        advice += "process. Let it use all the cores before the workers start."
    else:
        advice = "A worker_init_fn, or a library that a worker loads, narrows their CPU affinity. "
        advice += f"Remove that, or end the worker_init_fn with {_ALL_CORES}."
    return Finding(
        "oversubscribed",
        0,
        f"The {plural(note.workers, 'worker')} are pinned to "
        f"{plural(note.worker_cores or 1, 'core')} of {machine.unpinned_cores}.",
        "They have to take turns, because they may not use the other cores.",
        fix=f"import os\n{_ALL_CORES}" if is_inherited and not note.persistent else None,
        advice=f"{advice} Training stays the same.",
    )


def _pinned_threads(costs: Costs) -> Iterator[Finding]:
    """A model on the CPU whose threads were started for more cores than it is now allowed."""
    recording, machine = costs.recording, costs.recording.machine
    usable = min(recording.torch_threads, machine.unpinned_cores or machine.cores)
    seconds = recording.training.step * (1 - machine.cores / usable)
    on_a_gpu = recording.on_cuda or recording.on_other_gpu
    if not on_a_gpu and recording.world_size == 1 and costs.weight(seconds) >= thresholds.MATTERS:
        yield Finding(
            "oversubscribed",
            costs.share(seconds),
            f"The process is pinned to {plural(machine.cores, 'core')} of "
            f"{machine.unpinned_cores}, and torch runs {recording.torch_threads} threads.",
            fix=f"import os\n{_ALL_CORES}",
            advice="Widen its CPU affinity to all the cores. If the limit is deliberate, call "
            f"torch.set_num_threads({machine.cores}). Training stays the same, up to rounding.",
        )

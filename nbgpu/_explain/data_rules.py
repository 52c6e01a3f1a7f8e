"""Rules for time lost to loaders."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from nbgpu._explain import known_mistakes, thresholds
from nbgpu._explain.costs import Costs
from nbgpu._explain.feed_costs import FeedCosts
from nbgpu._explain.finding import Culprit, Finding, culprit_among, pin
from nbgpu._explain.prescription import prescribe
from nbgpu._record.lines import stages
from nbgpu._record.recording import LOADERLESS, seconds_in
from nbgpu._units import format_seconds, plural

# Each gives a cause's message, its evidence and its line, from the loader where it costs most.
Account = tuple[str, str, Culprit | None]


def slow_feeds(costs: Costs) -> list[FeedCosts]:
    """The feeds that cost enough to be given a fix; none if waiting for data does not matter."""
    if not costs.feeds:
        return []
    copies, busiest = costs.losses.transfer, _busiest(costs)
    if busiest.main.kind == LOADERLESS:
        copies = 0.0  # no loader's fix would remove them
    if not costs.matters(sum(feed.fixable for feed in costs.feeds) + copies):
        return []
    feeds = []
    for feed in costs.feeds:
        seconds = feed.fixable + copies if feed is busiest else feed.fixable
        if costs.weight(seconds) >= thresholds.LOADER_MATTERS:
            feeds.append(feed)
    return feeds or [max(costs.feeds, key=lambda feed: feed.fixable)]


def _busiest(costs: Costs) -> FeedCosts:
    return max(costs.feeds, key=lambda feed: feed.tally.batches)


def slow_loaders(costs: Costs) -> Iterator[Finding]:
    """Finds the causes of waiting for data. Most share one fix, so are judged together."""
    copies = costs.losses.transfer
    if not (feeds := slow_feeds(costs)):
        return
    lost = {cause: sum(feed.causes[cause] for feed in costs.feeds) for cause in _ACCOUNTS}
    lost["transfer"] += copies
    busiest = _busiest(costs)
    cure = prescribe(costs, feeds, copies)
    for cause, seconds in lost.items():
        is_largest = seconds == max(lost.values())
        if is_largest or costs.weight(seconds) >= thresholds.MENTION:
            feed = max(costs.feeds, key=lambda feed: (feed.causes[cause], feed is busiest))
            message, evidence, culprit = _ACCOUNTS[cause](feed)
            if is_largest and costs.weight(feed.contention) >= thresholds.MENTION:
                evidence = (
                    f"The workers also slow each step, because they use the same cores. {evidence}"
                )
            finding = replace(cure, cause=cause, share=costs.share(seconds), message=message)
            yield pin(replace(finding, evidence=evidence.strip()), culprit)


def repeated_stream(costs: Costs) -> Iterator[Finding]:
    for feed in costs.feeds:
        note, workers = feed.main, feed.main.workers
        served = feed.tally.samples / max(1, feed.tally.passes)
        repeats = note.repeated or served > thresholds.REPEATED * (note.length or served)
        if note.streamed and workers > 1 and repeats:
            name = note.binding.name if note.binding and not note.binding.function else None
            yield Finding(
                "oversubscribed",
                costs.share((feed.tally.wait + feed.tally.step) * (1 - 1 / workers)),
                f"Each of the {workers} workers yields the whole IterableDataset.",
                f"Every sample is repeated {workers} times an epoch.",
                fix=f"{name}.num_workers = 1" if name and not note.persistent else None,
                advice="Use one worker, or split the data among the workers in __iter__, using "
                "torch.utils.data.get_worker_info(). This changes training: an epoch then "
                "holds each sample once.",
            )


def _item_compute(feed: FeedCosts) -> Account:
    sites = [site for site in feed.fetch_sites if feed.cause_of(site) == "item_compute"]
    culprit = culprit_among(sites, lambda site: site.cpu)
    site = culprit.site if culprit else None
    if site and site.stage == stages.BATCH_TRANSFORM:
        return "The batch transforms are slow.", "", culprit
    if seconds_in(sites, stages.THREAD_WAIT) > seconds_in(sites, stages.ITEM):
        # The few items that the training thread made itself show the line, but not the cost.
        line = culprit if site and site.line else None
        hint = "" if line else "To see the line, watch the loader without prefetch or echo."
        return "Batches are made ahead, but more slowly than they are used.", hint, line
    if not sites:
        return "Making batches is slow.", "The slow line cannot be found here.", None
    unit, each = _for_each(feed, sum(site.cpu for site in sites))
    cost = f"Each {unit} takes {each} of CPU time."
    return known_mistakes.about_compute(site) or "Making items keeps the CPU busy.", cost, culprit


def _item_io(feed: FeedCosts) -> Account:
    sites = [site for site in feed.fetch_sites if site.stage == stages.ITEM]
    culprit = culprit_among(sites, lambda site: site.blocked)
    unit, each = _for_each(feed, sum(site.blocked for site in sites))
    message = known_mistakes.about_io(culprit.site if culprit else None, feed.main)
    cost = f"Each {unit} waits for {each}."
    return message or "Making items waits for a disk or network.", cost, culprit


def _batch_assembly(feed: FeedCosts) -> Account:
    sites = [site for site in feed.working_sites if feed.cause_of(site) == "batch_assembly"]
    culprit = culprit_among(sites)
    messages = {
        stages.ITEM: "Rows that are already in memory are fetched one by one, then stacked.",
        stages.COLLATE: "Collating items into batches is slow.",
        stages.HANDOVER: "Sending batches from the workers to the training loop is slow.",
    }
    message = messages[max(messages, key=lambda stage: seconds_in(sites, stage))]
    if "preload" in feed.main.fixes and not feed.main.workers:
        work = "Augmenting" if feed.main.random else "Putting together"
        message = f"{work} preloaded batches is slow compared with these short steps."
    each = feed.causes["batch_assembly"] / max(1, feed.tally.batches)
    return message, f"It costs {format_seconds(each)} a batch.", culprit


def _worker_startup(feed: FeedCosts) -> Account:
    each = format_seconds(feed.startup / max(1, feed.tally.passes))
    evidence = f"Starting {plural(feed.main.workers, 'worker')} takes {each}"
    if feed.tally.passes > 1 and not feed.main.persistent:
        evidence += f", {feed.tally.passes} times."
        return "Workers are restarted for every pass over the data.", evidence, None
    return "Workers are slow to start.", f"{evidence}.", None


def _oversubscribed(feed: FeedCosts) -> Account:
    cores = plural(feed.recording.machine.cores, "core")
    evidence = f"Starting them took {format_seconds(feed.startup)} in all."
    return f"{feed.main.workers} workers compete for {cores}.", evidence, None


def _transfer(feed: FeedCosts) -> Account:
    sites = [site for site in feed.sites if site.stage in (stages.COPY, stages.BATCH_COPY)]
    evidence = "" if feed.main.pinned else "The batches are not in pinned memory."
    return "The GPU stands idle while each batch is copied to it.", evidence, culprit_among(sites)


def _for_each(feed: FeedCosts, seconds: float) -> tuple[str, str]:
    """What the loader makes one at a time, and each one's part of `seconds`."""
    is_batches = feed.main.kind == "iterable"
    count = feed.tally.batches if is_batches else feed.tally.samples
    return "batch" if is_batches else "item", format_seconds(seconds / max(1, count))


_ACCOUNTS: dict[str, Callable[[FeedCosts], Account]] = {
    "item_compute": _item_compute,
    "item_io": _item_io,
    "batch_assembly": _batch_assembly,
    "worker_startup": _worker_startup,
    "oversubscribed": _oversubscribed,
    "transfer": _transfer,
}

"""What a fix would have saved in this run, and when it pays back."""

import math

from nbgpu._explain import thresholds
from nbgpu._explain.choice import KEEPING, Choice, epochs_in, is_random
from nbgpu._explain.feed_costs import FeedCosts
from nbgpu._explain.keeping import Pools, size_of
from nbgpu._explain.known_mistakes import stops_workers
from nbgpu._record.lines import stages
from nbgpu._record.recording import seconds_in, total_seconds
from nbgpu._record.tried import Tried


def saving(choice: Choice) -> float | None:
    """The seconds that it would have saved, once applied. None where that cannot be told."""
    saved = _as_tried(choice, choice.tried) if choice.tried else _estimate(choice)
    if saved is None:
        return None
    if choice.fix in ("cache", "cache_function"):
        saved *= _hit_rate(choice)
    return max(0.0, saved)


def payback_epoch(chosen: list[Choice]) -> int:
    """The first one's epoch by whose end applying the fixes has been won back."""
    if chosen[0].fix in ("cache", "cache_function"):
        return 2  # it fills as the first goes
    saved = sum(each.feed.seconds if (own := saving(each)) is None else own for each in chosen)
    epochs = sum(map(one_off_seconds, chosen)) / max(saved, 1e-9) * epochs_in(chosen[0].feed)
    return math.floor(epochs) + 1


def one_off_seconds(choice: Choice) -> float:
    """What applying it takes."""
    if choice.tried:
        return sum(tried.one_off_seconds for tried in choice.trials)
    feed = choice.feed
    reading = feed.item_seconds * (feed.main.length or 0) / feed.recording.machine.cores
    return thresholds.FILLING * reading if choice.fix == "preload" else 0.0


def lasting_work(feed: FeedCosts) -> float:
    """The loader's work on whole batches, which keeping its items does not save."""
    collating = [stages.COLLATE] if feed.main.own_collate else []
    return seconds_in(feed.fetch_sites, stages.BATCH_TRANSFORM, *collating)


def _as_tried(choice: Choice, main: Tried) -> float:
    """Sets the fixed loader's time, as the trial measured it, beside the run's steps."""
    feed, loading = choice.feed, 0.0
    starting = seconds_in(feed.fetch_sites, stages.SAMPLER)  # which no fix replaces
    for index, note in zip(feed.indexes, feed.notes, strict=True):
        tally, tried = note.training + note.validation, choice.tried_on(index) or main
        starting += tally.passes * tried.start_seconds
        loading += tally.batches * tried.batch_seconds
    if not main.workers:
        loading = thresholds.COLD_WORK * loading + thresholds.COLD_FETCH * feed.tally.batches
        shortened = max(0.0, 1 - loading / feed.seconds) if feed.seconds else 1.0
        steps = feed.cold_steps * shortened + _stopping_workers(feed)
        return feed.seconds + steps - starting - loading
    making = loading * min(main.workers, feed.recording.machine.cores)
    if choice.fix not in KEEPING:  # the same work, some of which may be waiting for a disk
        making = min(making, sum(site.cpu for site in feed.working_sites))
    whole = feed.tally.wait + feed.tally.step
    return whole - starting - _beside_the_steps(feed, main.workers, loading, making)


def _beside_the_steps(feed: FeedCosts, workers: int, loading: float, making: float) -> float:
    """The loop's time with workers that alone take `loading`, and use `making` of CPU time."""
    recording, steps = feed.recording, feed.tally.step - feed.contention
    cores = recording.machine.cores
    threads = 1 if recording.on_cuda else min(recording.torch_threads, cores)
    shared = (making + steps * threads) / cores
    if workers + threads <= cores:
        return max(loading, steps, shared)
    if feed.contention > thresholds.MENTION * feed.seconds:  # the run shows what sharing costs
        ideal = (feed.worker_cpu + steps * threads) / cores
        seen = (feed.tally.wait - feed.startup + feed.tally.step) / ideal
        shared *= min(max(1.0, seen), thresholds.MOST_CROWDING)
    elif threads > 1:
        shared += min(thresholds.SPINNING * feed.tally.batches, thresholds.SPINNING_SHARE * making)
    else:
        shared *= thresholds.CROWDING
    return max(loading, steps, shared)


def _stopping_workers(feed: FeedCosts) -> float:
    """The time outside any fetch in ending workers: of unfinished passes, and after each pass."""
    if not feed.main.workers or feed.main.persistent:
        return 0.0
    recording = feed.recording
    sampled = total_seconds(filter(stops_workers, feed.sites))
    tally = recording.training + recording.validation
    between = recording.seconds - recording.setup_seconds - tally.fetch - tally.step
    return max(sampled, min(between, feed.tally.passes * thresholds.WORKER_EXIT))


def _estimate(choice: Choice) -> float | None:
    """From the recording alone, which cannot show what is left of random or unpacked items."""
    feed = choice.feed
    if choice.fix not in ("preload", "cache"):
        return None
    if choice.on_dataset or feed.main.own_collate or is_random(feed):
        return None
    # What stays will no longer share its cores with workers, and gains as the steps do.
    kept = lasting_work(feed) * (1 - feed.contention / max(feed.tally.step, 1e-9))
    if choice.fix == "cache":
        return feed.causes["item_compute"] + feed.causes["item_io"] - kept
    kept += feed.tally.batches * thresholds.RESIDENT_BATCH
    if not feed.recording.on_cuda:
        kept += feed.tally.samples * (feed.main.sample_bytes or 0) / thresholds.RESIDENT_CPU_RATE
    return feed.seconds + feed.cold_steps - kept


def _hit_rate(choice: Choice) -> float:
    """The share of the data that fits, and that a loop which ends its epochs early meets again."""
    feed = choice.feed
    held = min(1.0, Pools(feed.recording).ram.room / (size_of(choice) or 1))
    readings, epochs = feed.tally.samples / (feed.main.length or 1), epochs_in(feed)
    is_partial = feed.main.training.passes > 1 and readings < thresholds.WHOLE_EPOCH * epochs
    is_same_part = (feed.main.pass_samples or 0) * epochs <= feed.tally.samples
    if is_partial and not is_same_part:
        held *= 1 - math.exp(-readings)
    return held

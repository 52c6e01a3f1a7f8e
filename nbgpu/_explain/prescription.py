"""The fix for a run's slow loaders: which one, where, and for what gain."""

import math
import re
from dataclasses import dataclass, replace

from nbgpu._explain import known_mistakes, thresholds
from nbgpu._explain.costs import Costs, FeedCosts
from nbgpu._explain.finding import Finding
from nbgpu._explain.keeping import Pool, Pools, is_random, size_of
from nbgpu._fixes.choose import LABELS_MOVE_TOO, Fix, Situation, choose_fix
from nbgpu._record.lines import stages
from nbgpu._record.recording import Binding, seconds_in
from nbgpu._units import format_bytes
from nbgpu._user_code.edits import CACHED_READER, Edit, cache_the_read, mentions_folds, write_fix

_WORTHWHILE_GAIN = 1.1
_CHEAPER = "Make the work itself cheaper, or do it offline."
# Calls whose result is stored, or which `preload` makes for a whole batch at once.
_ABSORBED = re.compile(
    r"\b([Rr]esize|convert|(Random|Center)Crop|Random\w+Flip|RandomErasing|ToTensor|Normalize)\b"
)
_WHAT_IT_DOES: dict[Fix | None, str] = {
    "preload": "Reads the data once and keeps it in {memory}",
    "cache": "The data does not fit in {memory}, so this keeps what fits in RAM as training goes",
    "tune": "Tries worker settings for a few seconds, and keeps the best for these {cores} cores",
    "prefetch": "Fetches and copies the next batch while the GPU works on this one",
}


@dataclass
class Choice:
    """A fix for one feed, and where it goes: on the loader, or on its dataset."""

    feed: FeedCosts
    fix: Fix
    binding: Binding | None
    on_dataset: bool = False

    @property
    def call(self) -> str:
        # A loader that is not ours may have workers or pin its batches; neither takes GPU tensors.
        on_host = self.on_dataset and self.fix == "preload"
        return f"nbgpu.{self.fix}" + ('({}, device="cpu")' if on_host else "({})")

    def places(self, pools: Pools) -> list[Pool]:
        return [pools.ram] if self.on_dataset else pools.for_preloading(self.feed)


def prescribe(costs: Costs, feeds: list[FeedCosts], copies: float) -> Finding:
    """One fix for all of `feeds`, in a finding that the caller gives its cause.

    `copies` is the loop's time in copying their batches.
    """
    feeds = sorted(feeds, key=lambda feed: -feed.seconds)
    pools, too_weak = Pools(costs.recording), frozenset[str]()
    while chosen := _choose_all(feeds, copies, too_weak):
        if _best_gain(costs, chosen, copies, pools) >= _WORTHWHILE_GAIN:
            return _written_out(costs, chosen, copies, pools)
        too_weak |= {chosen[0].fix}
    left = _what_is_left(feeds[0])
    if too_weak:
        left = (
            f"No fix here would make the run even {_WORTHWHILE_GAIN}× as fast. {left or _CHEAPER}"
        )
    return Finding("", 0, advice=left or f"No safe fix applies. {_CHEAPER}")


def _choose_all(feeds: list[FeedCosts], copies: float, ruled_out: frozenset[str]) -> list[Choice]:
    """Each feed's fix, within the room that the costlier feeds have left."""
    pools, chosen = Pools(feeds[0].recording), []
    for feed in feeds:
        situation = replace(_situation(feed, pools, copies), ruled_out=ruled_out)
        if choice := _choose(feed, situation):
            chosen.append(choice)
            for pool in choice.places(pools) if choice.fix == "preload" else ():
                pool.room -= size_of(feed, "preload") or 0
    return chosen


def _written_out(costs: Costs, chosen: list[Choice], copies: float, pools: Pools) -> Finding:
    named = [choice for choice in chosen if choice.binding]
    advice = _advice(named or chosen, pools)
    if not named:
        wrap = f"Wrap the loader in nbgpu.{chosen[0].fix}() where it is built."
        return Finding("", 0, advice=f"{wrap} {advice}")
    cure, savings = _with_code(named, advice), [_saving(choice, pools) for choice in named]
    if savings[0] is None:
        return cure
    saved = sum(each or 0 for each in savings) + (copies if named[0].fix == "preload" else 0)
    remaining = costs.seconds - min(saved, costs.gpu_idle)
    return replace(cure, speedup=costs.seconds / max(remaining, costs.seconds / 1000))


def _best_gain(costs: Costs, chosen: list[Choice], copies: float, pools: Pools) -> float:
    """The loop's predicted gain, or where there is no prediction the most that it could be."""
    saved = copies if chosen[0].fix != "cache" else 0.0
    for choice in chosen:
        feed, saving = choice.feed, _saving(choice, pools)
        if choice.fix == "prefetch":  # it hides a fetch behind a step, and makes neither shorter
            saving = min(feed.seconds, feed.tally.step + feed.causes["transfer"])
        saved += feed.seconds if saving is None else saving
    return 1 / max(1e-3, 1 - costs.weight(min(saved, costs.gpu_idle)))


def _choose(feed: FeedCosts, situation: Situation) -> Choice | None:
    """A feed's fix. It goes on the loader, unless that is out of reach or lasts one pass."""
    note = feed.main
    one_pass_each = sum(each.built * (each.pass_batches or 0) for each in feed.notes)
    is_single_use = _builds(feed) > 1 and feed.tally.batches <= one_pass_each
    if note.dataset_binding and (note.own_iter or is_single_use or not note.binding):
        on_host = replace(
            situation, preload_room=situation.ram_room, workers_wrong=False, overlap_helps=False
        )
        if fix := choose_fix(on_host) if situation.items_matter else None:
            return Choice(feed, fix, note.dataset_binding, on_dataset=True)
    if note.own_iter:
        # Only `prefetch` leaves a loader as it is, and it needs a place to go.
        ruled_out = {"preload", "cache", "tune", *([] if note.binding else ["prefetch"])}
        situation = replace(situation, ruled_out=situation.ruled_out | ruled_out)
    fix = choose_fix(situation)
    return Choice(feed, fix, note.binding) if fix else None


def _what_is_left(feed: FeedCosts) -> str | None:
    """What the user can do where no fix is offered, if anything in particular."""
    note = feed.main
    if any(map(known_mistakes.decodes_whole_file, feed.fetch_sites)):
        return (
            "Read only the clip, or let nbgpu.audio.Clips(paths, labels, seconds=...) be the "
            "dataset, which can then be cached or preloaded. Training stays the same."
        )
    if note.own_iter and _workers_wrong(feed):
        return (
            "Where the loader is built, give it a worker for each spare core, and keep them: "
            "num_workers and persistent_workers, which a Hugging Face Trainer's arguments begin "
            "with dataloader_."
        )
    if {"preload", "cache"}.intersection(note.fixes) and is_random(feed):
        return (
            "The fixed work is kept already, and what is left is random. Use fewer or cheaper "
            "augmentations, or apply them to whole batches on the GPU."
        )
    if "preload" in note.fixes:
        left = "unpacking and collating its items" if note.by_item else "a gather for each batch"
        return f"The data is preloaded already. What is left is {left}."
    if note.streamed and not note.workers:
        return (
            "Give the loader workers, and have __iter__ take only its worker's part, by "
            "torch.utils.data.get_worker_info()."
        )
    if note.workers and _items_matter(feed) and not _workers_wrong(feed):
        is_sized = size_of(feed, "cache") is not None
        on_disk = "keep them on disk with nbgpu.cache(folder=), " if is_sized else ""
        return (
            f"The workers cannot make items any faster. Make the items cheaper, {on_disk}or serve "
            "each several times with nbgpu.echo, which changes training."
        )
    return None


def _situation(feed: FeedCosts, pools: Pools, copies: float) -> Situation:
    note = feed.main
    work = sum(site.seconds for site in feed.fetch_sites if site.stage != stages.WORKER_WAIT)
    # With a collate_fn, only the making of items goes: the workers and their handover stay.
    worth_keeping = _stays(feed) <= thresholds.MOSTLY * work and (
        _items_matter(feed) or not note.own_collate
    )
    return Situation(
        preloaded_bytes=size_of(feed, "preload") if worth_keeping else None,
        preload_room=min(pool.room for pool in pools.for_preloading(feed)),
        cached_bytes=size_of(feed, "cache") if worth_keeping else None,
        ram_room=pools.ram.room,
        items_matter=_items_matter(feed),
        workers_wrong=_workers_wrong(feed),
        overlap_helps=_overlap_helps(feed, copies),
        applied=frozenset(note.fixes),
        by_item=note.by_item,
    )


def _items_matter(feed: FeedCosts) -> bool:
    return feed.causes["item_compute"] + feed.causes["item_io"] > feed.seconds / 3


def _workers_wrong(feed: FeedCosts) -> bool:
    note, recording, causes = feed.main, feed.recording, feed.causes
    if note.kind == "iterable" or note.streamed:
        return False
    spare_cores = recording.machine.cores - (1 if recording.on_cuda else recording.torch_threads)
    return (
        causes["worker_startup"] + causes["oversubscribed"] + causes["item_io"] > feed.seconds / 3
        or (_items_matter(feed) and note.workers < spare_cores)
        or (note.workers > 0 and causes["batch_assembly"] > feed.seconds / 2)
    )


def _overlap_helps(feed: FeedCosts, copies: float) -> bool:
    """Whether `prefetch` would help. With workers it hides only receiving and copying."""
    if not feed.recording.on_cuda or feed.main.in_lockstep:
        return False
    handover = min(feed.causes["batch_assembly"], seconds_in(feed.fetch_sites, stages.HANDOVER))
    moving = handover + feed.causes["transfer"] + copies
    return not feed.main.workers or moving > (feed.seconds + copies) / 3


def _stays(feed: FeedCosts) -> float:
    """Work that keeping the items does not save: on whole batches, or after a random draw."""
    collating = [stages.COLLATE] if feed.main.own_collate else []
    drawn = [site for site in feed.fetch_sites if site.after_draw and is_random(feed)]
    on_batches = seconds_in(feed.fetch_sites, stages.BATCH_TRANSFORM, *collating)
    return on_batches + seconds_in(drawn, stages.ITEM)


def _saving(choice: Choice, pools: Pools) -> float | None:
    """The seconds that a fix would have saved, where that can be known."""
    feed, fix = choice.feed, choice.fix
    # What another's loader still spends on each kept item is not known.
    if choice.on_dataset or fix not in ("preload", "cache"):
        return None
    sites = feed.fetch_sites
    # What stays will no longer share its cores with workers, and gains as the steps do.
    kept = _stays(feed) * (1 - feed.contention / max(feed.tally.step, 1e-9))
    if feed.main.own_collate:
        return None  # items are then unpacked one by one, at a cost that depends on their kind
    if is_random(feed):
        # Reading files goes. Whether other work lies before the first draw, and goes too, is
        # not seen from outside, so there is an estimate only where known steps are nearly all.
        working = [site for site in sites if site.excerpt is None and site.blocked <= site.cpu]
        unknown = [site for site in working if not site.after_draw]
        other = seconds_in(unknown, stages.ITEM)
        foreign = [s for s in unknown if s.libraries and not _ABSORBED.search(s.call or "")]
        foreign += [s for s in unknown if s.line and not s.libraries]  # the user's own work
        if seconds_in(foreign, stages.ITEM) < (1 - thresholds.MOSTLY) * other:
            other = seconds_in(foreign, stages.ITEM)
        if other > (1 - thresholds.MOSTLY) * seconds_in(sites, stages.ITEM):
            return None
        kept += other
    if fix == "cache":
        held = min(1.0, pools.ram.room / (size_of(feed, fix) or 1))
        return max(0.0, held * (feed.causes["item_compute"] + feed.causes["item_io"] - kept))
    kept += feed.tally.batches * thresholds.RESIDENT_BATCH
    if not feed.recording.on_cuda:
        kept += feed.tally.samples * (feed.main.sample_bytes or 0) / thresholds.RESIDENT_CPU_RATE
    return max(0.0, feed.seconds + feed.cold_steps - kept)


def _advice(chosen: list[Choice], pools: Pools) -> str:
    first = chosen[0]
    feed, fix, places = first.feed, first.fix, first.places(pools)
    tightest = min(places, key=lambda pool: pool.room)
    memory = " or ".join(pool.name for pool in (places if fix == "preload" else [tightest]))
    words = _WHAT_IT_DOES[fix].format(memory=memory, cores=feed.recording.machine.cores)
    if fix == "preload":
        beside = [c for c in chosen if c.fix == "preload" and c.places(pools) == places]
        size = sum(size_of(choice.feed, fix) or 0 for choice in beside)
        # A collate_fn may leave out much of what items hold, and later ones may not fit in bytes.
        is_bound = not (is_random(feed) or feed.main.own_collate or feed.main.compact_share)
        words += f": {'at most' if is_bound else 'about'} {format_bytes(size)}"
        words += f" of {format_bytes(tightest.total)}" if tightest.total else ""
        words += f". It pays back in epoch {_payback(feed)}"
    elif fix == "cache":
        size = size_of(feed, fix) or 0
        words += f": up to {format_bytes(min(size, pools.ram.room))} of the {format_bytes(size)}"
        words += ". It pays back in epoch 2"
    else:
        words += ". It needs memory for a few batches"
    unpredicted = _saving(replace(first, on_dataset=False), pools) is None
    if fix in ("preload", "cache") and is_random(feed) and unpredicted:
        words += ", if much of the work comes before the first random step"
    if fix == "tune":
        return f"{words}. The samples stay the same; random augmentation gets other draws."
    fresh = ", and augmentation stays fresh" if is_random(feed) and fix != "prefetch" else ""
    moved = f" {LABELS_MOVE_TOO}" if any(map(_moves_batches, chosen)) else ""
    return f"{words}. Training stays the same{fresh}.{moved}"


def _moves_batches(choice: Choice) -> bool:
    """Whether batches that reached the loop on the host will now reach it on the GPU."""
    uploads = choice.fix in ("preload", "prefetch") and not choice.on_dataset
    return choice.feed.recording.on_cuda and uploads and not choice.feed.main.on_device


def _payback(feed: FeedCosts) -> int:
    """The epoch by whose end the loading has been won back."""
    lost_per_item = feed.seconds / max(1, feed.tally.samples)
    loading_per_item = feed.item_seconds / feed.recording.machine.cores
    return min(99, math.floor(1.5 * loading_per_item / max(lost_per_item, 1e-9)) + 1)


def _with_code(chosen: list[Choice], advice: str) -> Finding:
    """The choices written as code. The first matters most, and has a binding."""
    calls: list[tuple[Binding, str]] = []
    for choice in chosen:  # folds of different sizes may be separate feeds, with one place
        if choice.binding and all(choice.binding != binding for binding, _ in calls):
            calls.append((choice.binding, choice.call))
    first, place = chosen[0], calls[0][0]
    readers = _shared_reader(first.feed, place) if first.fix in ("preload", "cache") else []
    if readers:
        advice += f" {CACHED_READER} keeps the files in RAM for every fold."
    if place.statement.startswith("class "):
        advice += " Run the edited class, then make its instance again."
    elif first.on_dataset and (loader := first.feed.main.binding) and not loader.excerpt:
        advice += f" Then build {loader.name} again."
    code, edits = write_fix(calls, readers)
    return Finding("", 0, fix=code, advice=advice, _edits=edits)


def _builds(feed: FeedCosts) -> float:
    return sum(note.built for note in feed.notes) / (2 if feed.main.kind == "fastai" else 1)


def _shared_reader(feed: FeedCosts, place: Binding) -> list[Edit]:
    """The edit that lets all folds read each file once, if there are folds."""
    # A trial ends within the first fold, so the code's own word counts too.
    if not (place.is_built_anew and (_builds(feed) > 1 or mentions_folds(place.statement))):
        return []
    least = thresholds.MENTION * seconds_in(feed.fetch_sites, stages.ITEM)
    slow = (site for site in feed.fetch_sites if site.seconds >= least)
    return [edit for site in slow if (edit := cache_the_read(site.excerpt, site.line))][:1]

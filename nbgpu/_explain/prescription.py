"""The fix for a run's slow loaders: which one, where, and for what gain."""

import math
import re
from dataclasses import dataclass, field, replace

from nbgpu._explain import classics, thresholds
from nbgpu._explain.costs import Costs, Feed
from nbgpu._explain.finding import Edit
from nbgpu._explain.fix_code import Choice, builds, write_code
from nbgpu._feed.budget import room_for_data
from nbgpu._feed.choose import Fix, Situation, choose_fix
from nbgpu._record.lines import stages
from nbgpu._record.recording import Recording, Site, seconds_in
from nbgpu._units import format_bytes

_AUGMENTERS = {"albumentations", "audiomentations", "fastai.vision.augment", "imgaug", "kornia"}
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
class Prescription:
    advice: str
    fix: str | None = None
    speedup: float | None = None
    edits: list[Edit] = field(default_factory=list)


def prescribe(costs: Costs, feeds: list[Feed], copies: float = 0.0) -> Prescription:
    """One fix for all of `feeds`. `copies` is the loop's time in copying their batches."""
    room = _Room(costs.recording)
    feeds = sorted(feeds, key=lambda feed: -feed.seconds)
    chosen: list[Choice] = []
    for feed in feeds:
        if choice := _choose(feed, room):
            chosen.append(choice)
            if choice.fix == "preload" and not choice.on_dataset:
                room.device -= _size(feed) or 0
    if not chosen:
        return Prescription(_what_is_left(feeds[0], room))
    named = [choice for choice in chosen if choice.binding]
    result = Prescription(_advice(costs, named or chosen, _Room(costs.recording)))
    if not named:
        result.advice = (
            f"Wrap the loader in nbgpu.{chosen[0].fix}() where it is built. {result.advice}"
        )
        return result
    code = write_code(named)
    result = Prescription(" ".join([result.advice, *code.notes]), code.text, edits=code.edits)
    # What another's loader still spends on each kept item is not known.
    savings = [None if c.on_dataset else _saving(c.feed, c.fix, room) for c in named]
    if savings[0] is not None:
        saved = sum(each or 0 for each in savings) + (copies if named[0].fix == "preload" else 0)
        gpu_busy = costs.seconds * (costs.recording.gpu_utilization or 0)
        result.speedup = costs.seconds / max(costs.seconds - saved, gpu_busy, costs.seconds / 1000)
    return result


def _choose(feed: Feed, room: "_Room") -> Choice | None:
    """A fix goes on the loader, unless that is out of reach or is thrown away after one pass."""
    note, situation = feed.main, _situation(feed, room)
    one_pass_each = sum(each.built * (each.pass_batches or 0) for each in feed.notes)
    is_single_use = builds(feed) > 1 and feed.tally.batches <= one_pass_each
    if note.dataset_binding and (note.own_iter or is_single_use or not note.binding):
        on_host = replace(situation, device_room=room.ram, workers_wrong=False, on_cuda=False)
        if fix := choose_fix(on_host) if situation.items_matter else None:
            return Choice(feed, fix, note.dataset_binding, on_dataset=True)
    if note.own_iter:
        # Only `prefetch` leaves a loader as it is, and it needs a place to go.
        ruled_out = {"preload", "cache", "tune", *([] if note.binding else ["prefetch"])}
        situation = replace(situation, ruled_out=frozenset(ruled_out))
    fix = choose_fix(situation)
    return Choice(feed, fix, note.binding) if fix else None


def _what_is_left(feed: Feed, room: "_Room") -> str:
    note = feed.main
    if any(map(classics.decodes_whole_file, feed.fetch_sites)):
        return (
            "Read only the clip, or let nbgpu.audio.Clips(paths, labels, seconds=...) be the "
            "dataset, which can then be cached or preloaded. Training stays the same."
        )
    if note.own_iter and _situation(feed, room).workers_wrong:
        return (
            "Where the loader is built, give it a worker for each spare core, and keep them: "
            "num_workers and persistent_workers, which a Hugging Face Trainer's arguments begin "
            "with dataloader_."
        )
    if {"preload", "cache"}.intersection(note.fixes) and _is_random(feed):
        return (
            "The fixed work is kept already, and what is left is random. Use fewer or cheaper "
            "augmentations, or apply them to whole batches on the GPU."
        )
    if "preload" in note.fixes:
        left = "unpacking and collating its items" if note.by_item else "a gather for each batch"
        return f"The data is preloaded already. What is left is {left}."
    return "No safe fix applies: make the work itself cheaper, or do it offline."


class _Room:
    """The bytes that a fix may take."""

    def __init__(self, recording: Recording) -> None:
        machine = recording.machine
        self.ram: float = room_for_data(machine.ram_free, machine.ram_total)
        self.device: float = self.ram
        self.total, self.name = machine.ram_total, "RAM"
        gpu = next((gpu for gpu in recording.gpus if gpu.used), None)
        if gpu and gpu.memory_total:
            self.total, self.name = gpu.memory_total, "GPU memory"
            self.device = room_for_data(self.total - (gpu.memory_peak or 0), self.total)


def _situation(feed: Feed, room: _Room) -> Situation:
    note, recording, causes = feed.main, feed.recording, feed.causes
    items_matter = causes["item_compute"] + causes["item_io"] > feed.seconds / 3
    spare_cores = recording.machine.cores - (1 if recording.on_cuda else recording.torch_threads)
    workers_wrong = (
        causes["worker_startup"] + causes["oversubscribed"] + causes["item_io"] > feed.seconds / 3
        or (items_matter and note.workers < spare_cores)
        or (note.workers > 0 and causes["batch_assembly"] > feed.seconds / 2)
    )
    work = sum(site.seconds for site in feed.fetch_sites if site.stage != stages.WORKER_WAIT)
    # With a collate_fn, only the making of items goes: the workers and their handover stay.
    worth_keeping = _stays(feed) <= thresholds.MOSTLY * work and (
        items_matter or not note.own_collate
    )
    return Situation(
        nbytes=_size(feed) if worth_keeping else None,
        device_room=room.device,
        ram_room=room.ram,
        items_matter=items_matter,
        workers_wrong=workers_wrong and note.kind != "iterable" and not note.streamed,
        on_cuda=recording.on_cuda,
        applied=frozenset(note.fixes),
        by_item=note.by_item,
    )


def _size(feed: Feed) -> float | None:
    """The data as it is served. Images are stored in a quarter of that, so it errs high."""
    if any(note.streamed or note.kind == "iterable" for note in feed.notes):
        return None
    if any(map(classics.decodes_whole_file, feed.fetch_sites)) and _is_random(feed):
        return None  # what would be kept is the whole recordings, whose size was not seen
    sizes = [n.stored_bytes or (n.sample_bytes or 0) * (n.length or 0) for n in feed.notes]
    # Folds come one after another; fastai's two loaders are there at once.
    return sum(sorted(sizes)[-2:]) if feed.main.kind == "fastai" else max(sizes)


def _stays(feed: Feed) -> float:
    """Work that keeping the items does not save: on whole batches, or after a random draw."""
    collating = [stages.COLLATE] if feed.main.own_collate else []
    drawn = [site for site in feed.fetch_sites if site.after_draw and _is_random(feed)]
    on_batches = seconds_in(feed.fetch_sites, stages.BATCH_TRANSFORM, *collating)
    return on_batches + seconds_in(drawn, stages.ITEM)


def _is_random(feed: Feed) -> bool:
    augments = any(_AUGMENTERS.intersection(site.libraries) for site in feed.fetch_sites)
    return augments or any(note.random for note in feed.notes)


def _saving(feed: Feed, fix: Fix, room: _Room) -> float | None:
    """The seconds that a fix would have saved, where that can be known."""
    if fix not in ("preload", "cache"):
        return None
    sites = feed.fetch_sites
    # What stays will no longer share its cores with workers, and gains as the steps do.
    kept = _stays(feed) * (1 - feed.contention / max(feed.tally.step, 1e-9))
    if feed.main.own_collate:
        return None  # items are then unpacked one by one, at a cost that depends on their kind
    if _is_random(feed):
        # Reading files goes. Whether other work lies before the first draw, and goes too, is
        # not seen from outside, so there is an estimate only where known steps are nearly all.
        unknown = [site for site in sites if not (_reads_file(site) or site.after_draw)]
        other = seconds_in(unknown, stages.ITEM)
        foreign = [s for s in unknown if s.libraries and not _ABSORBED.search(s.call or "")]
        foreign += [s for s in unknown if s.line and not s.libraries]  # the user's own work
        if seconds_in(foreign, stages.ITEM) < (1 - thresholds.MOSTLY) * other:
            other = seconds_in(foreign, stages.ITEM)
        if other > (1 - thresholds.MOSTLY) * seconds_in(sites, stages.ITEM):
            return None
        kept += other
    if fix == "cache":
        held = min(1.0, room.ram / (_size(feed) or 1))
        return max(0.0, held * (feed.causes["item_compute"] + feed.causes["item_io"] - kept))
    kept += feed.tally.batches * thresholds.RESIDENT_BATCH
    if not feed.recording.on_cuda:
        kept += feed.tally.samples * (feed.main.sample_bytes or 0) / thresholds.RESIDENT_CPU_RATE
    return max(0.0, feed.seconds + feed.cold_steps - kept)


def _reads_file(site: Site) -> bool:
    return site.excerpt is not None or site.blocked > site.cpu


def _advice(costs: Costs, chosen: list[Choice], room: _Room) -> str:
    feed, fix = chosen[0].feed, chosen[0].fix
    if chosen[0].on_dataset:
        room.total, room.name = costs.recording.machine.ram_total, "RAM"
    words = _WHAT_IT_DOES[fix].format(memory=room.name, cores=costs.recording.machine.cores)
    if fix == "preload":
        size = sum(_size(each.feed) or 0 for each in chosen if each.fix == "preload")
        # A collate_fn may leave out much of what the items hold.
        is_bound = not (_is_random(feed) or feed.main.own_collate)
        words += f": {'at most' if is_bound else 'about'} {format_bytes(size)}"
        words += f" of {format_bytes(room.total)}. It pays back in epoch {_payback(feed)}"
    elif fix == "cache":
        size = _size(feed) or 0
        words += f": up to {format_bytes(min(size, room.ram))} of the {format_bytes(size)}"
        words += ". It pays back in epoch 2"
    else:
        words += ". It needs memory for a few batches"
    if fix in ("preload", "cache") and _is_random(feed) and _saving(feed, fix, room) is None:
        words += ", if much of the work comes before the first random step"
    if fix == "tune":
        return f"{words}. The samples stay the same; random augmentation gets other draws."
    fresh = ", and augmentation stays fresh" if _is_random(feed) and fix != "prefetch" else ""
    return f"{words}. Training stays the same{fresh}."


def _payback(feed: Feed) -> int:
    """The epoch by whose end the loading has been won back."""
    lost_per_item = feed.seconds / max(1, feed.tally.samples)
    loading_per_item = feed.item_seconds / feed.recording.machine.cores
    return min(99, math.floor(1.5 * loading_per_item / max(lost_per_item, 1e-9)) + 1)

"""What keeping a loader's data would take: how much memory, where, and the room that is there."""

import math
import re
from dataclasses import dataclass

from nbgpu._explain import known_mistakes
from nbgpu._explain.costs import FeedCosts
from nbgpu._fixes.choose import Fix
from nbgpu._record.lines import stages
from nbgpu._record.recording import Recording, Site
from nbgpu._stores.budget import Budget, ranks_per_machine

_NEVER_BATCHED = {"audiomentations", "fastai.vision.augment", "imgaug", "kornia"}
_AUGMENTERS = {"albumentations", *_NEVER_BATCHED}
# torchvision's random steps, less those that `preload` runs for a whole batch on the device.
_BY_ITEM = re.compile(
    r"\b(Random(?!Crop\b|Erasing\b|\w+Flip\b)\w+|ColorJitter|GaussianBlur|Elastic\w+|\w*Aug[mM]\w+)\b"
)
# Their steps all run under one base class's method, so a sample does not show which it was.
_UNNAMED_STEPS = ("albumentations.", "torchvision.transforms.v2.")


@dataclass
class Pool:
    """Memory that data can be kept in. `room` is what the budget leaves for it."""

    name: str
    room: float
    total: int | None


class Pools:
    """RAM, and the memory of the device that the run trained on, which may be the same."""

    def __init__(self, recording: Recording) -> None:
        machine = recording.machine
        ranks = ranks_per_machine(recording.world_size, len(recording.gpus))
        ram = Budget(machine.ram_free, machine.ram_total, ranks=ranks)
        self.ram = self.device = Pool("RAM", ram.room, ram.total)
        if recording.on_cuda:
            gpu = gpu_budget(recording)
            # Where the size is unknown, the fix itself will check it.
            room, total = (gpu.room, gpu.total) if gpu else (math.inf, None)
            self.device = Pool("GPU memory", room, total)

    def for_preloading(self, feed: FeedCosts) -> list[Pool]:
        """Where `preload` would keep the data: both places if the recording cannot tell."""
        sites = [site for site in feed.fetch_sites if site.stage == stages.ITEM and is_random(feed)]
        if self.device is self.ram or feed.main.own_collate or any(map(_draws_by_item, sites)):
            return [self.ram]
        if any((site.call or "").startswith(_UNNAMED_STEPS) for site in sites):
            return [self.device, self.ram]
        return [self.device]


def gpu_budget(recording: Recording) -> Budget | None:
    """The card's budget as the run left it. Until then NVML's peak stands in, if there is one."""
    if memory := recording.gpu_memory:
        return Budget(memory.free, memory.total, memory.model_needs)
    for gpu in recording.gpus:
        if gpu.used and gpu.memory_total:
            return Budget(gpu.memory_total, gpu.memory_total, gpu.memory_peak or 0)
    return None


def size_of(feed: FeedCosts, fix: Fix) -> float | None:
    """What a fix would keep: `cache` the data as it is served, and `preload` images as bytes."""
    if any(note.streamed or note.kind == "iterable" for note in feed.notes):
        return None
    if any(map(known_mistakes.decodes_whole_file, feed.fetch_sites)) and is_random(feed):
        return None  # what would be kept is the whole recordings, whose size was not seen
    sizes = []
    for note in feed.notes:
        share = note.compact_share if fix == "preload" else None
        served = (note.sample_bytes or 0) * (note.length or 0)
        sizes.append(note.stored_bytes or served * (share or 1))
    # Folds come one after another; fastai's two loaders are there at once.
    return sum(sorted(sizes)[-2:]) if feed.main.kind == "fastai" else max(sizes)


def is_random(feed: FeedCosts) -> bool:
    augments = any(_AUGMENTERS.intersection(site.libraries) for site in feed.fetch_sites)
    return augments or any(note.random for note in feed.notes)


def _draws_by_item(site: Site) -> bool:
    is_named = _NEVER_BATCHED.intersection(site.libraries) or _BY_ITEM.search(site.call or "")
    return site.after_draw or bool(is_named)

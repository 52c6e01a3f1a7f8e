"""What keeping a loader's data would take: how much memory, where, and the room that is there."""

import math
from dataclasses import dataclass, replace

from nbgpu._explain import known_mistakes
from nbgpu._explain.choice import Choice, is_random
from nbgpu._record.recording import Recording
from nbgpu._stores.budget import Budget, ranks_per_machine
from nbgpu._units import format_bytes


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

    def of(self, choice: Choice) -> list[Pool]:
        """Where a fix would keep the data: both places if only a trial could tell."""
        if choice.fix != "preload" or choice.on_dataset or self.device is self.ram:
            return [self.ram]
        if choice.tried:
            return [self.device if choice.tried.on_gpu else self.ram]
        if choice.feed.main.own_collate:
            return [self.ram]
        return [self.device, self.ram] if is_random(choice.feed) else [self.device]


def gpu_budget(recording: Recording) -> Budget | None:
    """The card's budget as the run left it. Until then NVML's peak stands in, if there is one."""
    if memory := recording.gpu_memory:
        return Budget(memory.free, memory.total, memory.model_needs)
    for gpu in recording.gpus:
        if gpu.used and gpu.memory_total:
            return Budget(gpu.memory_total, gpu.memory_total, gpu.memory_peak or 0)
    return None


def size_of(choice: Choice) -> float | None:
    """What a fix would keep. Untried, it is taken from the batches that were served."""
    feed, sizes, preload = choice.feed, [], replace(choice, fix="preload")
    if choice.fix == "cache" and preload.tried and not choice.tried:
        return size_of(preload)  # or more, where that holds floats as bytes
    cuts_clips = is_random(feed) and any(map(known_mistakes.decodes_whole_file, feed.fetch_sites))
    if not choice.tried and (choice.fix == "cache_function" or cuts_clips):
        return None  # what would be kept was not seen
    for index, note in zip(feed.indexes, feed.notes, strict=True):
        if tried := choice.tried_on(index):
            tried_length = feed.recording.loaders[tried.loader].length or 1
            sizes.append(tried.nbytes * (note.length or 0) / tried_length)
        else:
            share = note.compact_share if choice.fix == "preload" else None
            served = (note.sample_bytes or 0) * (note.length or 0)
            sizes.append(note.stored_bytes or served * (share or 1))
    # Folds come one after another; fastai's two loaders are there at once.
    return sum(sorted(sizes)[-2:]) if feed.main.kind == "fastai" else max(sizes)


def amount(choice: Choice, size: float) -> str:
    """A size, with how sure it is. Random steps may have cut the batches from far more."""
    if choice.tried:
        return f"about {format_bytes(size)}"
    return f"an estimated {format_bytes(size)}" + " or more" * is_random(choice.feed)

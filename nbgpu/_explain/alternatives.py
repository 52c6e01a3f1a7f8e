"""What is offered in words alone, beside a fix or where there is none."""

from nbgpu._explain import known_mistakes
from nbgpu._explain.choice import (
    Choice,
    is_random,
    is_read_once,
    items_matter,
    workers_wrong,
)
from nbgpu._explain.feed_costs import FeedCosts
from nbgpu._explain.fix_code import call_for
from nbgpu._explain.keeping import Pools, amount, size_of
from nbgpu._record.lines import stages
from nbgpu._record.recording import seconds_in
from nbgpu._units import format_bytes

_CHEAPER = "Make the work itself cheaper, or do it once before training."
_BATCHED = {"albumentations", "timm", "torchvision.transforms"}  # what `batch_augment` knows


def without_a_fix(feed: FeedCosts, least_gain: float | None) -> str:
    """Why there is no fix, and what is left to do. There may be some under `least_gain`."""
    left, refusal = _what_is_left(feed), Choice(feed, "preload").refusal
    if any(each.is_warm for each in feed.recording.tried if each.loader in feed.indexes):
        return (
            "Only the first reading of each item was slow: the dataset or the operating system "
            "now has them in memory. Later epochs have nothing to gain."
        )
    if (tried := Choice(feed, "preload").tried) and tried.replaced:
        return (
            f"The loop replaces the dataset's {tried.replaced}, so nbgpu.preload would read "
            "everything again each time. Use it only if that happens rarely. Otherwise try a "
            "different num_workers."
        )
    if least_gain:
        no_gain = f"No fix here would make the run even {least_gain}× as fast."
        return f"{why_not_kept(feed)}{no_gain} {left or _CHEAPER}"
    if refusal and not left:
        return (
            "Keeping these items would change training, so preload and cache refuse them. Move "
            "the work that is not random, such as reading and decoding, into a function, and "
            "decorate it with @nbgpu.cache."
        )
    return why_not_kept(feed) + (left or f"No safe fix applies. {_CHEAPER}")


def why_not_kept(feed: FeedCosts) -> str:
    """A sentence to begin with, where the strongest fixes are plainly of no use."""
    if is_read_once(feed):
        return "The data is read once, so keeping it would gain nothing. "
    preload = Choice(feed, "preload")
    room = min(pool.room for pool in Pools(feed.recording).of(preload))
    if preload.tried and (size := size_of(preload) or 0) > room:
        return f"At about {format_bytes(size)}, the data is too large to keep. "
    return ""


def with_shrinking(choice: Choice, gain: float) -> str:
    call = call_for(choice, choice.binding.name if choice.binding else "loader")
    return (
        f"If smaller photos will do, {call} makes the run about {gain:.1f}× as fast, in "
        f"{amount(choice, size_of(choice) or 0)}. It scales them down once, to {choice.shrink} "
        "pixels on the shorter side. That changes pixels, so check your accuracy."
    )


def for_a_stream(feed: FeedCosts) -> str:
    """A sentence to end with, for a stream that is read again and may fit. No sample can tell."""
    note, tally = feed.main, feed.main.training + feed.main.validation
    is_plain = note.streamed and note.kind == "torch" and not (note.own_iter or note.fixes)
    size = (note.sample_bytes or 0) * tally.samples / max(1, tally.passes)
    fits = 0 < 2 * size <= Pools(feed.recording).ram.room  # it is held twice while it is stored
    if not (is_plain and tally.passes > 1 and fits) or is_random(feed):
        return ""
    call = call_for(Choice(feed, "preload"), note.binding.name if note.binding else "loader")
    return (
        f" If the stream ends, and each pass is the same, try {call}: it keeps one pass, an "
        f"estimated {format_bytes(size)}."
    )


def on_batches(feed: FeedCosts) -> str:
    """A sentence to end with, where a GPU waits for augmentation that it could do itself."""
    note, sites = feed.main, feed.fetch_sites
    if "preload" in note.fixes:
        hint = (
            " preload(..., batch_augment=True) runs them on whole batches, or says why it cannot."
        )
        return hint if note.by_item else ""
    is_plain = note.kind == "torch" and not (note.own_iter or note.own_collate or note.streamed)
    in_steps = sum(site.seconds for site in sites if _BATCHED.intersection(site.libraries))
    may_help = is_random(feed) and in_steps > seconds_in(sites, stages.ITEM) / 3
    if not (feed.recording.on_cuda and is_plain and may_help):
        return ""
    name = note.binding.name if note.binding else "loader"
    return (
        f" Also try nbgpu.prefetch({name}, batch_augment=True), if you have not: it runs the end "
        "of your Compose on the GPU, with different random numbers."
    )


def _what_is_left(feed: FeedCosts) -> str | None:
    """What the user can do where no fix is offered, if anything in particular."""
    note = feed.main
    if any(map(known_mistakes.decodes_whole_file, feed.fetch_sites)):
        return (
            "Read only the clip, or let nbgpu.audio.Clips(paths, labels, seconds=...) be the "
            "dataset, which can then be cached or preloaded. Training stays the same."
        )
    if note.own_iter and workers_wrong(feed):
        return (
            "Where the loader is built, set num_workers to the number of spare cores, and "
            "persistent_workers=True. Hugging Face's Trainer calls these dataloader_num_workers "
            "and dataloader_persistent_workers."
        )
    if {"preload", "cache"}.intersection(note.fixes) and is_random(feed):
        return (
            "The data is preloaded or cached already, and what is left is random augmentation. "
            "Use fewer or cheaper transforms."
        ) + on_batches(feed)
    if "preload" in note.fixes:
        left = (
            "unpacking and collating its items" if note.by_item else "picking out each batch's rows"
        )
        return f"The data is preloaded already. What is left is {left}."
    if note.streamed and not note.workers:
        return (
            "Give the loader workers, and split the data among them in __iter__, using "
            "torch.utils.data.get_worker_info()."
        )
    if note.workers and items_matter(feed) and not workers_wrong(feed):
        is_sized = not (note.streamed or Choice(feed, "preload").refusal)
        on_disk = "keep them on disk with nbgpu.cache(folder=), " if is_sized else ""
        return (
            f"The workers cannot make items any faster. Make the items cheaper, {on_disk}or serve "
            "each several times with nbgpu.echo, which changes training."
        ) + on_batches(feed)
    return None

"""The chosen fixes as the user reads them: the words, and the code."""

import math

from nbgpu._explain import known_mistakes, thresholds
from nbgpu._explain.choice import (
    KEEPING,
    Choice,
    builds,
    epochs_in,
    is_random,
    is_read_once,
    is_single_use,
    items_matter,
    workers_wrong,
)
from nbgpu._explain.costs import FeedCosts
from nbgpu._explain.finding import Finding
from nbgpu._explain.gain import one_off_seconds, payback_epoch, saving
from nbgpu._explain.keeping import Pools, size_of
from nbgpu._fixes.choose import LABELS_MOVE_TOO
from nbgpu._record.lines import stages
from nbgpu._record.recording import Binding, seconds_in
from nbgpu._units import format_bytes, format_seconds
from nbgpu._user_code.edits import (
    CACHED_READER,
    Edit,
    cache_the_read,
    mentions_folds,
    write_fix,
)

_CHEAPER = "Make the work itself cheaper, or do it offline."
_BATCHED = {"albumentations", "timm", "torchvision.transforms"}  # what `batch_augment` knows


def written_out(chosen: list[Choice]) -> Finding:
    """The choices in words, and as code if the first, which matters most, has a place."""
    first, words = chosen[0], _words(chosen)
    words += _on_batches(first.feed) if first.fix != "preload" and not first.on_dataset else ""
    if not first.has_place:
        wrap = f"Wrap the loader in {_call(first, '')} where it is built."
        return Finding("", 0, advice=f"{wrap} {words}")
    calls, readers = list[tuple[Binding, str]](), list[Edit]()
    for choice in chosen:  # folds of different sizes may be separate feeds, with one place
        if choice.tried and (edit := choice.tried.edit):
            readers += [] if edit in readers else [edit]
        elif choice.binding and all(choice.binding != binding for binding, _ in calls):
            calls.append((choice.binding, _call(choice, "{}")))
    if first.fix in ("preload", "cache") and (reader := _shared_reader(first)):
        readers.append(reader)
        words += f" {CACHED_READER} also keeps the decoded files in RAM for every fold, as far as "
        words += "they fit. That part was not tried, and is not in these figures."
    code, edits = write_fix(calls, readers)
    if not any(edit.hunks for edit in edits):  # a script is run again from its start
        words += _what_to_run_again(first)
    return Finding("", 0, fix=code, advice=words, _edits=edits)


def _what_to_run_again(choice: Choice) -> str:
    """What a notebook's user has to do after the fix, so that the loop meets it."""
    note, edit = choice.feed.main, choice.tried and choice.tried.edit
    if choice.fix == "cache_function":
        is_redefined = edit and edit.old.startswith("class ")
        return " Run the edited class, then make the dataset again." if is_redefined else ""
    assert choice.binding
    if choice.binding.statement.startswith("class "):
        return " Run the edited class, then make its instance again."
    if not choice.on_dataset or is_single_use(choice.feed):
        return ""
    prepared = ", with any prepare() that it goes through" * note.own_iter
    if note.binding and not note.binding.excerpt:
        return f" It takes effect only once you build {note.binding.name} again{prepared}."
    if not (note.binding or choice.binding.excerpt or note.own_iter):
        return " Then build the loader again, unless a trainer does that."
    return ""


def without_a_fix(feed: FeedCosts, least_gain: float | None) -> str:
    """Why there is no fix, and what is left to do. There may be some under `least_gain`."""
    left, refusal = _what_is_left(feed), Choice(feed, "preload").refusal
    if any(each.is_warm for each in feed.recording.tried if each.loader in feed.indexes):
        return (
            "Only the first reading of each item was slow: the dataset or the system keeps them "
            "since. Later epochs have nothing to gain."
        )
    if (tried := Choice(feed, "preload").tried) and tried.replaced:
        return (
            f"The loop replaces the dataset's {tried.replaced}, so nbgpu.preload would read "
            "everything again each time. Use it if that is rare. If not, try other num_workers."
        )
    if least_gain:
        no_gain = f"No fix here would make the run even {least_gain}× as fast."
        return f"{_why_not_kept(feed)}{no_gain} {left or _CHEAPER}"
    if refusal and not left:
        return (
            "Keeping these items would change training, so preload and cache refuse them. Move "
            "the fixed work, such as reading and decoding, into a function under @nbgpu.cache."
        )
    return _why_not_kept(feed) + (left or f"No safe fix applies. {_CHEAPER}")


def with_shrinking(choice: Choice, gain: float) -> str:
    call = _call(choice, choice.binding.name if choice.binding else "loader")
    return (
        f"If smaller photos will do, {call} makes the run about {gain:.1f}× as fast, in "
        f"{_amount(choice, size_of(choice) or 0)}. It scales them down once, to {choice.shrink} "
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
    call = _call(Choice(feed, "preload"), note.binding.name if note.binding else "loader")
    return (
        f" If the stream ends, and each pass is the same, try {call}: it keeps one pass, an "
        f"estimated {format_bytes(size)}."
    )


def _call(choice: Choice, argument: str) -> str:
    recording, arguments = choice.feed.recording, [argument] if argument else []
    # Neither another's loader, with its workers, nor a model on the CPU takes a GPU's tensors.
    has_idle_gpu = not recording.on_cuda and any(gpu.visible for gpu in recording.gpus)
    stays_on_host = choice.on_dataset or (has_idle_gpu and choice.feed.main.kind != "fastai")
    if choice.fix == "preload" and stays_on_host:
        arguments.append('device="cpu"')
    if choice.shrink:
        arguments.append(f"shrink={choice.shrink}")
    if choice.fix == "tune" and (seconds := _tuning_seconds(choice)):
        arguments.append(f"seconds={seconds}")
    return f"nbgpu.{choice.fix}({', '.join(arguments)})"


def _tuning_seconds(choice: Choice) -> int | None:
    """A limit for `tune`, where its usual time would outweigh what a single pass gains."""
    if not (choice.tried and is_read_once(choice.feed)):
        return None
    seconds = (saving(choice) or 0) / epochs_in(choice.feed) / 3
    return math.ceil(seconds) if seconds < one_off_seconds(choice) else None


def _words(chosen: list[Choice]) -> str:
    first, feed = chosen[0], chosen[0].feed
    unkept = _why_not_kept(feed)
    if first.fix == "tune":
        cores, tried = feed.recording.machine.cores, first.tried
        found = (
            f", which was num_workers={tried.workers}" if tried and tried.workers <= cores else ""
        )
        return (
            f"{unkept}Tries worker settings for a few seconds, and keeps the best for these "
            f"{cores} cores{found}. The samples stay the same; random "
            "augmentation gets other draws."
        )
    moved = f" {LABELS_MOVE_TOO}" if any(map(_moves_batches, chosen)) else ""
    if first.fix not in KEEPING:
        return (
            f"{unkept}Fetches and copies the next batch while the GPU works on this one. It needs "
            f"memory for a few batches. Training stays the same.{moved}"
        )
    fresh = ", and augmentation stays fresh" if is_random(feed) else ""
    if first.tried and first.tried.is_batched:
        fresh += ": it runs on whole batches, with other draws"
    payback = _payback([each for each in chosen if each.fix == first.fix])
    return f"{_keeping(chosen)}. {payback}. Training stays the same{fresh}.{moved}"


def _why_not_kept(feed: FeedCosts) -> str:
    """A sentence to begin with, where the strongest fixes are plainly of no use."""
    if is_read_once(feed):
        return "The data is read once, so keeping it would gain nothing. "
    preload = Choice(feed, "preload")
    room = min(pool.room for pool in Pools(feed.recording).of(preload))
    if preload.tried and (size := size_of(preload) or 0) > room:
        return f"At about {format_bytes(size)}, the data is too large to keep. "
    return ""


def _keeping(chosen: list[Choice]) -> str:
    """What the first fix keeps, and where."""
    first, feed = chosen[0], chosen[0].feed
    pools = Pools(feed.recording)
    if first.fix == "preload":
        places = pools.of(first)
        beside = [each for each in chosen if each.fix == "preload" and pools.of(each) == places]
        size = sum(size_of(each) or 0 for each in beside)
        total = min(places, key=lambda pool: pool.room).total
        memory = " or ".join(pool.name for pool in places)
        if first.tried and not size:
            return f"The data is in {memory} already, and this serves it a whole batch at a time"
        words = f"Reads the data once and keeps it in {memory}: {_amount(first, size)}"
        return words + (f" of {format_bytes(total)}" if total else "")
    size = size_of(first) or 0
    held = _amount(first, size)
    if size > pools.ram.room:
        held = f"{format_bytes(pools.ram.room)} of {held}"
    if first.fix == "cache":
        return (
            f"The data cannot be preloaded, so this keeps what fits in RAM as training goes: {held}"
        )
    assert first.tried
    return f"Whole items cannot be kept, so this keeps what {first.tried.function} returns: {held}"


def _amount(choice: Choice, size: float) -> str:
    """A size, with how sure it is. Random steps may have cut the batches from far more."""
    if choice.tried:
        return f"about {format_bytes(size)}"
    return f"an estimated {format_bytes(size)}" + " or more" * is_random(choice.feed)


def _payback(chosen: list[Choice]) -> str:
    choice, feed, epoch = chosen[0], chosen[0].feed, payback_epoch(chosen)
    words = f"It pays back in epoch {epoch:,}"
    if choice.tried and choice.fix == "preload":
        seconds = format_seconds(sum(map(one_off_seconds, chosen)))
        words = f"That takes about {seconds}, and pays back in epoch {epoch:,}"
    if saving(choice) is None and is_random(feed):
        return f"{words}, if much of the work comes before the first random step"
    applied = builds(feed) if choice.fix == "preload" and not choice.on_dataset else 1
    if feed.recording.outcome == "finished" and epoch > math.ceil(epochs_in(feed) / applied):
        return f"{words}, so a run as short as this one gains nothing"
    return words


def _moves_batches(choice: Choice) -> bool:
    """Whether batches that reached the loop on the host will now reach it on the GPU."""
    uploads = choice.fix in ("preload", "prefetch") and not choice.on_dataset
    return choice.feed.recording.on_cuda and uploads and not choice.feed.main.on_device


def _shared_reader(choice: Choice) -> Edit | None:
    """The edit that lets all folds read each file once, if there are folds."""
    feed, place = choice.feed, choice.binding
    assert place
    # A run of a few seconds ends within the first fold, so the code's own word counts too.
    if not (place.is_built_anew and (builds(feed) > 1 or mentions_folds(place.statement))):
        return None
    least = thresholds.MENTION * seconds_in(feed.fetch_sites, stages.ITEM)
    slow = (site for site in feed.fetch_sites if site.seconds >= least)
    return next(filter(None, (cache_the_read(s.excerpt, s.line, s.file) for s in slow)), None)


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
            "Where the loader is built, give it a worker for each spare core, and keep them: "
            "num_workers and persistent_workers, which a Hugging Face Trainer's arguments begin "
            "with dataloader_."
        )
    if {"preload", "cache"}.intersection(note.fixes) and is_random(feed):
        return (
            "The fixed work is kept already, and what is left is random. Use fewer or cheaper "
            "augmentations."
        ) + _on_batches(feed)
    if "preload" in note.fixes:
        left = "unpacking and collating its items" if note.by_item else "a gather for each batch"
        return f"The data is preloaded already. What is left is {left}."
    if note.streamed and not note.workers:
        return (
            "Give the loader workers, and have __iter__ take only its worker's part, by "
            "torch.utils.data.get_worker_info()."
        )
    if note.workers and items_matter(feed) and not workers_wrong(feed):
        is_sized = not (note.streamed or Choice(feed, "preload").refusal)
        on_disk = "keep them on disk with nbgpu.cache(folder=), " if is_sized else ""
        return (
            f"The workers cannot make items any faster. Make the items cheaper, {on_disk}or serve "
            "each several times with nbgpu.echo, which changes training."
        ) + _on_batches(feed)
    return None


def _on_batches(feed: FeedCosts) -> str:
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
        "of a Compose on the GPU, with other draws."
    )

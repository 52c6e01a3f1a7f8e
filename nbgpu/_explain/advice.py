"""The chosen fixes in words: what they do, need and change."""

import math

from nbgpu._explain.alternatives import on_batches, why_not_kept
from nbgpu._explain.choice import (
    KEEPING,
    Choice,
    builds,
    epochs_in,
    is_random,
    is_single_use,
)
from nbgpu._explain.finding import Finding
from nbgpu._explain.fix_code import call_for, code_for, shared_reader
from nbgpu._explain.gain import one_off_seconds, payback_epoch, saving
from nbgpu._explain.keeping import Pools, amount, size_of
from nbgpu._fixes.choose import LABELS_MOVE_TOO
from nbgpu._units import format_bytes, format_seconds
from nbgpu._user_code.edits import (
    CACHED_READER,
)


def written_out(chosen: list[Choice]) -> Finding:
    """The choices in words, and as code if the first, which matters most, has a place."""
    first, words = chosen[0], _words(chosen)
    words += on_batches(first.feed) if first.fix != "preload" and not first.on_dataset else ""
    if not first.has_place:
        wrap = f"Wrap the loader in {call_for(first, '')} where it is built."
        return Finding("", 0, advice=f"{wrap} {words}")
    reader = shared_reader(first) if first.fix in ("preload", "cache") else None
    if reader:
        words += f" {CACHED_READER} also keeps the decoded files in RAM for every fold, as far as "
        words += "they fit. That part was not tried, and is not in these figures."
    code, edits = code_for(chosen, reader)
    if not any(edit.hunks for edit in edits):  # a script is run again from its start
        words += _what_to_run_again(first)
    return Finding("", 0, fix=code, advice=words, _edits=edits)


def _words(chosen: list[Choice]) -> str:
    first, feed = chosen[0], chosen[0].feed
    unkept = why_not_kept(feed)
    if first.fix == "tune":
        cores, tried = feed.recording.machine.cores, first.tried
        found = ""
        if tried and tried.workers <= cores:
            found = f" (num_workers={tried.workers} in a short test)"
        return (
            f"{unkept}Tries worker settings for a few seconds, and keeps the best for these "
            f"{cores} cores{found}. The samples stay the same, but random augmentation gets "
            "different random numbers."
        )
    moved = f" {LABELS_MOVE_TOO}" if any(map(_moves_batches, chosen)) else ""
    if first.fix not in KEEPING:
        return (
            f"{unkept}Fetches and copies the next batch while the GPU works on this one. It needs "
            f"memory for a few batches. Training stays the same.{moved}"
        )
    fresh = ", and augmentation stays fresh" if is_random(feed) else ""
    if first.tried and first.tried.is_batched:
        fresh += ": it runs on whole batches, with different random numbers"
    payback = _payback([each for each in chosen if each.fix == first.fix])
    return f"{_keeping(chosen)}. {payback}. Training stays the same{fresh}.{moved}"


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
        words = f"Reads the data once and keeps it in {memory}: {amount(first, size)}"
        return words + (f" of {format_bytes(total)}" if total else "")
    size = size_of(first) or 0
    held = amount(first, size)
    if size > pools.ram.room:
        held = f"{format_bytes(pools.ram.room)} of {held}"
    if first.fix == "cache":
        return (
            f"The data cannot be preloaded, so this keeps what fits in RAM as training goes: {held}"
        )
    assert first.tried
    return (
        f"Whole items cannot be cached, so this caches what {first.tried.function} returns: {held}"
    )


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
        return f" It takes effect only after you build {note.binding.name} again{prepared}."
    if not (note.binding or choice.binding.excerpt or note.own_iter):
        return " Then build the loader again, unless a trainer does that."
    return ""

"""The chosen fixes as code."""

import math

from nbgpu._explain import thresholds
from nbgpu._explain.choice import (
    Choice,
    builds,
    epochs_in,
    is_read_once,
)
from nbgpu._explain.gain import one_off_seconds, saving
from nbgpu._record.lines import stages
from nbgpu._record.recording import Binding, seconds_in
from nbgpu._user_code.edits import (
    Edit,
    cache_the_read,
    mentions_folds,
    write_fix,
)


def code_for(chosen: list[Choice], shared: Edit | None) -> tuple[str, list[Edit]]:
    """The code that applies the choices, and its edits. `shared` is a `shared_reader`."""
    calls, readers = list[tuple[Binding, str]](), list[Edit]()
    for choice in chosen:  # folds of different sizes may be separate feeds, with one place
        if choice.tried and (edit := choice.tried.edit):
            readers += [] if edit in readers else [edit]
        elif choice.binding and all(choice.binding != binding for binding, _ in calls):
            calls.append((choice.binding, call_for(choice, "{}")))
    return write_fix(calls, [*readers, shared] if shared else readers)


def call_for(choice: Choice, argument: str) -> str:
    """The call that applies a fix to `argument`, as the user would type it."""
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


def shared_reader(choice: Choice) -> Edit | None:
    """The edit that lets all folds read each file once, if there are folds."""
    feed, place = choice.feed, choice.binding
    assert place
    # A run of a few seconds ends within the first fold, so the code's own word counts too.
    if not (place.is_built_anew and (builds(feed) > 1 or mentions_folds(place.statement))):
        return None
    least = thresholds.MENTION * seconds_in(feed.fetch_sites, stages.ITEM)
    slow = (site for site in feed.fetch_sites if site.seconds >= least)
    return next(filter(None, (cache_the_read(s.excerpt, s.line, s.file) for s in slow)), None)

"""Tries the fix that the verdict would offer, and the next for as long as they fail."""

import logging
import time
from dataclasses import replace
from operator import length_hint

import numpy as np
import torch

from nbgpu._errors import NbgpuError
from nbgpu._explain import explain
from nbgpu._explain.choice import Choice, shrinking
from nbgpu._explain.costs import Costs
from nbgpu._explain.data_rules import slow_feeds
from nbgpu._explain.prescription import worth_trying
from nbgpu._explain.setup_rules import OneOff
from nbgpu._items.probe import Advanced
from nbgpu._machine.accelerator import card_in_use
from nbgpu._machine.devices import resolve_device
from nbgpu._marks import IGNORED, marked
from nbgpu._record.recording import Recording
from nbgpu._record.tried import Tried
from nbgpu._trial.isolation import WouldLeaveATrace, replica_of
from nbgpu._trial.loaders import WatchedLoaders
from nbgpu._trial.rehearsal import Rehearsal

SECONDS = 6.0  # after which no further fix is begun


@marked(IGNORED)
def with_trials(recording: Recording, loaders: WatchedLoaders) -> Recording:
    """The recording, with what came of trying fixes on its slow loaders."""
    if loaders.is_empty or not explain(recording):
        return recording
    deadline, begun = time.perf_counter() + SECONDS, set[tuple[int, str, bool]]()
    while time.perf_counter() < deadline:
        costs = Costs(OneOff(recording).loop_alone())
        waiting = [
            (choice, index)
            for choice in worth_trying(costs, slow_feeds(costs), costs.losses.transfer)
            for index in choice.loaders
            if (index, choice.fix, choice.on_dataset) not in begun
        ]
        if not waiting:
            break
        choice, index = waiting[0]
        begun.add((index, choice.fix, choice.on_dataset))
        if (loader := loaders.get(index)) is None:
            continue
        tried = _undone_by_the_loop(choice, index, loaders.replaced_in(index))
        if tried := tried or _try(choice, index, loader):
            recording = replace(recording, tried=[*recording.tried, tried])
    return _with_shrinking(recording, loaders)


def _with_shrinking(recording: Recording, loaders: WatchedLoaders) -> Recording:
    """Tries `shrink=` on the slowest loader, if that has large photos."""
    if not any(tried.useful_shrink for tried in recording.tried):
        return recording
    feeds = slow_feeds(Costs(OneOff(recording).loop_alone()))
    choice = shrinking(max(feeds, key=lambda feed: feed.seconds)) if feeds else None
    found = [_try(choice, i, loaders.get(i)) for i in choice.loaders] if choice else []
    return replace(recording, tried=[*recording.tried, *filter(None, found)])


def _undone_by_the_loop(choice: Choice, index: int, replaced: dict[str, object]) -> Tried | None:
    """The refusal of a fix whose dataset gets another transform or other rows as training goes.

    Kept items would be read again, and such rows may not be there yet where the loader is built.
    """
    length = choice.feed.recording.loaders[index].length
    for name, value in replaced.items() if choice.fix != "cache_function" else ():
        is_array = isinstance(value, list | np.ndarray | torch.Tensor)
        is_rows = is_array and length_hint(value) == length
        if is_rows or (callable(value) and choice.fix != "tune"):
            refusal = "The dataset changes."
            return Tried(index, choice.fix, choice.on_dataset, refusal, replaced=name)
    return None


def _try(choice: Choice, index: int, loader: object) -> Tried | None:
    """Tries one fix. None if the trial could tell nothing, and the verdict has to estimate."""
    tried = Tried(index, choice.fix, choice.on_dataset, shrink=choice.shrink)
    recording, device = choice.feed.recording, torch.device("cpu")
    try:
        if recording.on_cuda:  # Lightning has emptied the card by now
            device = card_in_use() or resolve_device(None)
        with replica_of(loader) as replica:
            rehearsal = Rehearsal(replica, choice.feed, tried, device)
            return None if rehearsal.takes_too_long else rehearsal.run()
    except NbgpuError as error:
        # An item that the run could read, and the trial cannot, has had its file removed.
        is_gone = isinstance(error.__cause__, OSError)
        return None if is_gone else replace(tried, refusal=str(error).partition("\n")[0])
    except (Exception, Advanced, WouldLeaveATrace):
        logging.getLogger("nbgpu").debug("%s was not tried", choice.fix, exc_info=True)
        return None

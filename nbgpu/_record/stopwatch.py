"""Times a loop's fetches and steps, on the thread that runs it."""

import math
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch

from nbgpu import _one_off
from nbgpu._batches import bytes_in
from nbgpu._marks import FETCH, IGNORED, marked
from nbgpu._record import torch_private
from nbgpu._record.deadline import TrialOver, cancel_lr_find, is_being_stopped
from nbgpu._record.describe import BatchStudy, count_samples
from nbgpu._record.device import Device, Event
from nbgpu._record.journal import Journal
from nbgpu._record.ledger import FIRST_STEPS, Ledger, Pass
from nbgpu._record.loaderless import Loaderless, Optimizers
from nbgpu._record.recording import LOADERLESS, LoaderNote
from nbgpu._record.roster import Roster
from nbgpu._record.step_studies import StepStudies, StepStudy
from nbgpu._user_code.source import is_users_text

JOURNAL_SECONDS = 0.1  # for which the ledger may lag behind quick steps
_TRACED_PASSES = 64  # the first ones, whose callers are kept
_NOTHING = object()


class Owner(Protocol):
    """What a stopwatch needs of its recorder."""

    declared: str | None
    is_tick_due: bool

    def warn(self, error: Exception) -> None: ...

    def hand_over(self) -> bool: ...

    def look_around(self) -> None: ...


@marked(IGNORED)
class Stopwatch:
    """What the hooks call. Most calls only read the clock and write a line in the journal."""

    def __init__(
        self,
        owner: Owner,
        ledger: Ledger,
        roster: Roster,
        device: Device,
        clock: Callable[[], float],
    ) -> None:
        self.journal = Journal(ledger, device)
        self.thread: int | None = None  # that it listens to
        self.is_fetching = False
        self.setup = 0.0  # seconds before the first pass
        self.hand_over = owner.hand_over
        self._owner, self._ledger, self._roster = owner, ledger, roster
        self._device, self._clock = device, clock
        self._batches = BatchStudy()
        self._steps = StepStudies(self.journal, self.listening, owner.warn)
        self.main_step, self.follow_autocast = self._steps.main_step, self._steps.follow_autocast
        self._read_in = _NOTHING  # the pass in which the code was last read
        self._optimizers = Optimizers()
        self._loaderless = Loaderless(ledger, self.journal, self._open_loaderless)
        self._due = self._weigh_at = 0.0
        self._deadline = math.inf
        self._fetch_began: float | None = None
        self._passes = 0
        self._is_fed = False  # the next step is a training pass's, so needs no closer look

    def start(self, limit: float | None) -> None:
        self._one_off_began = _one_off.state.seconds
        self.journal.origin = self._clock()
        self._deadline = self.journal.origin + (limit or math.inf)
        self._earlier_error = id(sys.exception())  # the watch may run in an `except` block

    def finish(self, seconds: float) -> None:
        """Ends the last step, that far into the run."""
        if self._optimizers.stepped:
            self._loaderless.finish(self.journal.origin + seconds)
        self.journal.turn_to(None, self.journal.origin + seconds)

    @property
    def seconds(self) -> float:
        return self._clock() - self.journal.origin

    @property
    def loading(self) -> float:
        """The seconds of nbgpu's own one-off work so far."""
        return _one_off.state.seconds - self._one_off_began

    @property
    def stall(self) -> float:
        """The time in a fetch that has not returned yet, so that a long one shows at once."""
        began = self._fetch_began
        return 0.0 if began is None else max(0.0, self._clock() - began)

    def listening(self) -> bool:
        """Whether to count a call: not on other threads or in a fetch, so a batch counts once."""
        return not self.is_fetching and self.thread == threading.get_ident()

    def open_pass(self, loader: object) -> Pass | None:
        if _one_off.state.active or self.hand_over():
            return None
        try:
            began = self._clock()
            if self._passes == 1 and self._device.holding and torch.is_grad_enabled():
                self._loaderless.count_as_warmup()
            known = self._roster.find(loader)
            current = self._new_pass(known.note, began)
            current.start, current.length = self.seconds, known.pass_samples
            return current
        except Exception as error:
            self._owner.warn(error)
            return None

    def _open_loaderless(self, began: float) -> Pass | None:
        if self._owner.declared or self.hand_over():
            return None
        self.follow_autocast(True)
        steps = self._new_pass(self._ledger.register(LoaderNote(LOADERLESS)), began)
        return replace(steps, is_loaderless=True)

    def _new_pass(self, loader: int, began: float) -> Pass:
        start, loading = began - self.journal.origin, self.loading
        if not self._passes:
            self.setup, self._owner.is_tick_due = max(0.0, start - loading), True
        self._passes += 1
        callers = _users_callers() if self._passes <= _TRACED_PASSES else []
        return Pass(loader, start, self._owner.declared, loading, callers)

    @marked(FETCH)
    def fetch(self, current: Pass, call: Callable[[Any], Any], argument: Any, batch: bool) -> Any:
        """Times `call(argument)`, which returns a batch or else starts the pass."""
        # Until `_due`, this and `_after` only write a line in the journal.
        __tracebackhide__ = True
        result = _NOTHING
        self.is_fetching = True
        try:
            if current is not self.journal.current or self._clock() >= self._due:
                self._before(current)
            mark = self._mark() if self._device.holding else None
            self._fetch_began = began = self._clock()
            try:
                result = call(argument)
                return result
            finally:
                self._after(current, began, mark, result if batch else _NOTHING)
        finally:
            self.is_fetching = False
            mark = None  # a traceback would keep the event, perhaps until a worker frees it

    def relay(self, batch: Any) -> Any:
        """Passes on the batch of a loader within a loader, which may be about to leave the host."""
        if self.thread == threading.get_ident():
            self._batches.relay(batch)
        return batch

    def _before(self, current: Pass) -> None:
        now = self._clock()
        if now >= self._deadline:
            self._end_trial()
        try:
            self._catch_up(current, now, is_studied=self._batches.wants(current))
            self._batches.before_fetch(current)
        except Exception as error:
            self._owner.warn(error)

    def _catch_up(self, current: Pass, now: float, is_studied: bool) -> None:
        """Does what is too slow for every step, and says when that is next due."""
        self.journal.turn_to(current, now)
        if is_studied or self._owner.is_tick_due:
            self._owner.look_around()
            self._steps.by_loader[current.loader].read_code(in_backward=False)
        self.journal.may_train = torch.is_grad_enabled()
        is_known = current.is_settled and not is_studied
        self._due = min(now + JOURNAL_SECONDS * is_known, self._deadline)
        # A trainer may fetch many batches before it runs the first.
        self.follow_autocast(not is_known or (current.with_grad and not current.trained_on))

    def _end_trial(self) -> None:
        if not is_being_stopped(self._earlier_error):
            self._deadline = math.inf  # once, so that the user's cleanup may use loaders too
            try:
                cancel_lr_find()
            except Exception as error:
                self._owner.warn(error)
            raise TrialOver(self._owner)

    def _after(self, current: Pass, began: float, mark: Event | None, batch: object) -> None:
        now, self._fetch_began = self._clock(), None
        self._loaderless.unfed = 0
        try:
            marks = None if mark is None else (mark, self._device.mark())
            if batch is _NOTHING:
                samples, self._is_fed = None, False
            else:
                samples = count_samples(self._ledger.notes[current.loader], current, batch)
                current.served += samples
                self._is_fed = current.trained_on > 1
                if now >= self._weigh_at:
                    current.batch_bytes, self._weigh_at = bytes_in(batch), now + JOURNAL_SECONDS
            self.journal.fetches.append((current, began, now, marks, samples))
            if now >= self._due or samples is None:
                if samples is not None and self._batches.wants(current):
                    self._batches.add(self._ledger.notes[current.loader], current, batch, samples)
                self.journal.post()
                self.journal.take_one_off()
        except Exception as error:
            self._owner.warn(error)

    def _mark(self) -> Event | None:
        try:
            return self._device.mark()
        except Exception as error:
            self._owner.warn(error)
            return None

    @torch_private.uncompiled
    def before_backward(self, accumulates: bool) -> None:
        """Counts a backward pass. Until an optimizer is seen, one that accumulates is a step."""
        self.journal.backward_calls += 1
        if accumulates and not self._is_fed:
            if self._read_in is not self.journal.current and self._steps.look(StepStudy.read_code):
                self._read_in = self.journal.current
            optimizers = self._optimizers
            optimizers.backwards += 1
            if not optimizers.stepped:
                if self.listening() and not _one_off.state.active:
                    self._step(may_end_trial=True)
            elif optimizers.backwards == 1 and self._clock() >= self._deadline:
                # Here it leaves the scaler, the schedule and the gradients as a whole step does.
                self._end_loaderless_trial()

    @torch_private.uncompiled
    def after_optimizer(self, optimizer: object) -> None:
        if self._is_fed:
            self._is_fed = False
        elif self.listening() and not _one_off.state.active:
            optimizers = self._optimizers
            if not optimizers.stepped:  # the backward passes so far were all for this step
                self._loaderless.take_back()
            if optimizers.is_new_step(optimizer):
                self._step(may_end_trial=not optimizers.had_backward)

    @torch_private.uncompiled
    def after_tuned_step(
        self, options: tuple[str, ...], replayed: bool, updated: object | None
    ) -> None:
        """Stands in for the hooks that a graph's replay did not reach."""
        if not self.listening() or _one_off.state.active:
            return
        if current := self.journal.current:
            self._steps.by_loader[current.loader].note.tuned = list(options)
        self.journal.backward_calls += replayed
        if updated is not None:
            self._optimizers.backwards += replayed
            self.after_optimizer(updated)
        elif replayed and not (self._is_fed or self._optimizers.stepped):
            self._step(may_end_trial=False)
        # An optimizer outside the graph steps before its backward pass is reported. Counting the
        # next one now keeps that a step of its own, and leaves ending a trial to the line below.
        self._optimizers.backwards = 1
        if self._clock() >= self._deadline:
            self._end_loaderless_trial()

    def _step(self, may_end_trial: bool) -> None:
        now, current = self._clock(), self.journal.current
        if now >= self._deadline and may_end_trial:
            self._end_loaderless_trial()
        try:
            if current and current.is_loaderless and now >= self._due and not self.hand_over():
                self._catch_up(current, now, is_studied=current.batches < FIRST_STEPS)
                self._loaderless.add_step(now)
                self.journal.post()
            else:
                self._loaderless.add_step(now)
        except Exception as error:
            self._owner.warn(error)

    def _end_loaderless_trial(self) -> None:
        """Ends a trial whose time is up, unless a fetch is likely to, or a graph is captured."""
        is_unfed = self._loaderless.is_current or self._loaderless.unfed > 1
        is_due = is_unfed and self.listening() and not _one_off.state.active
        if is_due and (not self._device.holding or self._mark()):
            self._end_trial()


def _users_callers() -> list[tuple[str, int]]:
    """The files and lines of the user's calls that led here, outermost first."""
    frames = traceback.walk_stack(sys._getframe())
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    return [(file, line) for file, line in reversed(places) if line and is_users_text(file)]

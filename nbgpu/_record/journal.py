"""A buffer of fetches and steps between the hooks, which must be quick, and the ledger."""

import torch

from nbgpu import _one_off
from nbgpu._marks import IGNORED, marked
from nbgpu._record.device import Device, Event, WaitMeter
from nbgpu._record.ledger import TRAINING, Ledger, Pass
from nbgpu._record.lines.phases import FETCHING, RESTING, STEPPING, WITHOUT_GRAD, Moment

# A pass, the clock around one fetch, the device's events around it, and its samples if any.
Fetch = tuple[Pass, float, float, tuple[Event, Event | None] | None, int | None]


@marked(IGNORED)
class Journal:
    """Turns the clock's readings around fetches into waits, and those between them into steps.

    A hook runs on CPU caches that the step has left cold, where each call costs several times its
    usual. So it only appends to `fetches`, which are posted to the ledger now and then.
    """

    def __init__(self, ledger: Ledger, device: Device) -> None:
        self.origin = 0.0  # the clock when the run began
        self.current: Pass | None = None  # that was fetched from last
        self.step_began: float | None = None
        self.backward_calls = 0
        self.fetches: list[Fetch] = []
        self.may_train = False  # whether gradients were on for these fetches
        self._ledger, self._device = ledger, device
        self._meter = WaitMeter(ledger.add_wait)
        self._earlier: Pass | None = None  # the one before `current`
        self._one_off = _one_off.state.seconds

    def post(self) -> None:
        """Adds the fetches, and the steps between them, to the ledger."""
        ledger, fetches, self.fetches = self._ledger, self.fetches, []
        for current, began, ended, marks, samples in fetches:
            if self.step_began is not None:
                ledger.add_step(current, began - self.step_began, began - self.origin)
            ledger.add_fetch(current, ended - began, ended - self.origin)
            if marks:
                self._meter.add(current, ended - began, *marks)
            else:
                ledger.add_wait(current, ended - began)
            if samples is None:
                current.is_over = current.batches > 0
            else:
                ledger.add_batch(current, samples, self.may_train)
            self.step_began = None if samples is None else ended
        # Where no event can be recorded, asking about one may end a graph capture.
        if self._meter.is_pending and self._device.mark() is not None:
            self._meter.settle()

    def turn_to(self, following: Pass | None, now: float) -> None:
        """Ends the running step, before a fetch from `following` or the run's end."""
        self.post()
        self._ledger.add_backward(self.backward_calls)
        # A pass that is not run to its end has a last step that may take in the next `preload`.
        one_off = self.take_one_off()
        if self.current and self.step_began is not None:
            seconds = max(0.0, now - self.step_began - one_off)
            goes_on = following is self.current
            add = self._ledger.add_step if goes_on else self._ledger.add_last_step
            add(self.current, seconds, now - self.origin)
            self.step_began = None
        if following:
            self._ledger.enter(following)
            self._earlier = self._earlier if following is self.current else self.current
            self.current = following

    def disown(self) -> None:
        """Notes that what ran since the last fetch was no step on any loader's batch."""
        self.post()
        self.step_began = None
        self._ledger.forget_batches(self.backward_calls)

    def moment(self, is_fetching: bool) -> Moment | None:
        """Where the loop is now. Either thread asks, for each sample."""
        if (current := self.current) is None:
            return None
        if is_fetching:
            return Moment(current, current.served, FETCHING)
        if self.fetches or self.step_began is not None:
            activity = STEPPING if torch.is_grad_enabled() else WITHOUT_GRAD
            return Moment(current, current.served, activity)
        if (earlier := self._earlier) and earlier.is_loaderless and current.role != TRAINING:
            return Moment(earlier, earlier.served, STEPPING)  # or its tail, if no step follows
        return Moment(current, current.served, RESTING)

    def take_one_off(self) -> float:
        """The seconds of nbgpu's own loading since this was last asked."""
        before, self._one_off = self._one_off, _one_off.state.seconds
        return self._one_off - before

    def close(self) -> int:
        """Drops the device's events, and gives the number of fetches that it had not reached."""
        self.fetches.clear()
        return self._meter.close()

"""When in a run a sample was taken. That is known only later, once its pass has shown its role."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nbgpu._record.ledger import NO_BACKWARD, TRAINING, Pass
from nbgpu._record.lines.flow import Call, environments_line, feeding_line
from nbgpu._record.lines.sampler import Times
from nbgpu._record.recording import AMID_STEPS, IN_TRAINING, IN_VALIDATION, OUTSIDE, SETUP

FETCHING, STEPPING, RESTING = "fetching", "stepping", "resting"
WITHOUT_GRAD = "without grad"  # in a step
_OPTIMIZERS = {"torch.optim", "fastai.optimizer"}

Step = tuple[Pass, int]  # with how far the pass had come


class Period(NamedTuple):
    """A group of moments that will all get the same phase, whatever the run does next."""

    loader: int | None = None
    role: str | None = None  # of the pass, OUTSIDE or AMID_STEPS; None in a fetch
    is_early: bool = False  # before any training

    def phase(self, has_trained: bool) -> str | None:
        """Its phase, if any. In a run that trains nothing, passes with no backward are steps."""
        if self.role is None:
            return None
        if self.loader is None or (self.is_early and has_trained):
            return SETUP
        if self.role in (OUTSIDE, AMID_STEPS):
            return self.role
        is_step = self.role == (TRAINING if has_trained else NO_BACKWARD)
        return IN_TRAINING if is_step else IN_VALIDATION


class Moment(NamedTuple):
    """The pass that was fetched from last, how far it had come, and what the loop was doing."""

    current: Pass
    served: int
    activity: str

    @property
    def is_open(self) -> bool:
        """Whether its step is the pass's latest, or the pass has yet to show its role."""
        return self.served == self.current.served or not self.current.is_settled

    def period(self, first_trained: Pass | None, evaluations: set[Step]) -> Period:
        current = self.current
        if self.activity == FETCHING:
            return Period(current.loader)
        was_left = current.overrun and current.served == self.served
        role = OUTSIDE if self.activity == RESTING or was_left else current.role
        if role == TRAINING and (current, self.served) in evaluations:
            role = AMID_STEPS
        return Period(current.loader, role, current.precedes(first_trained))


BEFORE_ANY_PASS = Period(role=OUTSIDE)


def evaluations_among(samples: Times[Moment | None], stepping: Sequence[Call]) -> set[Step]:
    """The long steps that ran mostly without gradients, which only samples on the CPU can show.

    A teacher also runs without them, but in every step, so that none is unusually long. A
    rollout is no evaluation: its environment feeds the backward pass that `stepping` leads to.
    """
    lead: defaultdict[Step, float] = defaultdict(float)  # of the time without gradients
    feeds: defaultdict[Step, bool] = defaultdict(bool)  # of those seen to step an environment
    for (moment, place), (cpu, _) in samples.items():
        if moment and moment.activity != FETCHING and moment.served in moment.current.long_steps:
            is_scoring = moment.activity == WITHOUT_GRAD and _OPTIMIZERS.isdisjoint(place.libraries)
            step = moment.current, moment.served
            lead[step] += cpu if is_scoring else -cpu
            if environments_line(place.callers):
                feeds[step] |= bool(feeding_line(place.callers, stepping))
    # A quick environment is not sampled in every rollout, so one stands for the others.
    has_rollouts = any(feeds.values())
    return {step for step in lead if lead[step] > 0 and not feeds.get(step, has_rollouts)}

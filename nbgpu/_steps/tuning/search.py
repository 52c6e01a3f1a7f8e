"""Which options to try on a step, and whether one has won."""

import itertools
import math
import statistics
import textwrap
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from nbgpu._batches import bytes_in, copied
from nbgpu._machine import accelerator
from nbgpu._steps.borrowing import Loan
from nbgpu._steps.tuning.agreement import Differs, Examiner
from nbgpu._steps.tuning.obstacles import why_not
from nbgpu._steps.tuning.outcome import Outcome, Row
from nbgpu._steps.tuning.recipe import COMPILE, GRAPHS, TRIM, Recipe
from nbgpu._steps.tuning.replays import WARM_UP, NotCapturable
from nbgpu._steps.tuning.subject import Step, Subject
from nbgpu._tryout import Failure, Tryout, timed
from nbgpu._units import format_seconds

GAIN = 1.03  # the least speed-up for which an option is kept
_CLEAR = 1.2  # a speed-up so large that one round shows it
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 25
BLOCK_SECONDS = 0.1  # of steps, timed as one, so that the GPU runs behind the host as in a loop
_BLOCK_BYTES = 256e6
_TRIAL_STEPS = 8  # about the least that checking and timing an option takes
_SHARE_LEFT = 0.75  # of the remaining time, that further rounds or checks leave to other options
EPOCHS = 10  # within which compiling must pay back
_COMPILE_SAVES = 0.3  # of a step, at best
_COMPILE_SECONDS, _COMPILE_SECONDS_A_WEIGHT = 20.0, 0.6


class _Contender(NamedTuple):
    recipe: Recipe
    step: Step


class Search:
    """Adds one option at a time to the best recipe so far, and keeps it if it is right and faster.

    `force` says which options to keep at any speed (True), and which not to try (False).
    """

    def __init__(
        self,
        subject: Subject,
        loan: Loan,
        plain: Recipe,
        batches: list[Any],
        tryout: Tryout,
        force: Mapping[str, bool],
        *,
        epoch_steps: int,
    ) -> None:
        self._subject, self._batches, self._tryout = subject, batches, tryout
        self._force, self._epoch_steps = force, epoch_steps
        self._outcome = Outcome(plain, subject.device)
        self._examine = partial(Examiner, subject, loan, plain)
        self._most_padded_first = batches
        if plain.trimming:
            self._most_padded_first = sorted(batches, key=plain.trimming.share_kept)
        self._examiner = self._examine(self._most_padded_first)  # whose step is the warm-up
        self._best = _Contender(plain, subject.trial_step(plain))
        self._block = 1
        self._time_plain()
        self._lost_at: dict[str, float] = {}  # the best speed when an option was no faster

    def run(self, options: list[str]) -> Outcome:
        early = [option for option in options if option != COMPILE]
        for option in early:
            self._consider(option)
        # A gain can be hidden by another cost: that of faster kernels, say, by the launches.
        for option, speed in list(self._lost_at.items()):
            if self._outcome.speed > _CLEAR * speed and not self._why_no_time(option):
                self._consider(option)
        if COMPILE in options:
            self._consider(COMPILE)
        return self._outcome

    def _time_plain(self) -> None:
        if accelerator.is_cuda(self._subject.device):  # so that the peak is this step's
            accelerator.reset_peak(self._subject.device)
        seconds = self._seconds(self._best, 1)
        most = _BLOCK_BYTES / max(1, *map(bytes_in, self._batches))
        self._block = max(1, int(min(BLOCK_SECONDS / seconds, most)))
        self._outcome.plain_seconds = self._seconds(self._best, 0) if self._block > 1 else seconds

    def _consider(self, option: str) -> None:
        outcome, recipe = self._outcome, self._best.recipe.plus(option)
        self._subject.install(self._best.recipe)
        if reason := self._why_not(option, recipe):
            if option not in outcome.rows:
                outcome.untried[option] = reason
            return
        trial = partial(self._try, option, recipe)
        row = self._tryout.attempt(option, trial, survives=lambda error: True)
        outcome.rows.pop(option, None)
        outcome.rows[option] = Row(_remark_on(row)) if isinstance(row, Failure) else row

    def _why_not(self, option: str, recipe: Recipe) -> str | None:
        dropped = set(self._best.recipe.options) - set(recipe.options)
        if self._force.get(option) is False or any(map(self._force.get, dropped)):
            return "ruled out by force="
        obstacle = why_not(option, recipe, self._subject, self._batches)
        return obstacle or self._why_no_time(option)

    def _why_no_time(self, option: str) -> str | None:
        if self._force.get(option):
            return None
        # A slow step would otherwise spend its time on the plain trial, and try nothing.
        needed = _TRIAL_STEPS * self._best_seconds if self._outcome.rows else 0
        if option == COMPILE:
            weights = sum(1 for _ in self._subject.model.parameters())
            compiling = _COMPILE_SECONDS + _COMPILE_SECONDS_A_WEIGHT * weights
            if compiling > self._saved(_COMPILE_SAVES):
                return f"about {_unpaid(compiling)}"
            needed += compiling
        if needed > self._tryout.seconds_left:
            spent = self._tryout.seconds - self._tryout.seconds_left
            return f"it needs more time; pass seconds={30 * math.ceil((spent + needed) / 20)}"
        return None

    def _try(self, option: str, recipe: Recipe) -> Row:
        outcome, began = self._outcome, self._tryout.seconds_left
        contender = _Contender(recipe, self._subject.trial_step(recipe))
        draws_differ = self._examiner.check(contender.step, recipe)
        if option == TRIM:
            self._check_other_batches(contender)
        preparing = began - self._tryout.seconds_left
        ratios = self._race(contender)
        ratio = statistics.median(ratios)
        speed = outcome.speed * ratio
        if not self._force.get(option):
            if ratio < GAIN or sum(each > 1 for each in ratios) < 2 / 3 * len(ratios):
                self._lost_at[option] = outcome.speed
                return Row("slower" if ratio < 1 / GAIN else "no faster beyond noise", speed)
            if option == COMPILE and preparing > self._saved(1 - 1 / ratio):
                return Row(_unpaid(preparing), speed)
        for replaced in set(outcome.best.options) - set(recipe.options):
            outcome.rows[replaced] = outcome.rows[replaced]._replace(remark=f"{option} is faster")
        self._best, outcome.best = contender, recipe
        outcome.speed, outcome.draws_differ = speed, draws_differ
        return Row("kept, as forced" if self._force.get(option) else "kept", speed)

    def _check_other_batches(self, contender: _Contender) -> None:
        """Checks trimming on more batches: a model may read its padding only now and then."""
        until = _SHARE_LEFT * self._tryout.seconds_left
        for batch in self._most_padded_first[1:]:
            if self._tryout.seconds_left - _TRIAL_STEPS / 2 * self._best_seconds > until:
                self._examine([batch]).check(contender.step, contender.recipe)

    def _race(self, contender: _Contender) -> list[float]:
        """The best step's time over the contender's, in rounds on the same batches."""
        ratios: list[float] = []
        until = _SHARE_LEFT * self._tryout.seconds_left
        for number in range(_MOST_ROUNDS):
            order = [self._best, contender][:: -1 if number % 2 else 1]
            first, second = (self._seconds(each, number) for each in order)
            ratios.append(second / first if number % 2 else first / second)
            is_late = self._tryout.seconds_left < until
            is_enough = len(ratios) >= _LEAST_ROUNDS or min(ratios) > _CLEAR or max(ratios) < 1
            if (is_late and is_enough) or _is_decided(ratios):
                break
        return ratios

    def _seconds(self, contender: _Contender, number: int) -> float:
        """The mean time of a step, in a round's block of batches."""
        recipe, step = contender
        self._subject.install(recipe)
        start = number * self._block
        block = list(itertools.islice(itertools.cycle(self._batches), start, start + self._block))
        if GRAPHS in recipe:  # the other contender's layout or optimizer may have undone them
            for batch in block[: len(self._batches)] * (WARM_UP + 1) + block[:1] * (WARM_UP + 1):
                step(copied(batch))
        copies = [copied(batch) for batch in block]  # a step may change its batch
        return timed(lambda: [*map(step, copies)], self._subject.device) / len(block)

    @property
    def _best_seconds(self) -> float:
        return self._outcome.plain_seconds / self._outcome.speed

    def _saved(self, share: float) -> float:
        """The seconds that a whole training gains if each step loses this share of its time."""
        return share * self._best_seconds * self._epoch_steps * EPOCHS


def _is_decided(ratios: list[float]) -> bool:
    """Whether their mean is three standard errors from the least gain that counts."""
    if len(ratios) < _LEAST_ROUNDS:
        return False
    gains = [math.log(ratio / GAIN) for ratio in ratios]
    return abs(statistics.mean(gains)) > 3 * statistics.stdev(gains) / math.sqrt(len(gains))


def _unpaid(seconds: float) -> str:
    return f"{format_seconds(seconds)} of compiling would not pay back in {EPOCHS} epochs"


def _remark_on(failure: Failure) -> str:
    if failure.is_out_of_memory:
        return "ran out of memory"
    if failure.kind in (Differs.__name__, NotCapturable.__name__):
        return f"left out: {failure.message}"
    return f"failed with {failure.kind}: {textwrap.shorten(failure.message, 80)}"

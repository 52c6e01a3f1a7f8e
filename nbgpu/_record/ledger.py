"""Adds up passes over loaders, in a size that stays bounded."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field, replace

from nbgpu._record.recording import LOADERLESS, Line, LoaderNote, Span, Tally
from nbgpu._record.trend import Trend
from nbgpu._user_code.source import file_label, text_at

MAX_OPEN_PASSES = 16
MAX_SPANS = 200
MAX_LOADERS = 64
SETTLED_BATCHES = 64
MAX_BACKWARDS = 8  # in a step
FIRST_STEPS = 3  # of each loader, whose times are kept
LAST_STEP = 3  # times the usual step: what follows an unfinished pass beyond that is not a step
LONG_STEP, LONG_STEP_SECONDS = 2, 0.1  # times the mean step, and at least
STEP_BINS = 16  # per doubling of the step time

TRAINING, VALIDATION, NO_BACKWARD = "training", "validation", "no backward"


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    loader: int
    start: float
    declared: str | None = None  # the framework's word
    loading: float = 0.0  # nbgpu's own one-off work before it
    callers: list[tuple[str, int]] = field(default_factory=list)  # the user's, outermost first
    length: int | None = None  # in samples
    batch_bytes: int = 0  # of the latest batch that was measured
    long_steps: deque[int] = field(default_factory=lambda: deque(maxlen=64))  # `served` at each
    overrun: float = 0.0  # after its latest step, which is part of the step if the pass goes on
    tally: Tally = field(default_factory=lambda: Tally(passes=1))
    steps: Counter[int] = field(default_factory=Counter)  # a histogram of step times
    end: float = 0.0
    batches: int = 0  # unlike the tally, these two survive being filed away
    samples: int = 0
    served: int = 0  # those samples, and the ones that are not added up yet
    short_batch: bool = False  # the latest one, whose quick step says nothing of the others
    is_loaderless: bool = False  # it is of steps, each of which ends at the optimizer
    is_over: bool = False  # it was run to its end
    with_grad: bool = False  # gradients were on for one of its fetches
    trained_on: int = 0  # backward passes that followed one of its batches
    backward_calls: int | None = None  # of the run, when one last followed its batches
    trained_last: bool = False  # once, no other fetch came between

    @property
    def is_settled(self) -> bool:
        """Whether its role is clear enough for backward work to be looked for only now and then."""
        return self.trained_on > 1 or self.batches >= SETTLED_BATCHES

    @property
    def role(self) -> str:
        if self.declared:
            return self.declared
        # A validation pass lies between two backward passes, so it is followed by one at most.
        trained = self.trained_on > 1 or (self.trained_last and self.batches <= 2)
        return TRAINING if trained else NO_BACKWARD

    def precedes(self, first_trained: "Pass | None") -> bool:
        """Whether it was over before training began."""
        return self.role != TRAINING and (not first_trained or self.end <= first_trained.start)


@dataclass
class _Steps:
    """What a loader's earlier steps say about the length of the next."""

    usual: float = 0.0  # in the latest pass of several batches
    longest_last: float = 0.0


class Ledger:
    """Keeps the latest passes open and files the rest away, so that its size is bounded."""

    def __init__(self) -> None:
        self.notes: list[LoaderNote] = []
        self.wait = 0.0
        self.samples = 0
        self.batches = 0
        self.in_stock = 0  # batches that were fetched with gradients on since any backward work
        self._backward_calls = 0
        self._open: dict[Pass, None] = {}  # least recently used first
        self._since_backward: set[Pass] = set()
        self._with_grad: set[int] = set()  # loaders
        self._saw_training = False  # or any sign of it
        self._latest: Pass | None = None
        self._filed: dict[tuple[int, str], tuple[Tally, Counter[int]]] = {}
        self._spans: list[tuple[float, float, str]] = []
        self._steps: defaultdict[int, _Steps] = defaultdict(_Steps)  # by loader
        self._trends: defaultdict[tuple[int, str], tuple[Trend, Trend]] = defaultdict(
            lambda: (Trend(), Trend())
        )
        self._earliest: list[Pass] = []  # those with callers
        self._first_filed: Pass | None = None  # of the training passes
        self._lead_in = Tally()  # as far as it is filed away

    def register(self, note: LoaderNote) -> int:
        """Adds a note and gives its index. Loaders that are built alike share one."""
        for index, known in enumerate(self.notes):
            if _identity(known) == _identity(note):
                known.built += 1
                return index
        if len(self.notes) < MAX_LOADERS or note.kind == LOADERLESS:
            self.notes.append(note)
            return len(self.notes) - 1
        return MAX_LOADERS - 1 - (self.notes[MAX_LOADERS - 1].kind == LOADERLESS)

    @property
    def stepping_calls(self) -> list[tuple[str, int]]:
        """The user's lines that led to a step with no loader."""
        return [
            call for each in list(self._earliest) if each.is_loaderless for call in each.callers
        ]

    @property
    def only_evaluates(self) -> bool:
        """Whether every loader so far was read with gradients off."""
        return all(self.notes[index].kind == LOADERLESS for index in self._with_grad)

    def trains_on(self, loader: int) -> bool:
        """Whether one of the latest passes over a loader was a training pass."""
        return any(each.loader == loader and each.role == TRAINING for each in self._open)

    def enter(self, current: Pass) -> None:
        """Notes that a fetch from `current` begins."""
        if not current.is_loaderless:
            current.tally.step += current.overrun
        current.overrun = 0.0
        if current is self._latest:
            return
        self._latest = current
        self._saw_training |= current.declared == TRAINING
        if current.callers and not current.end:
            self._earliest.append(current)
        self._open.pop(current, None)
        self._open[current] = None
        if len(self._open) > MAX_OPEN_PASSES:
            self._file(next(iter(self._open)))

    def add_fetch(self, current: Pass, seconds: float, now: float) -> None:
        current.end = now
        current.tally.fetch += seconds
        if not current.batches:
            current.tally.startup += seconds

    def add_wait(self, current: Pass, seconds: float) -> None:
        self.wait += seconds
        # A device's answer can come after the pass was filed away.
        tally = current.tally if current in self._open else self._filed_for(current)[0]
        tally.wait += seconds

    def add_batch(self, current: Pass, samples: int, may_train: bool) -> None:
        self.batches += 1
        self.samples += samples
        current.short_batch = samples * current.batches < current.samples
        current.batches += 1
        current.samples += samples
        current.tally.batches += 1
        current.tally.samples += samples
        if may_train:
            current.with_grad = True
            self.in_stock += 1
            self._with_grad.add(current.loader)
            self._since_backward.add(current)

    def add_step(self, current: Pass, seconds: float, now: float) -> None:
        current.end = now
        tally = current.tally
        if seconds > LONG_STEP_SECONDS and seconds * tally.batches > LONG_STEP * tally.step > 0:
            current.long_steps.append(current.samples or current.batches)
        tally.step += seconds
        if current.batches <= FIRST_STEPS:
            first_steps = self.notes[current.loader].first_steps
            if len(first_steps) < FIRST_STEPS:
                first_steps.append(seconds)
        is_sampled = current.batches < 50 or not current.batches % 7
        if is_sampled and seconds > 0 and not current.short_batch:
            current.steps[round(math.log2(seconds) * STEP_BINS)] += 1
            along_run, along_pass = self._trends[current.loader, current.role]
            along_run.add(self.batches, seconds, current.batch_bytes)
            along_pass.add(current.batches - 1, seconds, current.batch_bytes)

    def add_last_step(self, current: Pass, seconds: float, now: float) -> None:
        """Adds a step after which `current` may have been left, for work of any length."""
        if current.is_loaderless:
            current.overrun = seconds
            return
        tally, others = current.tally, self._steps[current.loader]
        if tally.batches > 1:
            others.usual = tally.step / (tally.batches - 1)
        if usual := others.usual or others.longest_last:
            step = min(seconds, LAST_STEP * usual)
        else:  # a look at one batch, unless the model learned from it
            step = seconds if current.trained_last or current.declared else 0.0
        others.longest_last = max(others.longest_last, seconds)
        current.overrun = seconds - step
        note = self.notes[current.loader]
        note.left_passes += current.batches == 1 and note.pass_batches != 1
        if step:
            self.add_step(current, step, now - current.overrun)

    def add_backward(self, calls: int) -> None:
        """Notes any backward work since the last fetch, given the run's `calls` so far."""
        if calls == self._backward_calls:
            return
        latest, self._saw_training = self._latest, True
        if latest and (latest.with_grad or not self._since_backward):
            latest.trained_last = True
            self._since_backward.add(latest)
            # Hugging Face's Trainer fetches all the batches that it accumulates, and then trains.
            ahead = min(self.in_stock, latest.batches)
            latest.trained_on += 1 < ahead <= calls - self._backward_calls
        self.in_stock, self._backward_calls = 0, calls
        for each in self._since_backward:
            # Two loaders may feed each step. One that is read only now and then is evaluated on.
            is_regular = calls - (each.backward_calls or calls) <= MAX_BACKWARDS
            each.trained_on += each is latest or is_regular
            each.backward_calls = calls
        self._since_backward.clear()

    def forget_batches(self, calls: int) -> None:
        """Notes that the backward work since the last fetch was on none of the loaders' batches."""
        self.in_stock, self._backward_calls = 0, calls
        self._since_backward.clear()

    def take_back(self, current: Pass) -> None:
        """Uncounts a pass's steps, but not their time."""
        self.batches -= current.batches
        current.batches = current.tally.batches = 0
        current.steps.clear()
        self.notes[current.loader].first_steps.clear()

    @property
    def first_trained(self) -> Pass | None:
        if not self._saw_training:
            return None
        passes = (self._first_filed, *self._open)
        trained = (each for each in passes if each and each.role == TRAINING)
        return min(trained, key=lambda each: each.start, default=None)

    @property
    def lead_in(self) -> Tally:
        """The passes that ended before training began, such as one to find the data's mean."""
        if (first := self.first_trained) is None:
            return Tally()
        return sum((p.tally for p in list(self._open) if p.precedes(first)), self._lead_in)

    @property
    def untrained(self) -> Tally:
        """The passes that no backward pass has followed. Safe to call from another thread."""
        tallies = [tally for (_, role), (tally, _) in list(self._filed.items()) if role != TRAINING]
        tallies += [each.tally for each in list(self._open) if each.role != TRAINING]
        return sum(tallies, Tally())

    def summarize(self) -> tuple[list[LoaderNote], list[Span]]:
        """The loaders with their tallies, and the passes. Safe to call from another thread."""
        passes = list(self._open)
        entries = [(key, *entry) for key, entry in list(self._filed.items())]
        entries += [((each.loader, each.role), each.tally, each.steps) for each in passes]
        any_trained = any(role == TRAINING for (_, role), _, _ in entries)
        training = TRAINING if any_trained else NO_BACKWARD
        notes = []
        for index, note in enumerate(list(self.notes)):
            own = [(role == training, t, s) for (at, role), t, s in entries if at == index]
            steps = sum((Counter(dict(s)) for trains, _, s in own if trains), Counter[int]())
            along_run, along_pass = self._trends.get((index, training), (Trend(), Trend()))
            notes.append(
                replace(
                    note,
                    training=sum((tally for trains, tally, _ in own if trains), Tally()),
                    validation=sum((tally for trains, tally, _ in own if not trains), Tally()),
                    quick_step=_quantile(steps, 0.05),
                    first_steps=list(note.first_steps),
                    without_grad=index not in self._with_grad,
                    run_trend=along_run.paces(),
                    pass_trend=along_pass.paces(),
                    started_at=self._started_at(index),
                    validated_at=self._validated_at(index),
                )
            )
        spans = [*self._spans, *((p.start, p.end, p.role) for p in passes if p.batches)]
        return notes, [Span(start, end, role != training) for start, end, role in sorted(spans)]

    def _started_at(self, loader: int) -> Line | None:
        starts = Counter(each.callers[-1] for each in list(self._earliest) if each.loader == loader)
        return _line(*starts.most_common(1)[0][0]) if starts else None

    def _validated_at(self, loader: int) -> Line | None:
        """The first line in which the calls to a validation pass differ from those to training."""
        first = self.first_trained
        for each in list(self._earliest):
            if first and each.loader == loader and each.role != TRAINING and each.end > first.start:
                own = (caller for caller in each.callers if caller not in first.callers)
                return _line(*next(own, each.callers[-1]))
        return None

    def _file(self, old: Pass) -> None:
        self._first_filed = self._first_filed or self.first_trained
        if old.precedes(self._first_filed):
            self._lead_in += old.tally
        del self._open[old]
        self._since_backward.discard(old)
        tally, steps = self._filed_for(old)
        steps.update(old.steps)
        self._filed[old.loader, old.role] = tally + old.tally, steps
        if old.tally.passes and old.batches:
            self._spans.append((old.start, old.end, old.role))
        if len(self._spans) > MAX_SPANS:
            self._spans = sorted(self._spans, key=lambda s: s[0] - s[1])[: MAX_SPANS // 2]
        old.tally, old.steps = Tally(), Counter()  # it may yet be fetched from again

    def _filed_for(self, old: Pass) -> tuple[Tally, Counter[int]]:
        key = old.loader, old.role
        return self._filed.get(key) or self._filed.setdefault(key, (Tally(), Counter()))


def _line(file: str, line: int) -> Line:
    return Line(file_label(file), line, text_at(file, line))


def _identity(note: LoaderNote) -> tuple[object, ...]:
    bindings = note.binding, note.dataset_binding
    return (note.kind, note.dataset, *bindings, note.length, note.batch_size, note.workers)


def _quantile(histogram: Counter[int], share: float) -> float | None:
    remaining = share * histogram.total()
    for step_bin in sorted(histogram):
        remaining -= histogram[step_bin]
        if remaining < 0:
            return float(2 ** (step_bin / STEP_BINS))
    return None

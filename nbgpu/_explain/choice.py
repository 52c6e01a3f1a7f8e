"""A fix for one feed, and what the recording says of how that feed is used."""

from dataclasses import dataclass
from functools import cached_property

from nbgpu._explain import thresholds
from nbgpu._explain.feed_costs import FeedCosts
from nbgpu._fixes.choose import Fix
from nbgpu._record.lines import stages
from nbgpu._record.recording import Binding, LoaderNote, seconds_in
from nbgpu._record.tried import Tried

KEEPING = ("preload", "cache", "cache_function")  # the fixes that gain from reading data again
_AUGMENTERS = {"albumentations", "audiomentations", "fastai.vision.augment", "imgaug", "kornia"}


@dataclass(frozen=True)
class Choice:
    """A fix for one feed, and where it goes: on the loader, or on its dataset."""

    feed: FeedCosts
    fix: Fix
    on_dataset: bool = False
    shrink: int | None = None  # which changes pixels, so it is offered and never prescribed

    @property
    def binding(self) -> Binding | None:
        return self.feed.main.dataset_binding if self.on_dataset else self.feed.main.binding

    @property
    def has_place(self) -> bool:
        """Whether it can be written as code."""
        return self.fix == "cache_function" or self.binding is not None

    @property
    def loaders(self) -> list[int]:
        """Those to try it on: one stands for every fold, but fastai's two differ."""
        pairs = zip(self.feed.indexes, self.feed.notes, strict=True)
        indexes = [index for index, _ in sorted(pairs, key=lambda p: p[1] is not self.feed.main)]
        return indexes[: 2 if self.feed.main.kind == "fastai" and self.fix != "tune" else 1]

    @cached_property
    def trials(self) -> list[Tried]:
        return [
            tried
            for tried in self.feed.recording.tried
            if tried.loader in self.feed.indexes
            and (tried.fix, tried.on_dataset, tried.shrink)
            == (self.fix, self.on_dataset, self.shrink)
        ]

    @property
    def tried(self) -> Tried | None:
        """The trial on the feed's main loader."""
        return self.trials[0] if self.trials else None

    @property
    def refusal(self) -> str | None:
        return next((tried.refusal for tried in self.trials if tried.refusal), None)

    def tried_on(self, index: int) -> Tried | None:
        """The trial on this loader, or else the one that stands for it."""
        return next((tried for tried in self.trials if tried.loader == index), self.tried)


def shrinking(feed: FeedCosts) -> Choice | None:
    """`preload` with `shrink=`, if a trial without it has kept needlessly large images."""
    tried = (each for each in feed.recording.tried if each.loader in feed.indexes)
    choices = (Choice(feed, "preload", each.on_dataset, each.useful_shrink) for each in tried)
    return next((choice for choice in choices if choice.shrink), None)


def is_random(feed: FeedCosts) -> bool:
    augments = any(_AUGMENTERS.intersection(site.libraries) for site in feed.fetch_sites)
    tried = (each for each in feed.recording.tried if each.loader in feed.indexes)
    return augments or any(n.random for n in feed.notes) or any(each.is_random for each in tried)


def items_matter(feed: FeedCosts) -> bool:
    return feed.causes["item_compute"] + feed.causes["item_io"] > feed.seconds / 3


def workers_wrong(feed: FeedCosts) -> bool:
    note, recording, causes = feed.main, feed.recording, feed.causes
    if note.kind == "iterable" or note.streamed:
        return False
    spare_cores = recording.machine.cores - (1 if recording.on_cuda else recording.torch_threads)
    return (
        causes["worker_startup"] + causes["oversubscribed"] + causes["item_io"] > feed.seconds / 3
        or (items_matter(feed) and note.workers < spare_cores)
        or (note.workers > 0 and causes["batch_assembly"] > feed.seconds / 2)
    )


def builds(feed: FeedCosts) -> float:
    """How often the code built its loader."""
    return sum(note.built for note in feed.notes) / (2 if feed.main.kind == "fastai" else 1)


def is_single_use(feed: FeedCosts) -> bool:
    """Whether a new loader is built for each pass."""
    one_pass_each = sum(note.built * (note.pass_batches or 0) for note in feed.notes)
    return builds(feed) > 1 and feed.tally.batches <= one_pass_each


def is_read_once(feed: FeedCosts) -> bool:
    """Whether it serves one pass of inference. One epoch of training may stand for many."""
    recording, note = feed.recording, feed.main
    if feed.tally.samples > thresholds.READ_ONCE * (note.pass_samples or note.length or 0):
        return False
    if recording.saw_backward:
        is_final_test = not note.training.batches and recording.training.passes > 1
        return is_final_test and recording.outcome == "finished"
    has_model = seconds_in(feed.sites, stages.MODEL) > 0 and recording.saw_backward is not None
    return note.without_grad or has_model


def epochs_in(feed: FeedCosts) -> float:
    """How many epochs the run made, over all folds. A loop may end each one early."""
    notes = [note for note in feed.notes if note.training.batches] or [feed.main]
    return sum(_epochs_of(note, feed.recording.outcome == "finished") for note in notes)


def _epochs_of(note: LoaderNote, is_finished: bool) -> float:
    tally = note.training + note.validation
    whole = tally.batches / (note.pass_batches or tally.batches or 1)
    is_cut_short = not is_finished and whole > tally.passes - 1
    return whole if is_cut_short or tally.passes < 2 else max(whole, tally.passes)

"""The code for chosen fixes: lines for variables that stay, and edited source for the rest."""

from dataclasses import dataclass

from nbgpu._explain import thresholds
from nbgpu._explain.costs import FeedCosts
from nbgpu._explain.finding import Edit
from nbgpu._fixes.choose import Fix
from nbgpu._record.lines import stages
from nbgpu._record.recording import Binding, seconds_in
from nbgpu._user_code import edits
from nbgpu._user_code.edits import is_built_anew, mentions_folds, statement_of


@dataclass
class Choice:
    """A fix for one feed, and where it goes: on the loader, or on its dataset."""

    feed: FeedCosts
    fix: Fix
    binding: Binding | None
    on_dataset: bool = False

    @property
    def call(self) -> str:
        # A loader that is not ours may have workers or pin its batches; neither takes GPU tensors.
        on_host = self.on_dataset and self.fix == "preload"
        return f"nbgpu.{self.fix}" + ('({}, device="cpu")' if on_host else "({})")


@dataclass
class Code:
    text: str
    edits: list[Edit]  # the same fixes, all written into the source
    notes: list[str]


def write_code(chosen: list[Choice]) -> Code:
    """The first choice matters most, and has a binding."""
    calls: list[tuple[Binding, str]] = []
    for choice in chosen:  # folds of different sizes may be separate feeds, with one place
        if choice.binding and all(choice.binding != binding for binding, _ in calls):
            calls.append((choice.binding, choice.call))
    first, place = chosen[0], calls[0][0]
    lines = [] if place.imported else ["import nbgpu"]
    for binding, call in calls:
        lines += [] if is_built_anew(binding) else edits.statements(binding, call)
    shared = _shared_reader(first.feed, place) if first.fix in ("preload", "cache") else []
    shown = shared + edits.in_place([each for each in calls if is_built_anew(each[0])])
    notes = [f"{edits.CACHED_READER} keeps the files in RAM for every fold."] if shared else []
    if statement_of(place).startswith("class "):
        notes.append("Run the edited class, then make its instance again.")
    elif first.on_dataset and (loader := first.feed.main.binding) and not loader.excerpt:
        notes.append(f"Then build {loader.name} again.")
    parts = ["\n".join(lines), *(edit.new for edit in shown)]
    return Code("\n\n\n".join(filter(None, parts)), shared + edits.in_place(calls), notes)


def builds(feed: FeedCosts) -> float:
    return sum(note.built for note in feed.notes) / (2 if feed.main.kind == "fastai" else 1)


def _shared_reader(feed: FeedCosts, place: Binding) -> list[Edit]:
    """The edit that lets all folds read each file once, if there are folds."""
    # A trial ends within the first fold, so the code's own word counts too.
    if not (is_built_anew(place) and (builds(feed) > 1 or mentions_folds(statement_of(place)))):
        return []
    least = thresholds.MENTION * seconds_in(feed.fetch_sites, stages.ITEM)
    reads = (
        edits.cache_the_read(s.excerpt, s.line) for s in feed.fetch_sites if s.seconds >= least
    )
    return [edit for edit in reads if edit][:1]

"""The one item reader: it parts the fixed work of an item from the random, and checks on it.

`preload`, `cache` and `echo` all keep `fixed(index)` and serve `finish(kept, index)`.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from nbgpu._batches import copied
from nbgpu._errors import NbgpuError
from nbgpu._items.blame import random_line
from nbgpu._items.changes import Allowance
from nbgpu._items.file_tracking import misses_a_file
from nbgpu._items.packing import Packer, decoded
from nbgpu._items.parts import Internal
from nbgpu._items.probe import SAMPLE_SIZE, Probe
from nbgpu._items.rng import Generators, entropy_watch
from nbgpu._items.shrink.shrinker import Shrinker
from nbgpu._items.source import Item, Read
from nbgpu._items.split.base import Split, Whole
from nbgpu._items.split.deferring import DeferringSplit, first_random_steps
from nbgpu._items.split.pausing import PausingSplit
from nbgpu._items.split.tracing import TracingSplit
from nbgpu._marks import IGNORED, marked
from nbgpu._one_off import one_off

REREADS = 200  # shows a hidden draw that changes 1 item in 100, nineteen times out of twenty
REREAD_SECONDS = 1.0
# Where nothing hints at a hidden draw, it may end after this time and this share of the items.
_BRIEF_SECONDS, _BRIEF_SHARE = 0.05, 1 / 40
# Code that puts a generator back hides the draws that it made in between.
REWINDS = {"fork_rng", "set_rng_state", "set_state", "setstate"}
MISSING = object()  # in place of an item that is not kept
Holds = Callable[[int, Item], bool]  # whether what is kept at an index equals this fixed part
_FEWEST_CHECKED, _MOST_CHECKED = 2, 4  # items in an epoch; between the two, 1 in 100
_GOLDEN = 0.618  # a stride of this share of the items spreads any run of checks evenly
_CACHE_THE_FIXED_PART = "move the reading and decoding into a function, and put @nbgpu.cache on it"


class RandomItemsError(NbgpuError):
    """Keeping the items would freeze something that has to change from epoch to epoch."""


class ItemReader(Internal):
    """Reads `probe.source` in two parts, or raises `RandomItemsError`, which lists `ways_out`.

    With `freeze`, all of an item counts as fixed. `saves_time` may vouch for a split whose fixed
    part seems only to look things up. With `shrink`, the fixed part's images are scaled down. With
    `traces`, masks and the operations after a pipeline are deferred too, to be batched.
    """

    _shrinker: Shrinker | None = None

    @marked(IGNORED)
    def __init__(
        self,
        probe: Probe,
        ways_out: Sequence[str] = (),
        *,
        freeze: bool = False,
        shrink: int | None = None,
        traces: bool = False,
        saves_time: Callable[[Split], bool] = lambda _: False,
    ) -> None:
        self.source, self.ways_out, self._traces = probe.source, ways_out, traces
        self.cuts: dict[int, int] = {}  # the first random step of each pipeline, by its id
        self.can_be_checked = not freeze  # whether a new reading should equal what was kept
        self.is_suspect = False  # whether it may be random in a way that no generator shows
        with probe.quietly():
            split = Whole(probe.copy) if freeze else self._find_split(probe, saves_time)
            if freeze:
                probe.keep(lambda index: decoded(split.fixed(index)))
            if shrink is not None:
                self._shrinker = Shrinker(shrink, probe, split)
        self.split = split.on(self.source, probe.replica.to_originals)
        self.is_random = not isinstance(split, Whole)
        self.scratch, self._sample_size = probe.scratch(), len(probe.sample)
        self._allowance = Allowance.for_items(probe.item_seconds)
        self._turns = _rotation(len(self.source))
        self._workers_checked: object = None

    def fixed(self, index: int) -> Item:
        """The part of an item that may be kept."""
        return self.as_kept(self.split.fixed(index), index)

    def as_kept(self, fixed: Item, index: int) -> Item:
        """What a split's `fixed` gave, as it is stored."""
        return self._shrinker(decoded(fixed), index) if self._shrinker else fixed

    def kept_by(self, probe: Probe) -> Read:
        """`fixed`, on a probe's replica."""
        fixed = self.split_of(probe).fixed
        return lambda index: self.as_kept(fixed(index), index)

    def whole(self, index: int) -> Item:
        """An item from the source as it is now."""
        item = self.source.read(index)
        return self._shrinker.as_served(item) if self._shrinker else item

    def finish(self, kept: Item, index: int) -> Item:
        """An item, from its fixed part."""
        try:
            return self.split.rest(kept)
        except Exception:
            if not (self.scratch and self.is_random):
                raise
        # The rest may need a file that the fixed part opens, once in each process.
        return self.whole(index)

    def can_read(self) -> bool:
        """False once the user has deleted what the source reads from, to free its memory."""
        with suppress(Exception), (probe := Probe(self.source)).quietly():
            probe.read(0)
            return True
        return False

    def split_of(self, probe: Probe) -> Split:
        """The same split, on a probe's replica."""
        return self.split.on(probe.copy, probe.replica.to_copies)

    def rehearsal(self, kept: Read) -> Read:
        """Reads items as an epoch would from `kept`, but leaves the user's objects alone."""
        probe = Probe(self.source, spares_iterators=False)
        split, packer = self.split_of(probe), Packer(probe.replica.to_copies)

        def read(index: int) -> Item:
            if (part := kept(index)) is MISSING:
                return split.rest(split.fixed(index))
            return split.rest(packer.copy(part)) if self.is_random else part

        return read

    def check_workers(self, excused: Callable[[], object] = bool) -> None:
        """Refuses items that the source's workers would make otherwise, unless that is excused."""
        source = self.source
        setup = bool(source.workers), source.worker_init
        if not self.can_be_checked or source.workers == 0 or setup == self._workers_checked:
            return
        probe = Probe(source)
        with probe.quietly():
            if probe.differs_in_workers(excused):
                raise RandomItemsError(
                    f"This {source.name}'s items depend on the worker that makes them: on its id "
                    "or seed, or on what worker_init_fn sets. Keeping them would change what the "
                    "model sees. Ways out:\n"
                    "  - set such values in the dataset itself\n"
                    "  - get random numbers from torch, NumPy or random, with no seed of your own\n"
                    f"  - {_CACHE_THE_FIXED_PART}"
                )
        self._workers_checked = setup

    @marked(IGNORED)
    def check_by_rereading(self, probe: Probe, holds: Holds | None = None) -> None:
        """Reads many items again, to find randomness that no generator shows."""
        seconds = REREAD_SECONDS * self._sample_size / SAMPLE_SIZE
        split, kept, began = self.split_of(probe), self.kept_by(probe), time.perf_counter()
        is_brief = holds and not self.is_suspect
        enough = max(2, len(self.source) * _BRIEF_SHARE) if is_brief else REREADS
        ours, theirs = Packer(probe.replica.to_copies), Packer(probe.replica.to_originals)
        indices = itertools.islice(itertools.cycle(probe.spread(REREADS)), REREADS)
        with probe.quietly():
            for count, index in enumerate(indices):
                spent = time.perf_counter() - began
                is_late = count >= 2 * self._sample_size and spent > seconds
                if is_late or (count >= enough and spent > _BRIEF_SECONDS):
                    break
                is_same = True
                if holds:
                    part = decoded(probe.read(index, kept))
                    is_same = holds(index, theirs.copy(part) if self.is_random else part)
                if not holds or (self.is_random and count % 4 == 3):
                    is_same &= probe.agrees(index, lambda i: split.rest(ours.copy(split.fixed(i))))
                if not is_same:
                    raise self.refusal(probe, index, "differs between readings")

    def rereading_seconds(self, length: int, item_seconds: float) -> float:
        """About what `check_by_rereading` takes for stored data of this length."""
        count = REREADS if self.is_suspect else min(REREADS, length * _BRIEF_SHARE)
        return min(REREAD_SECONDS, count * item_seconds)

    @marked(IGNORED)
    def stale_item(self, holds: Holds, indices: Sequence[int] = ()) -> int | None:
        """An item that the source no longer gives as it was kept, among the next few in turn.

        This is the net under the change detector, and keeps within an `Allowance`.
        """
        length = len(self.source)
        if not self.can_be_checked or not (length and (indices or self._allowance.is_left())):
            return None
        count = min(max(length // 100, _FEWEST_CHECKED), _MOST_CHECKED, length)
        turns = itertools.takewhile(
            lambda turn: not turn or self._allowance.is_left(), range(count)
        )
        with one_off(), Generators(gpus=False).preserved():  # an item may have turned random
            with self._allowance.spending():
                probe = Probe(self.source)
                fixed, packer = self.kept_by(probe), Packer(probe.replica.to_originals)
            for index in indices or (next(self._turns) % length for _ in turns):
                # An item that cannot be read is no mismatch: its file may have been removed.
                with self._allowance.spending(), suppress(NbgpuError):
                    part = probe.read(index, lambda index: decoded(fixed(index)))
                    is_same = holds(index, packer.copy(part) if self.is_random else part)
                    if not (is_same or misses_a_file(partial(probe.read, index, fixed))):
                        return index
        return None

    def refusal(self, probe: Probe, index: int, symptom: str) -> RandomItemsError:
        name = self.source.name
        where = random_line(probe, index) or f"{name}.__getitem__"
        ways_out = "".join(f"\n  - {way}" for way in (_CACHE_THE_FIXED_PART, *self.ways_out))
        return RandomItemsError(
            f"Item {index} of this {name} {symptom}, in\n\n    {where}\n\n"
            "Keeping whole items would make every epoch the same, and nbgpu could not keep just "
            f"the work before that line. Ways out:{ways_out}"
        )

    def _find_split(self, probe: Probe, saves_time: Callable[[Split], bool]) -> Split:
        """A split that gives the sample's items. The caller must see if other items draw."""
        with entropy_watch() as hidden:
            probe.trim_sample()
            random = [index for index in probe.sample if probe.draws(index)]
        rewinds = REWINDS & probe.fingerprint.names
        self.is_suspect = bool(hidden or rewinds) or probe.fingerprint.may_hide_draws
        split = self._random_split(probe, random[0], saves_time) if random else Whole(probe.copy)
        if not (random and split):
            probe.generators.seed(len(probe.source))  # unlike any item's, for `initial_seed`
            kept = probe.keep(lambda index: copied(decoded(probe.copy.read(index))))
            for index in probe.sample:
                if not probe.agrees(index, None if random else kept.__getitem__):
                    raise self.refusal(probe, index, "differs between readings, even when seeded")
        if not split:
            raise self.refusal(probe, random[0], "draws random numbers")
        if probe.counts_reads(split.fixed):
            raise self.refusal(probe, probe.sample[0], "depends on how many items have been read")
        if probe.follows_order():
            raise self.refusal(probe, probe.sample[0], "depends on which items were read before it")
        if probe.follows_clock():
            raise self.refusal(probe, probe.sample[0], "changes with the clock")
        return split

    def _random_split(
        self, probe: Probe, random: int, saves_time: Callable[[Split], bool]
    ) -> Split | None:
        starts = first_random_steps(probe)
        self.cuts = {id(probe.replica.to_originals[key]): start for key, start in starts.items()}
        candidates: list[Callable[[], Split]] = [
            partial(DeferringSplit, probe.copy, starts, probe.replica.to_originals),
            *([partial(TracingSplit.learnt, probe, starts)] if self._traces else []),
            partial(PausingSplit.learnt, probe, starts),
            partial(PausingSplit.learnt, probe, {}),
        ]
        for make in candidates:
            with suppress(Exception):  # the source read well just now, so this split is at fault
                split = make()
                if _holds(probe, split) and (split.saves_work(random) or saves_time(split)):
                    return split
        return None


def _holds(probe: Probe, split: Split) -> bool:
    """Whether the split gives the sample's items, from fixed parts that drew nothing."""
    packer = Packer(probe.replica.to_copies)
    probe.generators.seed(len(probe.source))
    before = probe.generators.mark()
    parts = probe.keep(lambda index: decoded(split.fixed(index)))
    kept = {index: packer.copy(part) for index, part in parts.items()}
    return probe.generators.mark() == before and all(
        probe.agrees(index, lambda index: split.rest(kept[index])) for index in kept
    )


def _rotation(length: int) -> Iterator[int]:
    """Every index once before any comes again, in strides that cross the whole source."""
    stride = next(n for n in itertools.count(int(length * _GOLDEN)) if math.gcd(n, length) <= 1)
    return itertools.count(0, stride)

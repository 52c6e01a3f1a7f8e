"""Which fix a run's slow loaders get: the strongest that is not refused, fits and gains."""

from collections.abc import Iterator
from dataclasses import replace

from nbgpu._explain import advice, alternatives, thresholds
from nbgpu._explain.choice import (
    KEEPING,
    Choice,
    epochs_in,
    is_read_once,
    is_single_use,
    items_matter,
    shrinking,
    workers_wrong,
)
from nbgpu._explain.costs import Costs
from nbgpu._explain.feed_costs import FeedCosts
from nbgpu._explain.finding import Finding
from nbgpu._explain.gain import lasting_work, payback_epoch, saving
from nbgpu._explain.idle import steady_seconds
from nbgpu._explain.keeping import Pools, size_of
from nbgpu._fixes.choose import Fix, Situation, choose_fix
from nbgpu._record.lines import stages
from nbgpu._record.recording import seconds_in, total_seconds


def prescribe(costs: Costs, feeds: list[FeedCosts], copies: float) -> Finding:
    """One fix for all of `feeds`, in a finding that the caller gives its cause.

    `copies` is the loop's time in copying their batches.
    """
    chooser = _Chooser(costs, feeds, copies, is_hopeful=False)
    if not (chosen := chooser.choose()):
        least_gain = thresholds.WORTHWHILE_GAIN if chooser.found_too_weak else None
        words = alternatives.without_a_fix(chooser.feeds[0], least_gain)
        return Finding("", 0, advice=words + chooser.offers([]))
    chosen = [choice for choice in chosen if choice.has_place] or chosen
    cure = advice.written_out(chosen)
    cure = replace(cure, advice=f"{cure.advice}{chooser.offers(chosen)}")
    if saving(chosen[0]) is None:
        return cure
    saved = chooser.saved([choice for choice in chosen if saving(choice) is not None])
    return replace(
        cure,
        speedup=_gain(saved / costs.seconds),
        _loop_speedup=_gain(saved / steady_seconds(costs.recording)),
        _is_tried=bool(chosen[0].tried),
    )


def worth_trying(costs: Costs, feeds: list[FeedCosts], copies: float) -> list[Choice]:
    """What `prescribe` would choose, if each fix that is yet to be tried turned out well."""
    chosen = _Chooser(costs, feeds, copies, is_hopeful=True).choose() if feeds else []
    return [choice for choice in chosen if choice.fix != "prefetch"]  # it needs the step


def _gain(saved_share: float) -> float:
    return 1 / max(1e-3, 1 - saved_share)


class _Chooser:
    """Chooses by what trials have shown. Of the other fixes it estimates, or hopes the best."""

    def __init__(
        self, costs: Costs, feeds: list[FeedCosts], copies: float, *, is_hopeful: bool
    ) -> None:
        self.feeds, self.found_too_weak = sorted(feeds, key=lambda feed: -feed.seconds), False
        self._costs, self._copies, self._is_hopeful = costs, copies, is_hopeful

    def choose(self) -> list[Choice]:
        """Each feed's fix, if together they are worth the user's while."""
        too_weak = frozenset[str]()
        while chosen := self._choose_all(too_weak):
            surely_saved = self.saved(chosen) - sum(map(self._doubt, chosen))
            if _gain(self._costs.weight(surely_saved)) >= thresholds.WORTHWHILE_GAIN:
                return chosen
            self.found_too_weak, too_weak = True, too_weak | {chosen[0].fix}
        return []

    def saved(self, chosen: list[Choice]) -> float:
        """The seconds that they save, or where that is not known the most that they could."""
        moves_batches = chosen[0].fix == "prefetch" or (
            chosen[0].fix in ("preload", "tune") and self._hides_copies(chosen[0])
        )
        saved = sum(map(self._saving, chosen)) + (self._copies if moves_batches else 0.0)
        return min(saved, self._costs.gpu_idle)

    def offers(self, chosen: list[Choice]) -> str:
        """Words on what may do better than `chosen`, but is for the user to judge."""
        return alternatives.for_a_stream(self.feeds[0]) or self._offer_to_shrink(chosen)

    def _offer_to_shrink(self, chosen: list[Choice]) -> str:
        """Where `shrink=` fits, and gains clearly more than what was `chosen`."""
        choice = shrinking(self.feeds[0])
        if not (choice and choice.tried) or choice.refusal:
            return ""
        room = min(pool.room for pool in Pools(self._costs.recording).of(choice))
        known = [each for each in chosen if saving(each) is not None]
        others = [each for each in known if each.feed is not choice.feed]
        gain = _gain(self.saved([choice, *others]) / self._costs.seconds)
        without = _gain(self.saved(known) / self._costs.seconds) if known else 1.0
        is_better = gain >= thresholds.SHRINKING_GAIN * without and (size_of(choice) or 0) <= room
        return f" {alternatives.with_shrinking(choice, gain)}" if is_better else ""

    def _doubt(self, choice: Choice) -> float:
        """By how much a trial may err in the loader's time that is left."""
        left = max(0.0, choice.feed.seconds - self._saving(choice))
        return thresholds.TRIAL_ERROR * left if choice.tried else 0.0

    def _hides_copies(self, choice: Choice) -> bool:
        if choice.tried:
            return choice.tried.on_gpu
        return not choice.on_dataset

    def _saving(self, choice: Choice) -> float:
        feed = choice.feed
        if choice.fix == "prefetch":  # it hides a fetch behind a step, and makes neither shorter
            return min(feed.seconds, feed.tally.step + feed.causes["transfer"])
        saved = None if self._hopes(choice) else saving(choice)
        return feed.seconds if saved is None else saved

    def _hopes(self, choice: Choice) -> bool:
        return self._is_hopeful and not choice.tried

    def _choose_all(self, ruled_out: frozenset[str]) -> list[Choice]:
        """Each feed's fix, within the room that the costlier feeds have left."""
        pools, chosen = Pools(self._costs.recording), []
        for feed in self.feeds:
            if choice := next(filter(self._pays, self._candidates(feed, pools, ruled_out)), None):
                chosen.append(choice)
                for pool in pools.of(choice) if choice.fix == "preload" else ():
                    pool.room -= self._size(choice) or 0
        return chosen

    def _candidates(
        self, feed: FeedCosts, pools: Pools, ruled_out: frozenset[str]
    ) -> Iterator[Choice]:
        """The fixes that suit a feed, strongest first.

        They go on the loader, unless that is out of reach or lasts one pass.
        """
        note = feed.main
        is_out_of_reach = note.own_iter or is_single_use(feed) or not note.binding
        on_dataset = bool(note.dataset_binding) and is_out_of_reach and items_matter(feed)
        if note.own_iter:  # only `prefetch` leaves a loader as it is, and it needs a place to go
            ruled_out |= {"tune", *([] if on_dataset else ["preload", "cache"])}
            ruled_out |= set() if note.binding else {"prefetch"}
        if is_single_use(feed) and not on_dataset:  # it would read everything for one pass
            ruled_out |= {"preload", "cache"}
        if note.streamed or note.kind == "iterable" or is_read_once(feed):
            ruled_out |= set(KEEPING)

        def choice_of(fix: Fix) -> Choice:
            return Choice(feed, fix, on_dataset and fix in ("preload", "cache"))

        preload = choice_of("preload")
        size, room = self._size(preload), min(pool.room for pool in pools.of(preload))
        if preload.tried and (size or 0) <= room:  # `cache` keeps the same, and is refused alike
            ruled_out |= {"cache"}
        situation = Situation(
            preloaded_bytes=size,
            preload_room=room,
            cached_bytes=self._size(choice_of("cache")),
            cached_function_bytes=self._size(choice_of("cache_function")),
            ram_room=pools.ram.room,
            items_matter=items_matter(feed),
            workers_wrong=workers_wrong(feed) or self._may_gain_from_workers(feed),
            overlap_helps=_overlap_helps(feed, self._copies),
            applied=frozenset(note.fixes),
            ruled_out=ruled_out,
            by_item=note.by_item,
        )
        while fix := choose_fix(situation):
            yield choice_of(fix)
            situation = replace(situation, ruled_out=situation.ruled_out | {fix})

    def _may_gain_from_workers(self, feed: FeedCosts) -> bool:
        """Whether they might gain by sharing the steps' cores, which only a trial can show."""
        note, tune = feed.main, Choice(feed, "tune")
        has_room = note.workers < feed.recording.machine.cores and not note.streamed
        return has_room and note.kind != "iterable" and (self._is_hopeful or bool(tune.tried))

    def _size(self, choice: Choice) -> float | None:
        """What it would keep, or None where keeping that would not help."""
        feed, note = choice.feed, choice.feed.main
        work = total_seconds(site for site in feed.fetch_sites if site.stage != stages.WORKER_WAIT)
        if not choice.tried and lasting_work(feed) > thresholds.MOSTLY * work:
            return None
        if self._hopes(choice):
            return size_of(choice) if choice.fix == "cache" else 0.0
        # With a collate_fn, only the making of items goes: the workers and their handover stay.
        return (
            size_of(choice) if choice.tried or items_matter(feed) or not note.own_collate else None
        )

    def _pays(self, choice: Choice) -> bool:
        if choice.refusal or not choice.tried:
            return not choice.refusal
        latest = max(thresholds.LATEST_PAYBACK, 10 * epochs_in(choice.feed))
        saved = self.saved([choice])
        pays = self._costs.weight(saved) >= thresholds.LOADER_MATTERS and (
            choice.fix != "preload" or payback_epoch([choice]) <= latest
        )
        self.found_too_weak |= not pays
        return pays


def _overlap_helps(feed: FeedCosts, copies: float) -> bool:
    """Whether `prefetch` would help. With workers it hides only receiving and copying."""
    if not feed.recording.on_cuda or feed.main.in_lockstep:
        return False
    handover = min(feed.causes["batch_assembly"], seconds_in(feed.fetch_sites, stages.HANDOVER))
    moving = handover + feed.causes["transfer"] + copies
    return not feed.main.workers or moving > (feed.seconds + copies) / 3

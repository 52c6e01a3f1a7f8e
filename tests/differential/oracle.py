"""Decides whether a fixed loader served the same training as the plain one.

Batches must be bit-equal, but for the liberties that the docs declare. Under a liberty, each
sample's fixed fields must still be those of its id, and its draws as fresh as the plain loader's.
"""

from collections import Counter, defaultdict
from functools import cached_property

from tests.differential import world
from tests.differential.cases import EPOCHS
from tests.differential.samples import DRAWN, FIXED

READ_AHEAD = ("prefetch", "echo")  # they meet a change in mid-epoch late, as workers do
_SHUFFLING = ("shuffle", "replacement", "weighted", "subset")
_ENOUGH = 24  # ids; this many coins all fall as before once in 16 million


def difference(case, plain, fixed):
    """The first difference that no liberty explains, in words, or None."""
    comparison = _Comparison(case, plain, fixed)
    for epoch in range(EPOCHS):
        for check in (comparison.order, comparison.values, comparison.freshness):
            if found := check(epoch):
                return f"epoch {epoch}: {found}"
    return None


class _Comparison:
    def __init__(self, case, plain, fixed):
        self.case, self.plain, self.fixed = case, plain.epochs, fixed.epochs
        self.echoes = case.uses("echo")
        self.is_retuned = (
            case.uses("tune", "speed_up") and plain.worker_settings != fixed.worker_settings
        )
        preloads = case.uses("preload", "speed_up")
        # Persistent workers see a rewritten file, but need a new start to see it preloaded.
        self.restarts_workers = preloads and case.persistent and case.makes("files")
        has_workers = case.workers or case.makes("num_workers")
        is_random = case.draw or case.has_random_steps
        is_private = case.draw.startswith("private") or case.library == "albumentations"
        self.draws_differ = is_random and (
            self.echoes
            or self.is_retuned
            or _may_batch_steps(case)
            or (preloads and is_private and has_workers)
        )

    def order(self, epoch):
        want, got = ([[s["id"] for s in b] for b in run[epoch]] for run in (self.plain, self.fixed))
        passes = world.PASSES if self.echoes else 1
        if not (self.echoes or self._shuffle_may_differ(epoch)):
            return None if want == got else f"order: {_first_unequal(want, got)}"
        sizes = [len(batch) for batch in want] * passes, [len(batch) for batch in got]
        if (len(sizes[0]), sum(sizes[0]), max(sizes[0])) != (
            len(sizes[1]),
            sum(sizes[1]),
            max(sizes[1], default=0),
        ):
            return f"batch sizes: {sizes[0]} became {sizes[1]}"
        want, got = Counter(_joined(want) * passes), Counter(_joined(got))
        if self._shuffle_may_differ(epoch):
            if self.case.sampler in ("replacement", "weighted"):
                return None
            if self.case.drop_last:  # any ids may be left out, but none is served more often
                # Over preloaded data, each of echo's passes is a new shuffle with its own rest.
                fewest = 1 if self.case.uses("preload", "speed_up") else passes
                is_right = fewest <= min(got.values()) and max(got.values()) == passes
                return None if is_right else "ids: some are repeated"
        return None if want == got else f"ids: lacks {[*want - got]}, adds {[*got - want]}"

    def values(self, epoch):
        want, got = _joined(self.plain[epoch]), _joined(self.fixed[epoch])
        may_lag = len(self._version_numbers(epoch)) > 1 and (
            self.case.persistent
            or self.is_retuned
            or self.case.uses(*READ_AHEAD)
            or self._is_compared_in_turn(epoch)
        )
        is_loose = self.draws_differ or self.echoes or may_lag or self.restarts_workers
        if is_loose or self._shuffle_may_differ(epoch):
            same_draws = not (self.draws_differ or self.echoes or self.case.persistent)
            if found := self._content(epoch, got):
                return found
            if not same_draws or self._shuffle_may_differ(epoch):
                return None
            names = ["draw"]
        else:
            names = [*FIXED, *DRAWN, "pixels", "width"]
        for a, b in zip(want, got, strict=True):
            for name in names:
                if a.get(name) != b.get(name):
                    return f"{name} of item {a['id']}: {a.get(name)} became {b.get(name)}"
        return None

    def freshness(self, epoch):
        drawn = DRAWN if self.draws_differ or self.case.persistent else ()
        for name in (*drawn, "hidden"):
            if name not in self.plain[epoch][0][0]:
                continue
            want, got = (_values_by_id(run[epoch], name) for run in (self.plain, self.fixed))
            if self._may_be_constant(epoch, name):
                continue
            if name == "draw" and _variety(want) > 0.9 and _variety(got) < 0.7:
                return "draw: different items share their draws"
            if _is_mixed(want) and len(got) >= _ENOUGH and len(set().union(*got.values())) == 1:
                return f"{name}: frozen, and the same for every item"
            if epoch == 0 or self._may_be_constant(epoch - 1, name):
                continue
            expected = _renewed(_values_by_id(self.plain[epoch - 1], name), want)
            renewed = _renewed(_values_by_id(self.fixed[epoch - 1], name), got)
            if expected is None or renewed is None or expected < 0.25:
                continue
            is_coarse = (
                name in ("crop", "flip", "free") or expected < 0.9
            )  # it may well come out as before
            if renewed <= (0 if is_coarse else expected / 2):
                return f"{name}: frozen, new for {renewed:.0%} of items instead of {expected:.0%}"
        return None

    def _is_compared_in_turn(self, epoch):
        """An edit inside a table or long data in mid-epoch shows when that is next compared."""
        case = self.case
        is_long = case.long or case.size > 100 or case.store == "frame"
        return is_long and any(
            c.midway and c.epoch == epoch and c.kind != "setting" for c in case.changes
        )

    def _shuffle_may_differ(self, epoch):
        """Whether the fix may have drawn otherwise from the shuffle's stream by now."""
        case = self.case
        is_first = epoch == 0 and not any(
            change.kind == "extra iter" and change.epoch == 0 for change in case.changes
        )
        shares_stream = self.draws_differ and not case.generator
        return case.sampler in _SHUFFLING and (
            self.echoes or (not is_first and (self.is_retuned or shares_stream))
        )

    def _content(self, epoch, samples):
        versions = self._versions(epoch)
        constants = {name: [_constant(version, name) for version in versions] for name in DRAWN}
        for sample in samples:
            originals = [version[sample["id"]] for version in versions if sample["id"] in version]
            allowed = {name: [original.get(name) for original in originals] for name in FIXED}
            allowed |= {name: values for name, values in constants.items() if None not in values}
            for name, values in allowed.items():
                if sample.get(name) not in values:
                    wanted = " or ".join(map(str, values))
                    return f"{name} of item {sample['id']}: {wanted} became {sample.get(name)}"
        return None

    def _may_be_constant(self, epoch, name):
        """True of a flip whose p is 0 or 1, say. `_content` checks such a value."""
        return name in DRAWN and any(_constant(v, name) is not None for v in self._versions(epoch))

    def _versions(self, epoch):
        return [self._census[number] for number in self._version_numbers(epoch)]

    def _version_numbers(self, epoch):
        """How many of the changes an item of this epoch may show."""

        def made_before(epoch):
            return sum(c.epoch + c.midway <= epoch for c in self.case.changes)

        numbers = {made_before(epoch), sum(c.epoch <= epoch for c in self.case.changes)}
        # The user's own persistent workers keep the dataset that they began with.
        if self.case.persistent and not self.case.makes("files"):
            numbers.add(made_before(0))
        return sorted(numbers)

    @cached_property
    def _census(self):
        return world.census(self.case)


def _may_batch_steps(case):
    """`prefetch` must be asked to. It and `cache` may batch what follows an unknown step."""
    by_choice = case.batch_augment is not False
    preloads = case.uses("speed_up") or (case.uses("preload") and by_choice)
    return (preloads and case.steps in ("batched", "choices")) or (
        case.has_random_steps
        and by_choice
        and (case.uses("cache(gpu)") or (case.uses("prefetch") and case.batch_augment is not ...))
    )


def _joined(batches):
    return [sample for batch in batches for sample in batch]


def _first_unequal(want, got):
    pairs = (f"{a} became {b}" for a, b in zip(want, got, strict=False) if a != b)
    return next(pairs, f"{len(want)} batches became {len(got)}")


def _constant(version, name):
    values = {sample.get(name) for sample in version.values()}
    return values.pop() if len(values) == 1 else None


def _values_by_id(batches, name):
    values = defaultdict(set)
    for sample in _joined(batches):
        values[sample["id"]].add(sample[name])
    return values


def _variety(values):
    return len(set().union(*values.values())) / len(values)


def _is_mixed(values):
    """Whether the commonest value is far from the only one."""
    counts = Counter(value for some in values.values() for value in some)
    return max(counts.values()) < 0.7 * counts.total()


def _renewed(before, after):
    """The share of ids with other values than before, if enough were served both times."""
    ids = before.keys() & after.keys()
    return sum(before[i] != after[i] for i in ids) / len(ids) if len(ids) >= _ENOUGH else None

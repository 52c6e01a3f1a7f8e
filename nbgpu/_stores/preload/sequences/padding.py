"""Learning what a `collate_fn` does, so that its padded batches can be gathered without it."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType

import numpy as np
import torch

from nbgpu._batches import Structure, flatten, same, unflatten
from nbgpu._items.bytecode import runs_any, uses
from nbgpu._items.changes import Allowance
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.ownership import is_users_function
from nbgpu._items.parts import Internal, Parts, has_attributes
from nbgpu._items.probe import CLOCK, WORKER
from nbgpu._items.replica import Replica
from nbgpu._items.rng import Generators, entropy_watch
from nbgpu._items.source import Collate
from nbgpu._one_off import one_off
from nbgpu._stores.base import Batch
from nbgpu._stores.budget import CPU, budget_on
from nbgpu._stores.preload.sequences.recipes import Selection, recipe_for
from nbgpu._stores.preload.sequences.storage import Sequences
from nbgpu._stores.preload.sequences.trials import trials
from nbgpu._stores.preload.table import Numbers

_EFFECTS = {"next", "open", "print"}
_REMEMBERED = 4  # collate functions, for the loaders that share the data
_USUAL_SIZE = 8  # where a batch sampler decides
_CHECK_SECONDS = 0.002  # that may be saved up


class _Copy(Replica[Collate]):
    """A replica of a collate function.

    A library's collator is copied too: it may make itself a generator on first use.
    """

    def _stateful(self) -> Iterator[object]:
        yield from super()._stateful()
        instances = (part for part in self.parts if not isinstance(part, FunctionType))
        yield from (part for part in instances if callable(part) and has_attributes(part))


class Padding(Internal):
    """A collate function's effect on some sequences, which it does not hold.

    It `is_known` if the function only pads and stacks: gathering gave its very batches in every
    trial, and it drew nothing and kept no state. A failed check, or a change to it, ends that.
    """

    def __init__(
        self, storage: Sequences, collate: Collate, size: int, device: torch.device
    ) -> None:
        self.collate, self.size, self.device, self.is_known = collate, size, device, False
        self._checked_sizes, self._allowance = set[int](), Allowance(_CHECK_SECONDS)
        fingerprint = Fingerprint(hashing=False)
        fingerprint.add(collate)
        if not (fingerprint.may_hide_draws or fingerprint.names & (CLOCK | WORKER | _EFFECTS)):
            # Whatever is wrong with it, the loader will meet when it calls it.
            with suppress(Exception), one_off(), warnings.catch_warnings(action="ignore"):
                self._learn(storage)
                self._upload(storage)
                self.is_known = True
        self.changes = fingerprint.watched()  # only now, as a tokenizer notes that it has warned

    @classmethod
    def of(
        cls, storage: Sequences, collate: Collate, size: int | None, device: torch.device
    ) -> "Padding | None":
        """What is known of this function as it is now. It is learnt again if it has changed."""
        if size == 1:  # there is nothing to pad, and the function is quicker than a gather
            return None
        size, known = size or _USUAL_SIZE, storage.paddings
        found: Padding | None = known.pop((id(collate), size), None)
        if found is None or (found.is_known and found.changes.thorough()):
            found = cls(storage, collate, size, device)
        known[id(collate), size] = found
        if len(known) > _REMEMBERED:
            del known[next(iter(known))]
        return found if found.is_known else None

    def batch(
        self, storage: Sequences, rows: Numbers, placed: torch.Tensor, *, is_first: bool
    ) -> Batch:
        """Compares the first of an epoch, each new size and some others with the function's own."""
        is_new = len(rows) not in self._checked_sizes
        if self.is_known and (is_first or is_new or self._allowance.is_left()):
            with self._allowance.spending():
                self.is_known = self._agrees(Selection(storage, rows))
            self._checked_sizes.add(len(rows))
        if self.is_known and len(rows):
            return self._gathered(Selection(storage, rows, placed))
        return self.collate([*map(storage.item, rows.tolist())])

    def _gathered(self, selection: Selection) -> Batch:
        return unflatten(self._structure, iter([recipe(selection) for recipe in self._recipes]))

    def _learn(self, storage: Sequences) -> None:
        self._copy = _Copy(self.collate, with_logs=True)
        self._generators = Generators(self._copy.to_copies.values())
        parts = self._copy.parts
        if parts.holds_open_files() or any(isinstance(part, torch.nn.Module) for part in parts):
            raise _DoesMore
        with entropy_watch() as hidden:
            self._own(Selection(storage, np.zeros(1, np.int64)))
        if hidden:
            raise _DoesMore
        selections = [*trials(storage, self.size)]
        batches = [*map(self._own, selections)]
        self._structure = _shared(*(flatten(batch)[1] for batch in batches[:3]))
        fields, structures = zip(*(flatten(each, self._structure) for each in batches), strict=True)
        self._recipes = [recipe_for(selections, field) for field in zip(*fields, strict=True)]
        if {*structures} != {self._structure} or not self._agrees(selections[0]):
            raise _DoesMore
        if runs_any(parts, "_IF_"):
            # A condition may single out any item, as by its length or its last token.
            for start in range(0, len(storage), self.size):
                rows = np.arange(start, min(start + self.size, len(storage)))
                if not self._agrees(Selection(storage, rows)):
                    raise _DoesMore
        self._checked_sizes = {len(selection.rows) for selection in selections}

    def _upload(self, storage: Sequences) -> None:
        """Copies what batches are made of to the device, or stays on the host if it has no room."""
        arrays = {id(a): a for c in storage.columns for a in (c.values, c.offsets)}
        wanted = {key for key, _ in storage.uploads if (key, self.device) not in storage.uploads}
        if sum(arrays[key].nbytes for key in wanted) > budget_on(self.device).room:
            self.device = CPU
        rows = np.zeros(1, np.int64)
        self._gathered(Selection(storage, rows, torch.from_numpy(rows).to(self.device)))

    def _own(self, selection: Selection) -> Batch:
        """The function's batch, made without a trace."""
        items = [*map(selection.storage.item, selection.rows.tolist())]
        with self._generators.preserved():
            before, batch = self._generators.mark(), self._copy.root(items)
            if self._generators.mark() != before or any(self._copy.modified()):
                raise _DoesMore
        return batch

    def _agrees(self, selection: Selection) -> bool:
        with suppress(Exception), one_off():
            return _same(self._gathered(selection), self._own(selection))
        return False


def sets_anything(worker_init: object) -> bool:
    """Whether it may change what a collate function does in a worker."""
    functions = filter(is_users_function, Parts(worker_init))
    return any(uses(function.__code__).writes for function in functions)


class _DoesMore(Exception):
    """The function does more than pad and stack."""


def _same(ours: Batch, theirs: Batch) -> bool:
    """Whether two batches are equal, with their containers' attributes."""
    return same(*([batch, getattr(batch, "__dict__", None)] for batch in (ours, theirs)))


def _shared(first: Structure, *others: Structure) -> Structure:
    """The containers that batches of all sizes have. A list with an entry per item is a field."""
    nodes = [node for node in (first, *others) if node is not None]
    if first is None or len(nodes) <= len(others) or len({len(n.children) for n in nodes}) > 1:
        return None
    return first._replace(children=tuple(map(_shared, *(node.children for node in nodes))))

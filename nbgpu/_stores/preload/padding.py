"""Learning what a `collate_fn` does, so that its padded batches can be gathered without it."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
import torch

from nbgpu._batches import Structure, flatten, same, unflatten
from nbgpu._items.bytecode import is_users_function, uses
from nbgpu._items.changes import Allowance
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.parts import Internal, Parts, has_attributes
from nbgpu._items.probe import CLOCK, WORKER
from nbgpu._items.replica import Replica
from nbgpu._items.rng import Generators, entropy_watch
from nbgpu._items.source import Collate
from nbgpu._one_off import one_off
from nbgpu._stores.base import Batch
from nbgpu._stores.budget import CPU, budget_on
from nbgpu._stores.preload.padded_fields import Picked, Recipe, recipes
from nbgpu._stores.preload.sequences import Sequences, Strand, Values
from nbgpu._stores.preload.table import Numbers

_EFFECTS = {"next", "open", "print"}
_REMEMBERED = 4  # collate functions, for the loaders that share the data
_USUAL_SIZE = 8  # where a batch sampler decides
_LENGTHS = 16  # of those that occur, so many are tried
_MOST_VALUES, _MOST_ITEMS, _CHUNK = 2**18, 2048, 2**22
_CHECK_SECONDS = 0.002  # that may be saved up


class _Copy(Replica[Collate]):
    """A library's collator is copied too: it may make itself a generator on first use."""

    def _stateful(self) -> Iterator[object]:
        yield from super()._stateful()
        instances = (part for part in self.parts if not isinstance(part, FunctionType))
        yield from (part for part in instances if callable(part) and has_attributes(part))


class Padding(Internal):
    """A collate function's effect on some ragged storage, which it does not hold.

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
                self._settle(storage)
                self.is_known = True
        self.changes = fingerprint.watched()  # only now, as a tokenizer notes that it has warned

    @classmethod
    def of(
        cls, storage: Sequences, collate: Collate, size: int | None, device: torch.device
    ) -> "Padding | None":
        """What is known of this function as it is now. It is learnt again if it has changed."""
        size, known = size or _USUAL_SIZE, storage.paddings
        found: Padding | None = next((p for p in known if p._is_for(collate, size)), None)
        if found is None or (found.is_known and found.changes.thorough()):
            others = [padding for padding in known if padding is not found]
            found = cls(storage, collate, size, device)
            known[:] = [found, *others][:_REMEMBERED]
        return found if found.is_known else None

    def batch(
        self, storage: Sequences, rows: Numbers, placed: torch.Tensor, *, is_first: bool
    ) -> Batch:
        """Compares the first of an epoch, each new size and some others with the function's own."""
        is_new = len(rows) not in self._checked_sizes
        if self.is_known and (is_first or is_new or self._allowance.is_left()):
            with self._allowance.spending():
                self.is_known = self._agrees(_on_host(storage, rows))
            self._checked_sizes.add(len(rows))
        if self.is_known and len(rows):
            return self._gathered(Picked(storage, rows, placed))
        return self.collate([*map(storage.item, rows.tolist())])

    def _is_for(self, collate: Collate, size: int) -> bool:
        return self.collate is collate and self.size == size

    def _gathered(self, picked: Picked) -> Batch:
        return unflatten(self._structure, iter([recipe(picked) for recipe in self._recipes]))

    def _learn(self, storage: Sequences) -> None:
        self._copy = _Copy(self.collate, with_logs=True)
        self._generators = Generators(self._copy.to_copies.values())
        parts = self._copy.parts
        if parts.holds_open_files() or any(isinstance(part, torch.nn.Module) for part in parts):
            raise _Unlike
        trials = _trials(storage, self.size)
        with entropy_watch() as hidden:
            self._own(first := next(trials))
        picks = [first, *([] if hidden else trials)]
        batches = [*map(self._own, picks)]
        self._structure = _shared(*(flatten(batch, like=True)[1] for batch in batches[:3]))
        if self.size == 1:  # no other size shows which lists have an entry for each item
            self._structure = _less_single_lists(self._structure)
        fields = zip(*(flatten(batch, self._structure)[0] for batch in batches), strict=True)
        self._recipes = [_recipe_for([*zip(picks, field, strict=True)]) for field in fields]
        if hidden or not _same(self._gathered(first), batches[0]):
            raise _Unlike
        if any(flatten(batch, self._structure)[1] != self._structure for batch in batches):
            raise _Unlike
        self._checked_sizes = {len(picked.rows) for picked in picks}

    def _settle(self, storage: Sequences) -> None:
        """Copies what batches are made of to the device, or stays on the host if it has no room."""
        arrays = {id(a): a for s in storage.strands for a in (s.values, s.offsets)}
        wanted = {key for key, _ in storage.uploads if (key, self.device) not in storage.uploads}
        if sum(arrays[key].nbytes for key in wanted) > budget_on(self.device).room:
            self.device = CPU
        rows = np.zeros(1, np.int64)
        self._gathered(Picked(storage, rows, torch.from_numpy(rows).to(self.device)))

    def _own(self, picked: Picked) -> Batch:
        """The function's batch, made without a trace."""
        items = [*map(picked.storage.item, picked.rows.tolist())]
        with self._generators.preserved():
            before, batch = self._generators.mark(), self._copy.root(items)
            if self._generators.mark() != before or any(self._copy.modified()):
                raise _Unlike
        return batch

    def _agrees(self, picked: Picked) -> bool:
        with suppress(Exception), one_off():
            return _same(self._gathered(picked), self._own(picked))
        return False


def sets_anything(worker_init: object) -> bool:
    """Whether it may change what a collate function does in a worker."""
    functions = filter(is_users_function, Parts(worker_init))
    return any(uses(function.__code__).writes for function in functions)


class _Unlike(Exception):
    """The function does more than pad and stack."""


def _recipe_for(examples: list[tuple[Picked, Any]]) -> Recipe:
    for recipe in recipes(examples):
        with suppress(RuntimeError):  # a value does not fit the dtype
            if all(same(recipe(picked), field) for picked, field in examples):
                return recipe
    raise _Unlike


def _same(ours: Batch, theirs: Batch) -> bool:
    """A container's attributes count too."""
    return same(*([batch, getattr(batch, "__dict__", None)] for batch in (ours, theirs)))


def _shared(first: Structure, *others: Structure) -> Structure:
    """The containers that batches of all sizes have. A list with an entry per item is a field."""
    nodes = [node for node in (first, *others) if node is not None]
    if first is None or len(nodes) <= len(others) or len({len(n.children) for n in nodes}) > 1:
        return None
    return first._replace(children=tuple(map(_shared, *(node.children for node in nodes))))


def _less_single_lists(node: Structure) -> Structure:
    if node is None or (node.keys is None and len(node.children) == 1):
        return None
    return node._replace(children=tuple(map(_less_single_lists, node.children)))


def _on_host(storage: Sequences, rows: Numbers) -> Picked:
    return Picked(storage, rows, torch.from_numpy(rows))


def _trials(storage: Sequences, size: int) -> Iterator[Picked]:
    """Batches of several sizes, of the extreme rows, of many lengths, and of every value."""
    draw, count = np.random.default_rng(0), len(storage)
    for rows in (size, 1, max(1, size // 2)):
        yield _on_host(storage, draw.integers(count, size=rows))
    measures = {id(s.offsets): s.offsets for s in storage.strands if s.form.dtype is not None}
    lengths = [each for each in map(np.diff, measures.values()) if each.min() < each.max()]
    # Two fields may have the same length in all but a few rows.
    keys = [*lengths, *(a - b for a, b in itertools.combinations(lengths, 2))]
    for key in keys:
        yield _on_host(storage, np.array([key.argmin(), key.argmax(), key.argmin()])[-size:])
    for each in lengths:
        rows_by_length = np.unique(each, return_index=True)[1]
        yield from (_on_host(storage, row[None]) for row in _thinned(rows_by_length, _LENGTHS))
    made_up = _with_every_value(storage, int(np.argmax(sum(lengths))), draw)
    for start in range(0, len(made_up), size):
        yield _on_host(made_up, np.arange(start, start + size) % len(made_up))


def _with_every_value(storage: Sequences, row: int, draw: np.random.Generator) -> Sequences:
    """Items as long as this one that hold each value of each field: a rare token may be special."""
    numeric = {s: _distinct(s) for s in storage.strands if s.form.dtype is not None}
    needed = (-(-len(values) // max(1, len(s.cut(row)))) for s, values in numeric.items())
    count, strands = min(max(needed), _MOST_ITEMS), []
    for strand in storage.strands:
        values, length = strand.cut(row), len(strand.cut(row))
        if strand in numeric:
            values = draw.permutation(_thinned(numeric[strand], max(1, count * length)))
        offsets = np.arange(count + 1) * length
        strands.append(Strand(strand.form, np.resize(values, 1 + offsets[-1]), offsets))
    return storage.like(strands)


def _distinct(strand: Strand) -> Values:
    found = strand.values[:1]
    for start in () if strand.is_constant else range(0, len(strand.values), _CHUNK):
        values = np.sort(np.concatenate([found, strand.values[start : start + _CHUNK]]))
        found = _thinned(values[np.append(True, values[1:] != values[:-1])], _MOST_VALUES)
    return found if found.dtype.kind != "f" else _thinned(found, _LENGTHS)


def _thinned(values: Values, most: int) -> Values:
    """At most so many, evenly spread, with the first and the last."""
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(np.int64)]

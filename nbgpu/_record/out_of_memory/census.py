"""Divides torch's part of a full card among the things that hold it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from nbgpu._machine.host import shell
from nbgpu._machine.memory import CardMemory
from nbgpu._record.out_of_memory import tensors
from nbgpu._record.out_of_memory.piles import piles_in, piles_of
from nbgpu._record.out_of_memory.scopes import Scope, with_their_needs
from nbgpu._record.out_of_memory.tensors import ACTIVATIONS, DATA, OUR_DATA, Blocks, Search, is_a
from nbgpu._user_code.holders import attributes, user_frames
from nbgpu._user_code.source import file_label, is_users_file, text_at

LEFTOVERS = "leftovers"
PILE, VARIABLE, OUTPUT, ERROR, GARBAGE = "pile", "variable", "output", "error", "garbage"

_MODEL = (tensors.WEIGHTS, tensors.GRADIENTS, tensors.OPTIMIZER)
_WORTH_NAMING = 0.01  # of the card


@dataclass
class Leftover:
    """Memory that the failed code does not need, by what holds it. Two may overlap."""

    kind: str
    name: str
    nbytes: int
    where: str | None = None  # the line that adds to a pile
    source: str | None = None


class Census:
    """Gives each storage to the failed code if that can reach it, and otherwise to the leftovers.

    `lines` has the traceback's frames, outermost first. What no search finds was a temporary of
    the step's, and counts as activations.
    """

    def __init__(self, memory: CardMemory, lines: dict[FrameType, int]) -> None:
        self.memory, self.search, self._frames = memory, Search(memory.device), list(lines)
        lines = {frame: frame.f_lineno for frame in user_frames()} | lines
        users = [frame for frame in lines if is_users_file(frame.f_code.co_filename)]
        scopes = [Scope(frame, lines[frame]) for frame in users]
        # From a model's call inwards, whatever a variable holds is part of the step.
        calls = [i for i, frame in enumerate(self._frames) if _runs(frame, "Module._call_impl")]
        self._in_model = self._frames[calls[0] :] if calls else []
        self.scopes = [scope for scope in scopes if scope.frame not in self._in_model]
        outermost = users[0].f_globals if users else {}
        self.globals: dict[str, object] = dict(shell().user_ns if shell() else outermost)
        names = {name for scope in scopes for name in scope.needed_globals}
        self.needed = with_their_needs(names, self.globals)

        self._roots = [each for each in self._running_values() if not is_a(each, BaseException)]
        piles = [pile for scope in self.scopes for pile in piles_in(scope)]
        self.piles = {id(p.value): p for p in [*piles_of(self._roots, self.globals), *piles]}
        self._in_use = self.search.blocks(self._roots, (p.value for p in self.piles.values()))
        self._left: Blocks = {}
        self._unfinished_list = 0
        self.holders = sorted(self._find_holders(), key=lambda holder: -holder.nbytes)

    def parts(self) -> dict[str, int]:
        """Sizes that add up to what torch had allocated."""
        sizes = Counter({LEFTOVERS: _size(self._left) + self._unfinished_list})
        standing = self.search.blocks(self._standing_data())
        for address, (nbytes, role) in self._in_use.items():
            if role in (ACTIVATIONS, DATA):
                role = DATA if standing.get(address) == (nbytes, DATA) else ACTIVATIONS
            sizes[role] += nbytes
        by_lightning = any(_runs(frame, "_call_and_handle_interrupt") for frame in self._frames)
        if by_lightning and not sizes[tensors.WEIGHTS]:  # it has moved the model off the card
            for nbytes, role in Search(torch.device("cpu")).blocks(self._roots).values():
                sizes[role] += nbytes if role in _MODEL else 0
        parts, rest = {}, self.memory.allocated
        for role in (LEFTOVERS, OUR_DATA, DATA, *_MODEL):
            parts[role] = min(sizes[role], rest)
            rest -= parts[role]
        return parts | {ACTIVATIONS: rest}

    def evaluates_with_gradients(self) -> bool:
        """Whether the failed call was of a model in eval mode, and was building a graph."""
        model = self._in_model[0].f_locals.get("self") if self._in_model else None
        is_evaluating = attributes(model).get("training") is False
        return is_evaluating and ACTIVATIONS in self.search.roles(self._in_model)

    def _running_values(self) -> Iterator[object]:
        """What the failed code was working with."""
        yield from (self.globals[name] for name in self.needed)
        for scope in self.scopes:
            yield from (value for name, value in scope.variables.items() if name in scope.needed)
        outer = {scope.frame for scope in self.scopes}
        yield from (frame for frame in self._frames if frame not in outer)

    def _standing_data(self) -> Iterator[object]:
        """What the user put on the card before the loop, such as `X = X.cuda()`."""
        kinds = torch.Tensor, tuple, list, dict, Dataset, DataLoader
        for scope in self.scopes:
            names = self.needed if scope.is_module else scope.needed
            for name in (names - scope.of_the_step) & scope.variables.keys():
                if is_a(value := scope.variables[name], kinds) and id(value) not in self.piles:
                    yield value

    def _find_holders(self) -> Iterator[Leftover]:
        for pile in self.piles.values():
            if nbytes := self._add_leftovers([pile.value]):
                yield Leftover(PILE, pile.name, nbytes, *_place(pile.file, pile.line))
        # The error has freed a list that was still being built.
        building = [scope for scope in self.scopes if scope.builds_a_list]
        if building and self.memory.freed > self.memory.allocated / 2:
            self._unfinished_list, scope = self.memory.freed, building[-1]
            place = _place(scope.frame.f_code.co_filename, scope.line)
            yield Leftover(PILE, "a list", self.memory.freed, *place)
        for name, value in self._idle_variables():
            if id(value) not in self.piles and (nbytes := self._add_leftovers([value])):
                yield Leftover(OUTPUT if re.fullmatch(r"_\d+", name) else VARIABLE, name, nbytes)
        # The collector's list also has the frames and the models that no variable names.
        strays = tensors.instances_of(FrameType, nn.Module)
        frames = [each for each in strays if type(each) is FrameType and each not in self._frames]
        others = [each for each in strays if type(each) is not FrameType]
        for kind, roots in ((ERROR, frames), (GARBAGE, others)):
            if nbytes := self._add_leftovers(roots, known=self._left):
                yield Leftover(kind, "", nbytes)

    def _idle_variables(self) -> Iterator[tuple[str, object]]:
        for name, value in self.globals.items():
            is_history = name in ("Out", "_oh", "_", "__", "___") and shell()  # `_5` has these too
            if name not in self.needed and not is_history:
                yield name, value
        for scope in self.scopes:
            if not scope.is_module:
                yield from (each for each in scope.variables.items() if each[0] not in scope.needed)

    def _add_leftovers(self, roots: Iterable[object], known: Iterable[int] = ()) -> int:
        """Adds what `roots` hold beyond the `known`, and gives its size if that is worth naming."""
        found = self.search.blocks(roots, without=self._frames)
        held = {at: found[at] for at in found.keys() - self._in_use.keys() - {*known}}
        self._left |= held
        return _size(held) if _size(held) >= _WORTH_NAMING * self.memory.total else 0


def _size(blocks: Blocks) -> int:
    return sum(block.nbytes for block in blocks.values())


def _runs(frame: FrameType, function: str) -> bool:
    return frame.f_code.co_qualname == function


def _place(file: str, line: int) -> tuple[str, str | None]:
    return f"{file_label(file)}, line {line}", text_at(file, line)

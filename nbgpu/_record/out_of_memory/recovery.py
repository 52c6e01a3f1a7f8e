"""Finds what a notebook has to let go of, besides the error, to get its card back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import nn

from nbgpu._record.out_of_memory.census import OUTPUT, PILE, VARIABLE, Census
from nbgpu._record.out_of_memory.piles import CONTAINERS
from nbgpu._record.out_of_memory.scopes import with_their_needs
from nbgpu._record.out_of_memory.tensors import ACTIVATIONS, DATA, GRADIENTS, has_graph, is_a
from nbgpu._user_code.holders import attributes, is_public
from nbgpu._user_code.source import assigned_in

_WORTH_LOSING = 0.1  # of the card: variables that hold less together are left to the user
_MAX_MEMBERS = 200


@dataclass
class Recovery:
    """What a notebook should clear to free its card, as expressions in its globals."""

    variables: list[str] = field(default_factory=list)  # that hold leftovers
    containers: list[str] = field(default_factory=list)  # likewise, which a hook may still add to
    outputs: list[str] = field(default_factory=list)  # likewise, such as `_5`
    spent: list[str] = field(default_factory=list)  # the failed step's batch and results
    sums: list[str] = field(default_factory=list)  # that keep graphs
    models: list[str] = field(default_factory=list)  # that have gradients


def plan_recovery(census: Census) -> Recovery:
    cells = [scope for scope in census.scopes if scope.is_module]
    # Running the cell again needs all that it uses and does not assign.
    inputs = with_their_needs({name for cell in cells for name in cell.used}, census.globals)
    inputs -= assigned_in(cell.tree for cell in cells)
    of_the_step = {name for cell in cells for name in cell.of_the_step}
    recovery = Recovery(outputs=[each.name for each in census.holders if each.kind == OUTPUT])
    idle = [each for each in census.holders if each.kind == VARIABLE]
    if sum(each.nbytes for each in idle) >= _WORTH_LOSING * census.memory.total:
        for name in (each.name for each in idle if each.name in census.globals.keys() - inputs):
            is_container = type(census.globals[name]) in CONTAINERS
            (recovery.containers if is_container else recovery.variables).append(name)
    values = dict(_named_values(census))
    paths = {id(value): path for path, value in reversed(values.items())}  # the shortest of each
    large = {each.name for each in census.holders if each.kind == PILE}
    for pile in census.piles.values():
        if pile.name in large and (root := paths.get(id(pile.root))):
            if has_graph(pile.value):
                recovery.sums.append(pile.path_from(root))
            elif type(pile.value) in CONTAINERS:
                recovery.containers.append(pile.path_from(root))
    for path, value in values.items():
        if is_a(value, nn.Module):
            if paths[id(value)] == path and GRADIENTS in census.search.roles([value]):
                recovery.models.append(path)
        elif id(value) not in census.piles and _is_spent(census, path, value, of_the_step):
            recovery.spent.append(path)
    return recovery


def _is_spent(census: Census, path: str, value: object, of_the_step: set[str]) -> bool:
    """Whether it is a loop's batch or result on the card, or an attribute that keeps a graph."""
    if path in of_the_step and is_a(value, (torch.Tensor, tuple, list, Mapping)):
        return bool(census.search.roles([value]) & {ACTIVATIONS, DATA})
    return "." in path and has_graph(value)


def _named_values(census: Census) -> Iterator[tuple[str, object]]:
    """The globals that the failed code needs, and then their attributes, such as `learn.pred`."""
    needed = {name: value for name, value in census.globals.items() if name in census.needed}
    yield from needed.items()
    for name, owner in needed.items():
        # A module's tensor may be a weight that it computes, as under `weight_norm`.
        if not is_a(owner, (nn.Module, dict)):
            members = islice(attributes(owner).items(), _MAX_MEMBERS)
            yield from ((f"{name}.{key}", member) for key, member in members if is_public(key))

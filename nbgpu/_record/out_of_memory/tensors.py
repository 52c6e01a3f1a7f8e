"""Finds the tensors that an object keeps alive, without running any of its code."""

import functools
import gc
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from nbgpu._user_code.holders import attributes

WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimizer state"
ACTIVATIONS, OUR_DATA, DATA = "activations", "nbgpu's data", "your data"
_ROLES = (WEIGHTS, GRADIENTS, OPTIMIZER, OUR_DATA, ACTIVATIONS, DATA)  # the surest first

_LONG = 2000  # members, beyond which a container is searched only if a sample holds tensors
_SAMPLE = 50
_SECONDS = 3.0  # of work, for all searches together
_DEAD_ENDS = (str, bytes, int, float, type(None), ModuleType, CodeType)
_HOSTS = ("IPython", "ipykernel", "logging", "asyncio", "threading", "_pytest")  # these reach all
_TENSOR: Any = torch._C.TensorBase  # whose descriptors no subclass overrides


class Block(NamedTuple):
    """One storage: its size, and what it is to the object that has it."""

    nbytes: int
    role: str


Blocks = dict[int, Block]  # by address


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance`, without asking a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def has_graph(value: object) -> bool:
    """Whether it is a tensor that keeps autograd's graph alive."""
    return is_a(value, torch.Tensor) and not _TENSOR.is_leaf.__get__(value)


def _is_optimizer(kind: type) -> bool:
    return any(base.__name__ == "Optimizer" for base in kind.__mro__)  # torch's or fastai's


def _is_ours(kind: type) -> bool:
    return _package_of(kind) == "nbgpu"


def _package_of(kind: type) -> str:
    return str(vars(kind).get("__module__", "builtins")).partition(".")[0]


def instances_of(*kinds: type) -> list[object]:
    """The optimizers, nbgpu's objects and those of these `kinds`, even if they are garbage."""
    everything = gc.get_objects()
    found = set(map(type, everything))
    wanted = {k for k in found if issubclass(k, kinds) or _is_optimizer(k) or _is_ours(k)}
    return [each for each in everything if type(each) in wanted]


class Search:
    """Follows references as the garbage collector does, and autograd's graphs too."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._deadline = time.thread_time() + _SECONDS

    def blocks(self, roots: Iterable[object], without: Iterable[object] = ()) -> Blocks:
        """The storages on the device that `roots` hold, other than through those in `without`."""
        found: Blocks = {}
        with torch._C.DisableTorchFunction():
            self._walk([(root, DATA) for root in roots], {id(x): x for x in without}, found)
        return found

    def roles(self, roots: Iterable[object]) -> set[str]:
        return {block.role for block in self.blocks(roots).values()}

    def _walk(self, todo: list[tuple[object, str]], seen: dict[int, object], found: Blocks) -> None:
        while todo and time.thread_time() < self._deadline:
            value, role = todo.pop()
            if is_a(value, _DEAD_ENDS):
                continue
            if is_a(value, torch.Tensor):
                self._add(value, role, found)
            if id(value) in seen:
                continue
            seen[id(value)] = value  # which keeps a graph node's id from being used again
            if self._may_hold_tensors(value):
                todo += _members(value, role)

    def _may_hold_tensors(self, value: Any) -> bool:
        """Whether to search it: not if it is a long container whose sample has no tensors."""
        if type(value) not in (list, tuple, dict, set, deque, defaultdict) or len(value) < _LONG:
            return True
        members = value.values() if isinstance(value, dict) else value
        sample = islice(members, 0, None, len(value) // _SAMPLE)
        found: Blocks = {}
        self._walk([(each, DATA) for each in sample], {id(value): value}, found)
        return bool(found)

    def _add(self, tensor: Any, role: str, found: Blocks) -> None:
        if _TENSOR.device.__get__(tensor) != self._device:
            return
        if has_graph(tensor):
            role = ACTIVATIONS
        elif is_a(tensor, nn.Parameter):
            role = WEIGHTS
        with suppress(RuntimeError):  # sparse tensors and wrappers have no storage
            storage = _TENSOR.untyped_storage(tensor)
            # One that is met twice, as a weight is in a graph, keeps its surest role.
            known = found.get(address := storage.data_ptr())
            if not known or _ROLES.index(role) < _ROLES.index(known.role):
                found[address] = Block(storage.nbytes(), role)


def _members(value: Any, role: str) -> Iterator[tuple[object, str]]:
    """What an object refers to, each with the role of any tensor there. Containers pass it on."""
    kind: Any = type(value)
    if issubclass(kind, torch.Tensor):
        with suppress(RuntimeError):  # a view whose base was changed in place
            if has_graph(value):
                yield _TENSOR.grad_fn.__get__(value), ACTIVATIONS
            else:
                yield _TENSOR.grad.__get__(value), GRADIENTS
    elif (saved := _saved_by(kind)) is not None:
        yield from ((member, ACTIVATIONS) for member in _in_node(value, saved))
    elif kind is FunctionType:
        yield from ((member, DATA) for member in (value.__closure__, value.__defaults__))
    elif issubclass(kind, type):
        if _package_of(value) == "__main__":  # such as `class CFG`
            yield from ((member, DATA) for member in vars(value).values())
    elif _package_of(kind) not in _HOSTS and not (kind is dict and "__builtins__" in value):
        if issubclass(kind, nn.Module):
            role = WEIGHTS
        elif _is_ours(kind):
            role = OUR_DATA
        elif _package_of(kind) not in ("builtins", "collections"):
            role = DATA
        for member in gc.get_referents(value):
            if member is not kind and not (kind is FrameType and member is value.f_back):
                yield member, role
        if _is_optimizer(kind):  # last, so that it is searched first
            yield attributes(value).get("state"), OPTIMIZER


@functools.lru_cache(maxsize=1024)
def _saved_by(kind: type) -> tuple[str, ...] | None:
    """The attributes in which a kind of graph node saves tensors; None if it is no node."""
    names = [name for base in kind.__mro__ for name in vars(base)]
    is_node = "next_functions" in names and "_register_hook_dict" in names
    return tuple(name for name in names if name.startswith("_raw_saved_")) if is_node else None


def _in_node(node: Any, saved: tuple[str, ...]) -> Iterator[object]:
    """What a node of autograd's graph holds.

    Saved tensors are read raw: unpacking one would run its hooks, and recompute a checkpoint.
    """
    yield from (parent for parent, _ in node.next_functions)
    yield getattr(node, "variable", None)
    for name in saved:
        with suppress(RuntimeError):  # a backward pass has freed it
            raw = getattr(node, name)
            for each in raw if isinstance(raw, tuple) else [raw]:
                yield getattr(each, "data", None)  # which older releases of torch lack

"""Tells whether two workers of an IterableDataset yield the same samples."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

import torch

from nbgpu._batches import arrays_in, as_tensor, is_dense
from nbgpu._items.probe import WORKER
from nbgpu._user_code.source import is_users_file

_PROBED_ROWS, _PROBED_VALUES = 64, 64
_ALIKE = 0.2  # the distance between two copies of a sample, over that between two samples
_MAX_OBJECTS = 300


def probe(batch: object) -> list[torch.Tensor]:
    """Some values from each row of a batch's tensors. Reading those on a GPU would wait for it."""
    fields = (t for t in map(as_tensor, filter(is_dense, arrays_in(batch))) if t.is_cpu and t.ndim)
    tables = (each[:_PROBED_ROWS] for each in fields if each.numel() and not each.is_complex())
    tables = (each.reshape(len(each), -1) for each in tables)
    return [t[:, :: t.shape[1] // _PROBED_VALUES + 1].to(torch.float64, copy=True) for t in tables]


def is_repeat(first: list[torch.Tensor], second: list[torch.Tensor], may_shard: bool) -> bool:
    """Whether two workers' first batches hold the same samples.

    Augmentation leaves a field such as the label alike. So can sharding sorted data, and a
    stream that `may_shard` is therefore suspected only if nothing differs.
    """
    pairs = [(a, b) for a, b in zip(first, second, strict=False) if a.shape == b.shape]
    if pairs and len(pairs) == len(first) and all(torch.equal(a, b) for a, b in pairs):
        return any(len(a.unique()) > 1 for a, _ in pairs)  # constant data proves nothing
    return not may_shard and any(
        (a - b).abs().sum() < _ALIKE * (a - a.roll(1, 0)).abs().sum() for a, b in pairs
    )


def may_shard(dataset: object) -> bool:
    """Whether the code that a stream reaches asks which worker runs it."""
    queue, seen = [dataset], {id(dataset)}
    for value in queue:
        if isinstance(value, CodeType) and WORKER.intersection(value.co_names):
            return True
        for part in _parts(value):
            if id(part) not in seen and len(queue) < _MAX_OBJECTS:
                seen.add(id(part))
                queue.append(part)
    return len(queue) >= _MAX_OBJECTS


def _parts(value: object) -> Iterator[object]:
    """The code and the objects that a value leads to. Only the user's globals are followed."""
    if isinstance(value, CodeType):
        yield from (each for each in value.co_consts if isinstance(each, CodeType))
    elif isinstance(value, FunctionType):
        code = value.__code__
        yield code
        if is_users_file(code.co_filename):
            variables = inspect.getclosurevars(value)
            for each in (*variables.globals.values(), *variables.nonlocals.values()):
                if isinstance(each, ModuleType):
                    yield from filter(callable, map(vars(each).get, code.co_names))
                elif not isinstance(each, type) or hasattr(each, "__iter__"):
                    yield each
    elif isinstance(value, type):
        for base in value.__mro__:
            if base.__module__ not in ("builtins", "typing", "torch.utils.data.dataset"):
                yield from (getattr(each, "__func__", each) for each in vars(base).values())
    elif isinstance(value, list | tuple):
        yield from value[:1]
    elif hasattr(type(value), "__iter__") and not hasattr(type(value), "shape"):
        yield type(value)
        yield from getattr(value, "__dict__", {}).values()

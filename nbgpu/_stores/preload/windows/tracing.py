"""Finding what every item is cut from, by reading a few with a stand-in for the index."""

import builtins
import warnings
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from nbgpu._batches import Structure, flatten
from nbgpu._errors import NbgpuError
from nbgpu._items.ownership import is_users_function
from nbgpu._items.parts import Parts
from nbgpu._items.probe import Probe
from nbgpu._items.replica import Replica
from nbgpu._items.rng import is_generator
from nbgpu._items.source import Source
from nbgpu._stores.preload.table import Numbers
from nbgpu._stores.preload.windows.cuts import Cut, dtype_of
from nbgpu._stores.preload.windows.rules import CASTS, Branch, real
from nbgpu._stores.preload.windows.traced import Held, Traced, index_of, is_data

_FIRST_TRIES = 3  # branches with no window, after which the source is taken to have none


class Trace(NamedTuple):
    """Rows that are read alike, and for each field its cut, or None if it has to be read.

    Unless it `is_proved`, the cuts are a guess, to be compared with each of these items.
    """

    rows: Numbers
    cuts: list[Cut | None]
    is_proved: bool


def traces_of(probe: Probe, structure: Structure, fields: int, most: int) -> list[Trace]:
    """Up to `most` traces that cover every row. None, for items that are random or no windows."""
    source, length = _Followed(probe.copy).root, len(probe.source)
    waiting, traces, has_windows = [np.arange(length)], list[Trace](), False
    with warnings.catch_warnings(action="ignore"):
        before = probe.generators.mark()
        while waiting:
            rows = waiting.pop()
            branch = Branch(len(rows))
            leaves = _leaves(probe, source, index_of(rows, branch), structure)
            cuts = [_cut_of(leaf, branch) for leaf in leaves or [None] * fields]
            traces.append(Trace(rows[branch.kept], cuts, branch.is_proved and all(cuts)))
            waiting += sorted((rows[group] for group in branch.others), key=len)
            has_windows |= any(
                cut and isinstance(leaf, Traced) and cut.offsets.size > 1 and cut.overlaps
                for leaf, cut in zip(leaves, cuts, strict=False)
            )
            is_in_vain = len(traces) >= _FIRST_TRIES and not has_windows
            if is_in_vain or len(traces) + len(waiting) > most or probe.generators.mark() != before:
                return []
    return traces if has_windows else []


class _Followed(Replica[Source]):
    """A replica whose data, and whose ways to convert it, are stand-ins."""

    def __init__(self, source: Source) -> None:
        parts = Parts(source)
        held = {id(part): Held(part) for part in parts if is_data(part) or _converts(part)}
        super().__init__(source, held, parts=parts, with_logs=True)

    def _stateful(self) -> Iterator[object]:
        """Adds the user's functions, and leaves out generators, which the probe watches."""
        yield from (part for part in super()._stateful() if not is_generator(part))
        yield from filter(is_users_function, self.parts)

    def _function(self, function: FunctionType) -> FunctionType:
        made = super()._function(function)
        for name in ("int", "float", "isinstance") if is_users_function(function) else ():
            if function.__globals__.get(name) is None:
                made.__globals__[name] = Held(getattr(builtins, name))
        return made


def _leaves(probe: Probe, source: Source, index: Any, structure: Structure) -> list[Any]:
    """The fields of an item. None of them, if its code cannot do with stand-ins."""
    try:
        leaves, found = flatten(probe.read(index._example, lambda _: source.read(index)))
    except NbgpuError:
        return []
    return leaves if found == structure else []


def _cut_of(leaf: Any, branch: Branch) -> Cut | None:
    """A field's cut for the rows that the branch has kept, or None if it has to be read."""
    if dtype_of(example := real(leaf, [])) is None:
        return None
    if not isinstance(leaf, Traced):
        return Cut.of_all(example, int(branch.kept.sum())) if branch.is_proved else None
    cut = replace(leaf._cut, starts=leaf._cut.starts[branch.kept])
    # One value of each of a few scattered rows takes less room by itself than in its series.
    is_sparse = (
        cut.offsets.ndim == 0 and np.ptp(cut.starts) > 2 * len(cut.starts) * cut.series.width
    )
    return Cut.of_each(cut.read()) if is_sparse else cut


def _converts(part: Any) -> bool:
    """Whether it is NumPy or torch, or one of their conversions, imported by its name."""
    if isinstance(part, ModuleType):
        return part.__name__ in ("numpy", "torch")
    if not callable(part) or getattr(part, "__module__", None) not in ("numpy", "torch"):
        return False
    return getattr(part, "__name__", None) in CASTS

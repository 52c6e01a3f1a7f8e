"""Finds each loader's note, cheaply even where a loop builds thousands of loaders."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from nbgpu._marks import IGNORED, marked
from nbgpu._record.describe import dataset_binding, describe, samples_in_a_pass
from nbgpu._record.hooks import Tracked
from nbgpu._record.ledger import Ledger
from nbgpu._user_code.bindings import find_binding

DESCRIBED_AT_A_SITE = 10  # as many as there are folds
_MAX_SITES = 256


class Known(NamedTuple):
    note: int  # its index
    pass_samples: int | None


@marked(IGNORED)
class Roster:
    """Describes loaders. Once a call has started many of a kind, the rest share the last's note.

    `on_loader` is given each new loader, and the index of its note.
    """

    def __init__(self, ledger: Ledger, on_loader: Callable[[int, object], None]) -> None:
        self._ledger, self._on_loader = ledger, on_loader
        self._known: WeakKeyDictionary[object, Known] = WeakKeyDictionary()
        self._sites: dict[tuple[object, ...], list[int]] = {}  # the notes made at each

    def find(self, loader: object) -> Known:
        if (known := self._known.get(loader)) is None:
            known = self._known[loader] = self._add(loader)
            self._on_loader(known.note, loader)
        return known

    def _add(self, loader: object) -> Known:
        inner = loader.iterable if isinstance(loader, Tracked) else loader
        if len(self._sites) >= _MAX_SITES:
            self._sites.clear()
        indexes = self._sites.setdefault((*_kind_of(inner), *_calls(sys._getframe())), [])
        if len(indexes) >= DESCRIBED_AT_A_SITE:
            note = self._ledger.notes[indexes[-1]]
            note.built += 1
            return Known(indexes[-1], note.pass_samples and samples_in_a_pass(inner))
        note = describe(loader)
        earlier = [self._ledger.notes[index] for index in indexes[-2:]]
        if len(earlier) == 2 and earlier[0].binding == earlier[1].binding:  # reading source is slow
            note.binding, note.dataset_binding = earlier[1].binding, earlier[1].dataset_binding
        else:
            note.binding, note.dataset_binding = find_binding(inner), dataset_binding(note, inner)
        indexes.append(self._ledger.register(note))
        return Known(indexes[-1], note.pass_samples)


def _kind_of(loader: object) -> tuple[object, ...]:
    own = getattr(loader, "__dict__", {})
    settings = (own.get(name) for name in ("batch_size", "bs", "num_workers"))
    return type(loader), type(own.get("dataset")), *(s for s in settings if isinstance(s, int))


def _calls(frame: FrameType | None) -> list[int]:
    """Stands for the calls that led to a frame. Hashing the code itself would be slow."""
    calls: list[int] = []
    while frame is not None:
        calls += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return calls

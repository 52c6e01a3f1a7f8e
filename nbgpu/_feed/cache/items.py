"""A source's items, of which the fixed part is kept and the random rest is run at each reading."""

import pickle
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from nbgpu import _one_off
from nbgpu._errors import NbgpuError
from nbgpu._feed.cache.codec import Decoder, Encoder, Names
from nbgpu._feed.cache.draws import NotFixed, entropy_watch
from nbgpu._feed.cache.fingerprint import Fingerprint
from nbgpu._feed.cache.identity import Identity
from nbgpu._feed.cache.memo import Job, fetch
from nbgpu._feed.cache.shared import ThreadLock
from nbgpu._feed.cache.tiers import Tiers
from nbgpu._feed.cache.traits import KEY_VERSION
from nbgpu._sources import guard
from nbgpu._sources.probe import Probe
from nbgpu._sources.source import Source

_PATIENCE = 10
_QUICK = 0.002  # seconds; such a fingerprint is simply taken again at every epoch's start
_editing = ThreadLock()  # a split may edit the user's pipelines while it reads


class Items:
    """`steps` is what the source applies to its dataset's items, if anything."""

    identity: Identity

    def __init__(self, source: Source, tiers: Tiers, steps: Any = None) -> None:
        if callable(tiers.options.key):
            raise NbgpuError("For a dataset or a loader, key= is a name, such as key='v2'.")
        self.source, self.tiers, self._steps = source, tiers, steps
        self.split: guard.Split | None = None
        self.facts = b""  # what the items' keys start with; empty until the source is probed
        self._cuts: dict[int, int] = {}
        self._is_examined = self._opens_lazily = False

    @property
    def title(self) -> str:
        return type(self.source.dataset).__name__

    def refresh(self, *, closely: bool = False) -> bool:
        """Follows the user's changes, as to `dataset.transform`. False if they are not theirs."""
        if not self.facts:
            self._plan(None)
            return True
        last = self.identity
        patience = (0 if last.cost < _QUICK else _PATIENCE) if closely else float("inf")
        if not last.is_outdated(patience):
            return True
        if _one_off.state.active and last.is_outdated():
            return False  # another fix is probing, and has the pipelines in pieces
        identity = self._identify(last)
        if identity.digest == last.digest:
            self.identity = identity
        else:
            self._plan(last)
            is_other = self.identity.digest != last.digest
            if is_other and self.tiers.count("RAM full") and not get_worker_info():
                self.tiers.clear()  # or the old items would keep the new ones out for good
        return True

    def read(self, index: int, *, wants_ram: bool = True) -> tuple[Any, bool]:
        """The item, and whether it is the same every time."""
        with self._alone():
            if not self.refresh():
                return self.source.read(index), False
            try:
                saved, is_fixed = self.fixed_part(index, wants_ram=wants_ram)
                if not self.split:
                    return saved, is_fixed
                lazily = self._opens_lazily
                item = guard.finished(self.split, saved, self.source, index, opens_lazily=lazily)
                return item, False
            finally:
                self.identity.absorb()

    def fixed_part(self, index: int, *, wants_ram: bool = True) -> tuple[Any, bool]:
        """What is kept of an item, and whether it could be."""
        identity = self.identity
        job = Job(
            partial(self.split.fixed if self.split else self.source.read, index),
            [self.facts, index.to_bytes(8, "little")],
            self._names(),
            identity.generators,
            other_files=identity.files,
            wants_ram=wants_ram,
            is_probed=True,
        )
        try:
            return fetch(self.tiers, job)[0], True
        except NotFixed as surprise:
            self.tiers.warn(
                "random",
                f"Item {index} of this {self.title} draws random numbers where most do not, so "
                "nbgpu.cache makes such items afresh each time. To keep their fixed part, put it "
                "in a function and wrap that in nbgpu.cache.",
            )
            return surprise.result, False

    def _plan(self, last: Identity | None) -> None:
        self.facts, probe = b"", Probe(self.source)
        with _editing(), probe.quietly():
            if not self._is_examined:
                self.source.examine(probe)
                self._is_examined = True
            with entropy_watch() as hidden:
                is_random = any(map(probe.draws, probe.sample))
            self._cuts = guard.first_random_steps(probe) if is_random else {}
        self.identity = self._identify(last)
        with _editing(), probe.quietly():
            try:
                self.split = guard.find_split(probe, self._through_storage)
                if hidden or self.identity.may_hide_draws:
                    guard.check_by_rereading(probe, self.source.read)
            except NbgpuError as error:
                raise _without_preloads_options(error) from error.__cause__
        self.identity.absorb()
        self._opens_lazily = bool(probe.parts.bookkeeping)
        # What is saved of a split refers to its functions by number.
        functions = getattr(self.split, "function_names", None)
        layout = self.split and (type(self.split).__name__, functions, KEY_VERSION)
        self.facts = self.identity.digest + repr(layout).encode()

    def _identify(self, last: Identity | None) -> Identity:
        def describe(fingerprint: Fingerprint) -> None:
            dataset = self.source.dataset
            fingerprint.parts.append(self.source)
            fingerprint.call(type(dataset).__getitem__, dataset)
            fingerprint.add((self._steps, self.tiers.options.key))

        return Identity.of(describe, self.tiers, last, self._cuts)

    def _names(self) -> Names:
        """Only a paused reading may point to the dataset's parts: an item is a copy throughout."""
        return self.identity.names if self.split else self.identity.class_names

    def _through_storage(self, saved: Any) -> Any:
        names = self.identity.names
        try:
            return Decoder(Encoder(saved, {}, names).record(), names).item()
        except (pickle.PicklingError, TypeError, AttributeError):
            return saved  # it will not be kept either, and `fetch` says so

    def _alone(self) -> AbstractContextManager[Any]:
        return _editing() if self._cuts else nullcontext()


def _without_preloads_options(error: NbgpuError) -> NbgpuError:
    lines = [line for line in str(error).splitlines() if "freeze=True" not in line]
    text = "\n".join(lines).replace("pass it as batch_transform=", "apply it to each batch")
    return NbgpuError(text)

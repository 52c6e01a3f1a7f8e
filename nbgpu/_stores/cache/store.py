"""A cached dataset's items, of which the fixed part is kept and the random rest is run afresh."""

import copy
import os
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from nbgpu._batches import same
from nbgpu._errors import NbgpuError
from nbgpu._items.file_tracking import is_unchecked, opened_once, tracked_readers
from nbgpu._items.fingerprint import Fingerprint
from nbgpu._items.probe import Probe
from nbgpu._items.reader import MISSING, ItemReader
from nbgpu._items.replica import Replica
from nbgpu._items.source import Item, Read, Source
from nbgpu._items.split.pausing import PausingSplit
from nbgpu._items.stored_names import KEY_VERSION
from nbgpu._one_off import state as one_off
from nbgpu._stores.base import ItemStore, is_beside_training
from nbgpu._stores.cache.codec import Decoder, Encoder, Names
from nbgpu._stores.cache.gpu_tier import GpuTier
from nbgpu._stores.cache.identity import Identity
from nbgpu._stores.cache.memo import Job, NotFixed, fetch, key_of, look_up
from nbgpu._stores.cache.options import Options
from nbgpu._stores.cache.tiers import Tiers

_WAYS_OUT = ("take the random step out of the dataset, and apply it to each batch",)
_ROUNDING = 1e-4  # a record may have been computed on another kind of processor
_OUTDATED = b"outdated"  # a record under this key says that the items' keys have moved on


class Cached(ItemStore):
    """The store of `cache`. It probes its source on first use, unless given a `reader`."""

    fix = "cache"
    gpu: GpuTier | None = None
    reader: ItemReader
    _identity: Identity
    _names: Names
    _replica: tuple[object, Read] | None
    _may_have_changed_itself = False
    _is_stale = False  # a change was seen, and the source is read directly until the next check
    _reads = 0  # at the last check
    _mismatches = 0  # that the net had found, in any process, when the keys were last made
    _outdated = b""  # the facts after the last mismatch, which a read-only folder cannot record

    def __init__(self, source: Source, tiers: Tiers, reader: ItemReader | None = None) -> None:
        if callable(tiers.options.key):
            raise NbgpuError("For a dataset or a loader, key= is a name, such as key='v2'.")
        self._source, self.tiers = source, tiers
        self._common_files: set[str] = set()  # every item depends on them, and one opens them
        self._facts = b""  # what the items' keys start with; empty until the source is probed
        if reader:
            self._plan(None, reader)

    @property
    def source(self) -> Source:
        return self._source

    @property
    def is_random(self) -> bool:
        return not self._facts or self.reader.is_random

    @property
    def version(self) -> object:
        """Changes whenever the items that were kept no longer count."""
        return self._facts, self._is_stale, id(self.tiers.ram), len(self)

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        return self.tiers.table(self._source.name, *([self.gpu.report()] if self.gpu else []))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled, it goes without its items. A spawned worker finds them by the name."""
        gpu = self.gpu and (self.gpu.device, self.gpu.budget, self.gpu.batch_augment)
        return _restored, (self._source, self.tiers.options, self.tiers.name, gpu)

    def check(self) -> None:
        if self.refresh(thorough=True) or get_worker_info():
            return
        self.reader.check_workers(excused=self._identity.changes.quick)  # it makes other keys there
        was_read, self._reads = self.tiers.reads != self._reads, self.tiers.reads
        index = self.reader.stale_item(self._holds) if was_read else None
        self._identity.changes.accept()
        if index is not None:
            self._outdate(index)
            self._plan(self._identity)

    def refresh(self, index: int | None = None, *, thorough: bool = False) -> bool:
        """Follows the user's changes, as to `dataset.transform`. True if it probed the source."""
        if not self._facts:
            self._plan(None)
            return True
        if get_worker_info() and self.tiers.count("outdated") != self._mismatches:
            self._facts = self._newest(self._facts)  # a persistent worker has the old ones
        last = self._identity
        if not (self._is_stale or last.is_outdated(index, thorough=thorough)):
            return False
        self._is_stale = is_beside_training() and not thorough
        if self._is_stale:  # probing would seed the generators that the loop draws from
            return False
        if get_worker_info() and (identity := self._identify(last)).digest == last.digest:
            self._identity = identity  # `worker_init_fn` has set something that alters no item
            return False
        self._plan(last)
        is_other = self._identity.digest != last.digest
        if is_other and self.tiers.count("RAM full") and not get_worker_info():
            self.tiers.clear()  # or the old items would keep the new ones out for good
        return True

    def start_batch(self, index: int | None = None) -> Read:
        self.refresh(index)
        return self._item

    def end_batch(self) -> None:
        if self._may_have_changed_itself and not is_beside_training():
            self._may_have_changed_itself = False
            self._identity.changes.accept()

    def fixed_part(self, index: int, *, wants_ram: bool = True) -> tuple[Item, bool]:
        """What is kept of an item, and whether it could be. Call it within a batch."""
        if self._is_stale:
            return self.reader.fixed(index), False
        outcome = "computed"
        try:
            kept, outcome = fetch(self.tiers, self._job(index, wants_ram))
            return kept, True
        except NotFixed as surprise:
            self.tiers.warn(
                "random",
                f"Item {index} of this {self._source.name} draws random numbers where most do not, "
                "so nbgpu.cache does not keep such items. To speed them up too, move the reading "
                "and decoding into a function, and put @nbgpu.cache on it.",
            )
            return surprise.result, False
        finally:
            self._may_have_changed_itself |= outcome == "computed" or self.reader.is_random

    def rehearsal(self) -> Read:
        self.refresh()
        return self.reader.rehearsal(self._kept)

    def release(self) -> None:
        self.tiers.clear()
        if self.gpu:
            self.gpu.release()

    def over(self, dataset: object) -> "Cached":
        """The same cache for a copy of the dataset. Keys tell their items apart, if they differ."""
        source = copy.copy(self._source)
        source.dataset = dataset
        return Cached(source, self.tiers)

    def _item(self, index: int) -> Item:
        if self._is_stale or not self._facts:
            return self._source.read(index)
        return self.reader.finish(self.fixed_part(index)[0], index)

    def _job(self, index: int, wants_ram: bool = True) -> Job:
        index = int(index) + (len(self) if index < 0 else 0)
        return Job(
            partial(self._fixed, index),
            [self._facts, index.to_bytes(8, "little")],
            self._names,
            self._identity.generators,
            other_files=[*self._identity.files, *self._common_files],
            wants_ram=wants_ram,
            is_probed=True,
        )

    def _fixed(self, index: int) -> Item:
        """Reads the user's own dataset, unless another fix is reading or files need tracking."""
        tracked = tracked_readers(self._identity.builtins) if self.tiers.disk is not None else {}
        if not (one_off.active or tracked):
            return self.reader.fixed(index)
        # Neither a fork nor a later check may use the files that a replica has opened.
        key = os.getpid(), one_off.active and one_off.count
        if not self._replica or self._replica[0] != key:
            replica = Replica(self._source, tracked, private=one_off.active)
            self._names.alias(replica.to_originals, keep=replica)
            self._replica = key, self.reader.split.on(replica.root, replica.to_copies).fixed
        return self._replica[1](index)

    def _kept(self, index: int) -> Item:
        found = look_up(self.tiers, self._job(index))
        return found.result if found else MISSING

    def _holds(self, index: int, fixed: Item) -> bool:
        if self.gpu and not self.gpu.holds(index, fixed):
            return False
        kept = self._kept(index)
        return kept is MISSING or same(kept, self._through_storage(fixed), tolerance=_ROUNDING)

    def _plan(self, last: Identity | None, reader: ItemReader | None = None) -> None:
        self._facts, source = b"", self._source
        if reader is None:
            source.examine()
            if self.tiers.disk is not None:
                with (probe := Probe(source)).quietly():
                    self._common_files |= opened_once(partial(probe.read, 0))
            # Keys on disk hold the split's class, so those of earlier runs would miss.
            batches = self.gpu is not None and self.gpu.batch_augment is not False
            traces = batches and self.tiers.disk is None
            reader = ItemReader(Probe(source), _WAYS_OUT, traces=traces)
        self.reader, reader.ways_out = reader, _WAYS_OUT
        if reader.is_suspect:
            reader.check_by_rereading(Probe(source))
        self._identity = identity = self._identify(last)
        if not get_worker_info():
            reader.check_workers(excused=identity.changes.quick)
        # Only a split reading may point to the dataset's parts: an item is a copy throughout.
        self._names = identity.names if reader.is_random else identity.class_names
        self._replica = None
        split = reader.split
        # A paused reading refers to its functions by number.
        functions = split.function_names if isinstance(split, PausingSplit) else None
        layout = (type(split).__name__, functions, KEY_VERSION) if reader.is_random else None
        facts = self._newest(identity.digest + repr(layout).encode())
        is_moved_on = last and last.digest == identity.digest and self._outdated.startswith(facts)
        self._facts = self._outdated if is_moved_on else facts
        if self.tiers.disk is not None and not get_worker_info():
            self._check_the_folder()

    def _newest(self, facts: bytes) -> bytes:
        """The facts that have taken the place of these, or else these."""
        self._mismatches = self.tiers.count("outdated")
        while any(self.tiers.records(key_of([facts, _OUTDATED]))):
            facts += _OUTDATED
        return facts

    def _check_the_folder(self) -> None:
        """Compares a few records with the source, for changes that no key or stamp shows."""
        last = len(self) - 1
        found = {i: look_up(self.tiers, self._job(i)) for i in {0, last // 2, last} if last >= 0}
        # Release 0.1.0 kept no checksums of files, and its records are trusted for an epoch.
        indices = [index for index, hit in found.items() if hit and not is_unchecked(hit.stamps)]
        if indices and (index := self.reader.stale_item(self._holds, indices)) is not None:
            self._outdate(index)

    def _outdate(self, index: int) -> None:
        """Moves on to new keys, here and in every process that later finds the same records."""
        self.tiers.warn(
            "stale",
            f"Item {index} of this {self._source.name} is no longer what nbgpu.cache has kept, so "
            "all items are made again. Something that they depend on has changed, such as a file.",
        )
        if self.tiers.count("RAM full"):
            self.tiers.clear()
        self.tiers.keep(key_of([self._facts, _OUTDATED]), [_OUTDATED], {}, disk=True, ram=True)
        self.tiers.add("outdated")
        self._facts = self._outdated = self._facts + _OUTDATED

    def _identify(self, last: Identity | None) -> Identity:
        fingerprint = Fingerprint(self.reader.cuts, ignored=self.reader.scratch)
        fingerprint.add_source(self._source, self.tiers.options.key)
        return Identity(fingerprint, self.tiers, last, warns=self.tiers.disk is not None)

    def _through_storage(self, fixed: Item) -> Item:
        with suppress(Exception):  # then it is not kept either, and `fetch` says so
            return Decoder(Encoder(fixed, {}, self._names).record(), self._names).item()
        return fixed


def _restored(source: Source, options: Options, name: str, gpu: Any = None) -> Cached:
    store = Cached(source, Tiers(name, options))
    store.gpu = gpu and GpuTier(*gpu)
    return store

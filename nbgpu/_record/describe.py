"""Notes what a loader is and what its batches hold, without reading an item."""

import functools
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import psutil
import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SequentialSampler,
    Subset,
    default_collate,
    default_convert,
)

from nbgpu._adapters.datasets import FixedDataset
from nbgpu._adapters.registry import view_of
from nbgpu._adapters.torch_source import restack
from nbgpu._batches import arrays_in, as_tensor, bytes_in, is_dense
from nbgpu._compact import find_codec
from nbgpu._engine.epoch import workers_of
from nbgpu._engine.view import LoaderView, fixes_on
from nbgpu._items.rng import Generators
from nbgpu._items.source import unwrap
from nbgpu._machine.accelerator import is_cuda
from nbgpu._record import padding, streams
from nbgpu._record.hooks import Tracked
from nbgpu._record.ledger import Pass
from nbgpu._record.recording import LoaderNote
from nbgpu._record.torch_private import LoaderIterator, iterator_facts
from nbgpu._stores.preload.plan import KeepsRecordings
from nbgpu._user_code.bindings import Binding, find_binding

_NETWORK_FILE_SYSTEMS = ("fuse.", "nfs", "cifs", "smb", "9p", "lustre")
_PLAIN_COLLATES = (None, default_collate, default_convert, restack)
_DRIVE = ("/content/drive/", "/content/gdrive/")

_STUDIED_BATCHES = 4
_LEAST_PROBED, _MOST_PROBED = 2**10, 2**18  # values; a few can fit in bytes by chance


def describe(loader: Any) -> LoaderNote:
    """A note on a loader, on a tracked iterable, or on an iterator whose loader is unknown."""
    if isinstance(loader, Tracked):
        if hasattr(loader.iterable, "dataset"):
            return describe(loader.iterable)
        return LoaderNote("iterable", pass_batches=_length(loader), streamed=True)
    if isinstance(loader, LoaderIterator):
        dataset, workers = iterator_facts(loader)
        note = LoaderNote("torch", workers=workers, fixes=fixes_on(dataset))
    else:
        dataset, note = loader.dataset, _loader_note(view_of(loader))
    note.dataset, note.dataset_id = type(dataset).__name__, id(dataset)
    note.streamed = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
    # Asking a fixed dataset for its length would have it check its source.
    note.length = _length(dataset._store if isinstance(dataset, FixedDataset) else dataset)
    if note.streamed:
        note.shuffled = False
        note.pass_samples = None  # and len(loader) would arm torch's warning about its length
        if note.workers > 1 and isinstance(loader, DataLoader) and not loader.worker_init_fn:
            note.may_shard = streams.may_shard(dataset)
    else:
        note.pass_batches = _length(loader)
    note.folder = _network_folder(dataset)
    if isinstance(base := unwrap(dataset)[0], KeepsRecordings):
        note.stored_bytes = base._stored_bytes
    return note


def _loader_note(view: LoaderView) -> LoaderNote:
    loader, feed = view.loader, view.feed
    note = LoaderNote(view.kind, batch_size=view.batch_size, workers=workers_of(view))
    note.fixes, note.in_lockstep, note.echoes = view.fixes, view.in_lockstep, feed.passes or 1
    note.pinned = getattr(loader, "pin_memory", False)
    if view.kind == "fastai":
        note.pass_samples, note.shuffled = loader.n, bool(loader.shuffle)
        return note
    note.pass_samples = _length(getattr(loader, "sampler", None))
    note.shuffled = not isinstance(getattr(loader, "sampler", None), SequentialSampler)
    note.persistent = getattr(loader, "persistent_workers", False)
    note.own_collate = getattr(loader, "collate_fn", None) not in _PLAIN_COLLATES
    note.by_item = "preload" in note.fixes and not view.gathers
    if feed.device or feed.passes:
        note.kind = "nbgpu"
    elif isinstance(loader, DataLoader):
        note.kind, note.own_iter = "torch", view.has_own_iter or view.in_lockstep
    return note


def dataset_binding(note: LoaderNote, loader: object) -> Binding | None:
    """Where the user's code keeps a torch loader's dataset."""
    if note.kind != "torch" or not isinstance(loader, DataLoader):
        return None
    return next(filter(None, map(find_binding, _layers(view_of(loader).dataset))), None)


def samples_in_a_pass(loader: object) -> int | None:
    return _length(loader.sampler) if isinstance(loader, DataLoader) else None


def count_samples(note: LoaderNote, current: Pass, batch: Any) -> int:
    """The samples in a pass's next batch."""
    if note.batch_size and current.length and current.served < current.length:
        return min(note.batch_size, current.length - current.served)
    rows = _rows(batch)
    return min(rows, note.batch_size) if note.batch_size else rows


def _layers(dataset: Any) -> list[Any]:
    """A dataset, and those that it is a `Subset` of."""
    return [dataset, *(_layers(dataset.dataset) if isinstance(dataset, Subset) else ())]


def _rows(batch: Any) -> int:
    if type(batch) in (list, tuple) and batch and type(batch[0]) is torch.Tensor:  # the usual
        batch = batch[0] if batch[0].ndim else batch
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if isinstance(batch, Mapping | tuple | list) and len(batch):
        first = next(iter(batch.values())) if isinstance(batch, Mapping) else batch[0]
        if isinstance(first, tuple | list):  # a field that collation left as a list of samples
            return len(first)
        if isinstance(first, Mapping) or getattr(first, "shape", None):
            return _rows(first)
        return len(batch) if isinstance(batch, list) else 1
    return next((len(array) for array in arrays_in(batch) if array.ndim), 1)


def _length(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def _network_folder(dataset: Any) -> str | None:
    """The mount that a dataset's own attributes point into, if it is a slow kind."""
    dataset = _layers(dataset)[-1]
    values = list(getattr(dataset, "__dict__", {}).values())
    if type(dataset).__module__.startswith("fastai."):
        values.append(getattr(dataset, "items", None))
    for value in values:
        for _ in range(2):  # a list of paths, or of (path, label)
            if type(value).__name__ in ("list", "tuple", "L", "ndarray") and _length(value):
                value = value[0]
        if isinstance(value, str | os.PathLike):
            path = f"{value}/"
            for mount in (*_DRIVE, *_network_mounts()):
                if path.startswith(mount):
                    return mount.rstrip("/")
    return None


@functools.cache
def _network_mounts() -> list[str]:
    mounts = psutil.disk_partitions(all=True)
    return [f"{m.mountpoint}/" for m in mounts if m.fstype.startswith(_NETWORK_FILE_SYSTEMS)]


class BatchStudy:
    """Studies each loader's first batches for their size, place, randomness and repeats."""

    def __init__(self) -> None:
        self._studied: Counter[int] = Counter()  # batches, by loader
        self._generators = Generators(gpus=False)  # a batch transform on the GPU is no item's draw
        self._states: object = None
        self._probe: list[torch.Tensor] = []  # of a stream's latest batch
        self._inner_batch: object = None

    def wants(self, current: Pass) -> bool:
        return self._studied[current.loader] < _STUDIED_BATCHES

    def before_fetch(self, current: Pass) -> None:
        self._states = self._generators.mark() if self.wants(current) else None
        self._inner_batch = None

    def relay(self, batch: object) -> None:
        """Keeps an inner loader's batch for `add`: fastai and Accelerate move theirs to the GPU."""
        if self._states is not None:
            self._inner_batch = batch

    def add(self, note: LoaderNote, current: Pass, batch: Any, samples: int) -> None:
        self._studied[current.loader] += 1
        if self._studied[current.loader] == 1 and not note.own_collate:
            note.compact_share = _compact_share(batch)
        note.sample_bytes = max(note.sample_bytes or 0, bytes_in(batch) / max(1, samples)) or None
        note.on_device = any(torch.is_tensor(a) and is_cuda(a.device) for a in arrays_in(batch))
        inner, self._inner_batch = self._inner_batch, None
        note.padding = padding.with_batch(note.padding, inner if note.on_device else batch)
        if current.batches:  # the first fetch of a pass also shuffles
            note.random = note.random or self._generators.mark() != self._states
        if note.streamed and note.workers > 1 and current.batches < 2:
            first, self._probe = self._probe, streams.probe(batch)
            if current.batches == 1:
                note.repeated = streams.is_repeat(first, self._probe, note.may_shard)


def _compact_share(batch: Any) -> float | None:
    """The share of a batch's bytes that `preload` would keep, from a grid of its host values."""
    saved = 0
    for array in arrays_in(batch):
        if is_dense(array) and (values := as_tensor(array)).is_cpu and values.ndim > 1:
            side = int(_MOST_PROBED ** (1 / values.ndim))
            grid = values[tuple(slice(None, None, n // side + 1) for n in values.shape)]
            if grid.numel() >= _LEAST_PROBED and find_codec(grid.contiguous()):
                saved += values.nbytes - values.numel()
    return 1 - saved / bytes_in(batch) if saved else None

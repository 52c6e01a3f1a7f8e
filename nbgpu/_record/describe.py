"""Notes what a loader is and what its batches hold, without reading an item."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate, default_convert

from nbgpu._batches import arrays_in
from nbgpu._feed.ahead.draws import is_in_lockstep
from nbgpu._feed.loader import Loader
from nbgpu._feed.resident_loader import ResidentLoader
from nbgpu._record.hooks import Tracked
from nbgpu._record.recording import LoaderNote
from nbgpu._record.torch_private import LoaderIterator, iterator_facts
from nbgpu._user_code.bindings import find_binding

_NETWORK_FILE_SYSTEMS = ("fuse.", "nfs", "cifs", "smb", "9p", "lustre")
_PLAIN_COLLATES = (None, default_collate, default_convert)
_DRIVE = ("/content/drive/", "/content/gdrive/")


def describe(loader: Any) -> LoaderNote:
    if isinstance(loader, Tracked):
        if hasattr(loader.iterable, "dataset"):
            return describe(loader.iterable)
        return LoaderNote("iterable", pass_batches=_length(loader), streamed=True)
    if isinstance(loader, LoaderIterator):
        dataset, workers = iterator_facts(loader)
        note = LoaderNote("torch", workers=workers)
    elif isinstance(loader, DataLoader | Loader):
        dataset = loader.dataset
        note = LoaderNote(
            "nbgpu" if isinstance(loader, Loader) else "torch",
            pass_samples=_length(loader.sampler),
            batch_size=loader.batch_size,
            workers=getattr(loader, "num_workers", 0),
            persistent=getattr(loader, "persistent_workers", False),
            pinned=getattr(loader, "pin_memory", False),
            own_collate=getattr(loader, "collate_fn", None) not in _PLAIN_COLLATES,
            by_item=isinstance(loader, ResidentLoader) and loader._is_by_item,
        )
        if isinstance(loader, DataLoader):
            note.own_iter = type(loader).__iter__ is not DataLoader.__iter__
            note.dataset_binding = next(filter(None, map(find_binding, _layers(dataset))), None)
    elif hasattr(loader, "fake_l"):
        dataset = loader.dataset
        note = LoaderNote(
            "fastai",
            pass_samples=loader.n,
            batch_size=loader.bs,
            workers=loader.fake_l.num_workers,
            pinned=loader.pin_memory,
        )
    else:
        dataset, note = loader.dataset, LoaderNote("iterable")
    note.dataset = type(dataset).__name__
    note.fixes, note.in_lockstep = _fixes(loader), is_in_lockstep(loader)
    note.echoes = loader._passes if hasattr(type(loader), "_passes") else 1
    note.streamed = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
    note.length = _length(dataset)
    if note.streamed:
        note.pass_samples = None  # and len(loader) would arm torch's warning about its length
    else:
        note.pass_batches = _length(loader)
    note.folder = _network_folder(dataset)
    if hasattr(type(base := _layers(dataset)[-1]), "_stored_bytes"):
        note.stored_bytes = base._stored_bytes
    return note


def count_samples(note: LoaderNote, seen: int, batch: Any) -> int:
    """The samples in a batch, given how many its pass has served before it."""
    if note.batch_size and note.pass_samples and seen < note.pass_samples:
        return min(note.batch_size, note.pass_samples - seen)
    rows = _rows(batch)
    return min(rows, note.batch_size) if note.batch_size else rows


def _fixes(loader: Any) -> list[str]:
    """nbgpu's loaders and datasets name the fixes that they stand for in `_fixes`."""
    parts = [loader, *_layers(getattr(loader, "dataset", None))]
    return sorted({fix for part in parts if hasattr(type(part), "_fixes") for fix in part._fixes})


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

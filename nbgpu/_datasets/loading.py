"""`load`: find the dataset, read it or its cached copy, and put it on the device."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from nbgpu._datasets import disk_cache, named
from nbgpu._datasets.contents import Contents, Request
from nbgpu._datasets.images import vouch_for
from nbgpu._datasets.loaded import Loaded
from nbgpu._datasets.names import name_some
from nbgpu._datasets.reading import find_files, read_files
from nbgpu._datasets.resizing import resize
from nbgpu._datasets.splits import assign_splits
from nbgpu._errors import NbgpuError, NbgpuWarning, is_count
from nbgpu._machine.devices import DeviceLike, resolve_device
from nbgpu._marks import IGNORED, marked
from nbgpu._one_off import one_off

if TYPE_CHECKING:
    from pandas import DataFrame


@marked(IGNORED)
def load(
    name_or_path: "str | os.PathLike[str] | DataFrame",
    *,
    device: DeviceLike = None,
    image_size: int | None = None,
    valid: float | None = None,
    seed: int = 0,
    label: str | int | None = None,
    features: str | int | Iterable[str | int] | None = None,
    task: Literal["classification", "regression"] | None = None,
    decimal: str | None = None,
) -> Loaded:
    """Read a dataset once and keep it on the device.

    Args:
        name_or_path: "mnist", "fashion-mnist", "kmnist", "cifar10", "cifar100" or "digits"; the
            path of images, tables or arrays (`.npy`, `.npz`, IDX); or a pandas DataFrame.
        device: Where the data lives. None is a usable CUDA device, else the CPU.
        image_size: Resize images to this many pixels square, cropping the centre.
        valid: The share of the training samples to hold out, such as 0.2.
        seed: Chooses which samples `valid` holds out.
        label: The name or position of the column, or the name of the array, that holds labels.
        features: The columns, or the array of each split, to serve as samples. None is every
            column but the label and ids.
        task: Whether labels that are numbers are classes or amounts to predict.
        decimal: A table's decimal mark, "." or ",", where its numbers leave that open.

    Returns:
        An object with `train`, `valid` and `test` (preloaded datasets or None), `classes`,
        `loaders(batch_size)` and `dls(bs)`. Images are served as float32 CHW from 0 to 1.
        Print it to see which file, folder or column took which role.
    """
    if features is not None and (isinstance(features, str) or not isinstance(features, Iterable)):
        features = [features]
    chosen = None if features is None else tuple(features)
    _check_source(name_or_path)
    _check_options(image_size, valid, seed, label, chosen, task, decimal)
    source = os.fspath(name_or_path) if isinstance(name_or_path, str | os.PathLike) else "DataFrame"
    size = None if image_size is None else int(image_size)
    request = Request(source, resolve_device(device), size, label, decimal, chosen, task)
    try:
        with one_off():
            return _load(name_or_path, request, valid, seed)
    except BaseException as error:
        # A notebook keeps the last traceback, whose frames would keep the half-read data.
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        if isinstance(error, OSError):
            raise NbgpuError(
                f"{error.filename or request.source} cannot be read: {error.strerror or error}. "
                "Check that it is there and that you may read it."
            ) from error
        raise


def _load(
    source: "str | os.PathLike[str] | DataFrame", request: Request, valid: float | None, seed: int
) -> Loaded:
    if isinstance(source, str | os.PathLike):
        name = named.find(source) if isinstance(source, str) else None
        contents = named.read(name, request) if name else _read_path(request)
    else:
        from nbgpu._datasets import frames, tables

        contents = tables.read_tables({"train": frames.open_frame("DataFrame", source)}, request)
    if request.task and (request.task == "classification") != bool(contents.classes):
        raise NbgpuError(
            f"{request.source} has no labels that fit task={request.task!r}. "
            "Leave it out, or choose other labels with label=."
        )
    for note in contents.notes:
        warnings.warn(note, NbgpuWarning, stacklevel=3)
    resize(contents, request)
    assign_splits(contents, request.source, valid, seed)
    return Loaded(contents, request)


def _read_path(request: Request) -> Contents:
    """Read a file or folder, from the cache if it has not changed."""
    path = Path(request.source).expanduser()
    if not request.source or not path.exists():
        raise NbgpuError(
            f"{request.source!r} is neither a file, a folder nor a named dataset. "
            f"Check the path (the working folder is {Path.cwd()}), "
            f"or use one of: {', '.join(named.DATASETS)}."
        )
    files = find_files(path)
    entry = disk_cache.entry_for(files, request)
    contents = disk_cache.read(entry, request)
    if contents and not contents.roles:  # written by 0.1.0, which misread some layouts
        contents = vouch_for(contents, files)
    if contents is None:
        contents = read_files(files, request)
        disk_cache.write(entry, contents)
    if ignored := files.sidecars + [name for name in files.tables if name not in files.data_tables]:
        contents.roles["ignored"] = name_some(ignored)
    return contents


def _check_source(source: object) -> None:
    pandas = sys.modules.get("pandas")  # slow to import, and needed to have made a DataFrame
    if not isinstance(source, (str, os.PathLike, pandas.DataFrame if pandas else str)):
        raise NbgpuError(
            f"load takes a dataset's name, a path or a DataFrame, not a {type(source).__name__}. "
            "For datasets, loaders, tensors and arrays, use nbgpu.preload."
        )


def _check_options(
    image_size: object,
    valid: object,
    seed: object,
    label: object,
    features: object,
    task: object,
    decimal: object,
) -> None:
    columns = features if isinstance(features, tuple) else ("all",)
    good_columns = columns and all(isinstance(column, str | int) for column in columns)
    good_size = image_size is None or is_count(image_size)
    good_share = valid is None or (isinstance(valid, Real) and 0 <= float(valid) < 1)
    good_task = task in (None, "classification", "regression")
    for name, value, good, expected in (
        ("image_size", image_size, good_size, "a number of pixels, such as 64"),
        ("valid", valid, good_share, "a share between 0 and 1, such as 0.2"),
        ("seed", seed, isinstance(seed, Integral), "a whole number"),
        ("label", label, isinstance(label, str | int | None), "a column's name or position"),
        ("features", features, good_columns, "a list of columns' names or positions"),
        ("task", task, good_task, "'classification' or 'regression'"),
        ("decimal", decimal, decimal in (None, ".", ","), "'.' or ','"),
    ):
        if not good:
            raise NbgpuError(f"{name}={value!r} cannot be used. Pass {expected}.")

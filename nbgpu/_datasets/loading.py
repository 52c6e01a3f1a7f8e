"""`load`: find the dataset, read it or its cached copy, and put it on the device."""

import os
import traceback
import warnings
from numbers import Integral, Real
from pathlib import Path

from nbgpu._datasets import disk_cache, layout, named, reshape
from nbgpu._datasets.contents import Contents, Request
from nbgpu._datasets.loaded import Loaded
from nbgpu._errors import NbgpuError, NbgpuWarning, is_count
from nbgpu._machine.devices import DeviceLike, resolve_device
from nbgpu._one_off import one_off


def load(
    name_or_path: str | os.PathLike[str],
    *,
    device: DeviceLike = None,
    image_size: int | None = None,
    valid: float | None = None,
    seed: int = 0,
    label: str | int | None = None,
    decimal: str | None = None,
) -> Loaded:
    """Read a dataset once and keep it on the device.

    Args:
        name_or_path: "mnist", "fashion-mnist", "kmnist", "cifar10", "cifar100" or "digits"; or
            a folder of images, a table, `.npy` or `.npz` arrays, or a folder of IDX files.
        device: Where the data lives. None is a usable CUDA device, else the CPU.
        image_size: Resize images to this many pixels square, cropping the centre.
        valid: The share of the training samples to hold out, such as 0.2.
        seed: Chooses which samples `valid` holds out.
        label: The name or position of the column, or the name of the array, that holds labels.
        decimal: A table's decimal mark, "." or ",", where its numbers leave that open.

    Returns:
        An object with `train`, `valid` and `test` (preloaded datasets or None), `classes`,
        `loaders(batch_size)` and `dls(bs)`. Images are served as float32 CHW from 0 to 1.
    """
    _check_options(name_or_path, image_size, valid, seed, label, decimal)
    size = None if image_size is None else int(image_size)
    request = Request(os.fspath(name_or_path), resolve_device(device), size, label, decimal)
    name = named.find(name_or_path) if isinstance(name_or_path, str) else None
    try:
        with one_off():
            return _load(name, request, valid, seed)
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


def _load(name: str | None, request: Request, valid: float | None, seed: int) -> Loaded:
    contents = named.read(name, request) if name else _read_path(request)
    for note in contents.notes:
        warnings.warn(note, NbgpuWarning, stacklevel=3)
    reshape.resize(contents, request)
    reshape.assign_splits(contents, request.source, valid, seed)
    return Loaded(contents, request)


def _read_path(request: Request) -> Contents:
    path = Path(request.source).expanduser()
    if not request.source or not path.exists():
        raise NbgpuError(
            f"{request.source!r} is neither a file, a folder nor a named dataset. "
            f"Check the path (the working folder is {Path.cwd()}), "
            f"or use one of: {', '.join(named.DATASETS)}."
        )
    files = layout.find_files(path)
    entry = disk_cache.entry_for(files, request)
    contents = disk_cache.read(entry, request)
    if contents is None:
        contents = layout.read_files(files, request)
        disk_cache.write(entry, contents)
    return contents


def _check_options(
    source: object, image_size: object, valid: object, seed: object, label: object, decimal: object
) -> None:
    if not isinstance(source, str | os.PathLike):
        raise NbgpuError(
            f"load takes a dataset's name or a path, not a {type(source).__name__}. "
            "For datasets, loaders, tensors and arrays, use nbgpu.preload."
        )
    good_size = image_size is None or is_count(image_size)
    good_share = valid is None or (isinstance(valid, Real) and 0 <= float(valid) < 1)
    for name, value, good, expected in (
        ("image_size", image_size, good_size, "a number of pixels, such as 64"),
        ("valid", valid, good_share, "a share between 0 and 1, such as 0.2"),
        ("seed", seed, isinstance(seed, Integral), "a whole number"),
        ("label", label, isinstance(label, str | int | None), "a column's name or position"),
        ("decimal", decimal, decimal in (None, ".", ","), "'.' or ','"),
    ):
        if not good:
            raise NbgpuError(f"{name}={value!r} cannot be used. Pass {expected}.")

"""`load`: find the dataset, read it or its cached copy, and put it on the device."""

import os
import traceback
import warnings
from numbers import Integral, Real
from pathlib import Path

from nbgpu._datasets import disk_cache, named
from nbgpu._datasets.arrays import read_arrays
from nbgpu._datasets.columns import is_data
from nbgpu._datasets.contents import Contents, Request, assign_splits, resize
from nbgpu._datasets.files import SPLITS, Files, is_image, name_some, split_of, walk, words
from nbgpu._datasets.image_folders import read_images
from nbgpu._datasets.loaded import Loaded
from nbgpu._datasets.text_table import sniff
from nbgpu._errors import NbgpuError, NbgpuWarning, is_count
from nbgpu._machine.devices import DeviceLike, resolve_device
from nbgpu._marks import IGNORED, marked
from nbgpu._one_off import one_off

_READS = (
    "load reads folders of images, numeric tables (.csv, .tsv, .txt), .npy, .npz and IDX files. "
    "Unpack an archive first; for other data, pass a Dataset to nbgpu.preload."
)


@marked(IGNORED)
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
    if contents is None:
        contents = read_files(files, request)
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


def find_files(path: Path) -> Files:
    """List every file whose change would change the result."""
    if path.is_dir():
        return walk(path)
    files = Files(path, path.parent)
    files.add(path.name)
    if not path.is_file() or not (files.tables or files.arrays):
        way_out = "Pass the folder that it is in." if files.images else _READS
        raise NbgpuError(f"{path} is not a dataset. {way_out}")
    if files.tables and _lists_images(path):
        files.images = walk(path.parent).images
    labels = path.name.replace("images", "labels").replace("idx3", "idx1")
    if "idx3" in path.name and path.with_name(labels).is_file():
        files.add(labels)
    return files


def read_files(files: Files, request: Request) -> Contents:
    """Give the files to the reader of their format."""
    data_tables = files.data_tables
    if files.images and not _are_illustrations(files, [*files.arrays, *data_tables]):
        return read_images(files, request)
    if files.arrays:
        contents = read_arrays(files, request)
        unused = [name for name in data_tables if not name.lower().endswith(".txt")]
    elif data_tables:
        from nbgpu._datasets.tables import read_tables  # pandas is slow to import

        chosen = _tables_by_split(files, data_tables)
        contents = read_tables({split: files.root / chosen[split] for split in chosen}, request)
        unused = [name for name in data_tables if name not in chosen.values()]
    else:
        found = f" It has {name_some(files.unreadable)}." if files.unreadable else ""
        raise NbgpuError(f"{files.path} holds no dataset.{found} {_READS}")
    contents.notes += files.left_out([*unused, *files.images], "pass a path to load another")
    return contents


def _lists_images(table: Path) -> bool:
    """Whether a table's first rows name images, judged without walking a vast folder."""
    with os.scandir(table.parent) as entries:
        near = [table.parent, *(Path(entry) for entry in entries if entry.is_dir())][:32]
    found = sniff(table, lambda cells: True)
    if found is None or len(found.names) > 64:
        return False
    rows = [row for _, row in found.sample[:4]]
    # A bare number is an image's name only under a heading that says so.
    has_ids = any({"id", "image", "file"} & set(words(cell)) for cell in (*found.names, *rows[0]))
    stems = {cell for row in rows for cell in row[:4] if cell and (has_ids or not cell.isdigit())}
    return any(is_image(cell) for row in rows for cell in row) or any(
        os.path.exists(f"{folder}/{stem}.{suffix}")  # noqa: PTH110 - Path.exists can raise
        for folder in near
        for stem in stems
        for suffix in ("png", "jpg", "jpeg", "tif")
    )


def _are_illustrations(files: Files, data: list[str]) -> bool:
    """Whether the images are a few pictures beside arrays, or beside tables of many more rows."""
    if not data or files.path.is_file() or len(files.images) > 10:
        return False
    if files.arrays:
        samples = any(not _is_labels(name) for name in files.arrays)
        return samples and not any("/" in name for name in files.images)
    sniffed = (sniff(files.root / name, is_data) for name in data)
    return any(table and len(table.sample) > 4 * len(files.images) + 4 for table in sniffed) and (
        not any(_lists_images(files.root / name) for name in data)
    )


def _is_labels(name: str) -> bool:
    return not {"labels", "y", "targets"}.isdisjoint(words(name))


def _tables_by_split(files: Files, names: list[str]) -> dict[str, str]:
    """Choose each split's table, train first."""
    if not any(map(split_of, names)):
        names = [name for name in names if not name.lower().endswith(".txt")] or names
    named = [(split, name) for name in names if (split := split_of(name))]
    named = named or [("train", name) for name in names]
    chosen = dict(named)
    apart = [name for _, name in named if _is_labels(name)]
    if len(chosen) < len(named) or (len(names) > 1 and (apart or "train" not in chosen)):
        raise NbgpuError(
            f"{files.path} holds several tables ({name_some(names, 6)}) that are not one each for "
            "train, valid and test. Pass the path of one, or join them with pandas and pass "
            "the arrays to nbgpu.preload."
        )
    return {split: chosen[split] for split in SPLITS if split in chosen}

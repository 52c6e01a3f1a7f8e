"""Which files a path stands for, and which reader they go to."""

import os
from pathlib import Path

from nbgpu._datasets import arrays, columns, images, tables
from nbgpu._datasets.contents import Contents, Request
from nbgpu._datasets.files import (
    Files,
    is_image,
    is_submission,
    left_out,
    name_some,
    split_of,
    walk,
    words,
)
from nbgpu._datasets.text_table import sniff
from nbgpu._errors import NbgpuError

_READS = (
    "load reads folders of images, numeric tables (.csv, .tsv, .txt), .npy, .npz and IDX files. "
    "Unpack an archive first; for other data, pass a Dataset to nbgpu.preload."
)


def find_files(path: Path) -> Files:
    """Every file whose change would change the result."""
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
    data_tables = [name for name in files.tables if not is_submission(name)]
    if files.path.is_file():
        data_tables = files.tables
    if files.images and not _are_illustrations(files, [*files.arrays, *data_tables]):
        return images.read_images(files, request)
    if files.arrays:
        contents = arrays.read_arrays(files, request)
        unused = [name for name in data_tables if not name.lower().endswith(".txt")]
    elif data_tables:
        chosen = _tables_by_split(files, data_tables)
        contents = tables.read_tables(
            {split: files.root / name for split, name in chosen.items()}, request
        )
        unused = [name for name in data_tables if name not in chosen.values()]
    else:
        found = f" It has {name_some(files.unreadable)}." if files.unreadable else ""
        raise NbgpuError(f"{files.path} holds no dataset.{found} {_READS}")
    contents.notes += left_out(files.path, [*unused, *files.images], "pass a path to load another")
    return contents


def _lists_images(table: Path) -> bool:
    """Whether its first rows name images, judged without walking what may be a vast folder."""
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
    """A few pictures lying right beside tables or arrays of many times their number of rows."""
    if not data or files.path.is_file() or len(files.images) > 10:
        return False
    if files.arrays:
        samples = any(not _is_labels(name) for name in files.arrays)
        return samples and not any("/" in name for name in files.images)
    sniffed = (sniff(files.root / name, columns.is_data) for name in data)
    return any(table and len(table.sample) > 4 * len(files.images) + 4 for table in sniffed) and (
        not any(_lists_images(files.root / name) for name in data)
    )


def _is_labels(name: str) -> bool:
    return not {"labels", "y", "targets"}.isdisjoint(words(name))


def _tables_by_split(files: Files, names: list[str]) -> dict[str, str]:
    """`{split: table}`, train first."""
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
    return {split: chosen[split] for split in ("train", "valid", "test") if split in chosen}

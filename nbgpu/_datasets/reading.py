"""Finds the files at a path, and gives them to the reader of their format."""

from pathlib import Path

from nbgpu._datasets.arrays import read_arrays
from nbgpu._datasets.contents import Contents, Request
from nbgpu._datasets.files import Files, walk
from nbgpu._datasets.images import read_images
from nbgpu._datasets.names import is_archive
from nbgpu._datasets.table_files import (
    is_labels,
    lists_images,
    open_numbers,
    open_table,
    tables_by_split,
)
from nbgpu._errors import NbgpuError

_READS = (
    "load reads folders of images, tables (.csv, .tsv, .txt, .parquet), .npy, .npz and IDX files. "
    "For other data, pass a Dataset to nbgpu.preload."
)


def find_files(path: Path) -> Files:
    """List every file whose change would change the result."""
    if path.is_dir():
        return walk(path)
    files = Files(path, path.parent)
    files.add(path.name)
    if not path.is_file() or not (files.tables or files.arrays):
        way_out = "Pass the folder that it is in." if files.images else _READS
        way_out = f"Unpack an archive first. {way_out}" if is_archive(path.name) else way_out
        raise NbgpuError(f"{path} is not a dataset. {way_out}")
    if files.tables and lists_images(files, path.name):
        files.images = walk(path.parent).images
    labels = path.name.replace("images", "labels").replace("idx3", "idx1")
    if "idx3" in path.name and path.with_name(labels).is_file():
        files.add(labels)
    return files


def read_files(files: Files, request: Request) -> Contents:
    """Give the files to the reader of their format."""
    tables = files.data_tables
    if files.images and not _are_illustrations(files):
        contents, unused = read_images(files, request), files.arrays
    elif files.arrays:
        contents = read_arrays(files, request)
        unused = [name for name in tables if not name.lower().endswith(".txt")] + files.images
    elif tables:
        from nbgpu._datasets.tables import read_tables  # pandas is slow to import

        chosen = tables_by_split(files)
        try:
            opened = {s: open_numbers(files, chosen[s], bool(request.features)) for s in chosen}
            contents = read_tables(opened, request)
        except NbgpuError as error:  # the real data may be in a file that cannot be read
            raise NbgpuError(" ".join([str(error), *files.unread()])) from error.__cause__
        unused = sorted(set(tables).difference(*chosen.values())) + files.images
    else:
        raise NbgpuError(" ".join([f"{files.path} holds no dataset.", *files.unread(), _READS]))
    contents.notes += files.left_out(unused, "pass its path to load it") + files.unread()
    return contents


def _are_illustrations(files: Files) -> bool:
    """Whether the images are a few pictures beside arrays, or beside tables of many more rows."""
    if files.path.is_file() or len(files.images) > 10:
        return False
    if files.arrays:
        samples = any(not is_labels(name) for name in files.arrays)
        return samples and not any("/" in name for name in files.images)
    tables = (open_table(files, [name]) for name in files.data_tables)
    return any(table and len(table.sample) > 4 * len(files.images) + 4 for table in tables) and (
        not any(lists_images(files, name) for name in files.data_tables)
    )

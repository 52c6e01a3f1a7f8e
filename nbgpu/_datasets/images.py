"""A folder of images, whose labels are in its folders' names or in a table."""

from collections import Counter
from pathlib import Path

import numpy as np

from nbgpu._datasets import image_stack
from nbgpu._datasets.contents import Contents, Request
from nbgpu._datasets.files import Files, is_submission, left_out, name_some, split_of
from nbgpu._datasets.image_folders import ByFolder, sort_by_folder
from nbgpu._datasets.image_lists import Entry, ImageIndex, ImageList, open_list
from nbgpu._datasets.image_stack import Listing
from nbgpu._datasets.labels import encode_labels
from nbgpu._errors import NbgpuError

_MAX_TABLES = 12  # more in one folder are annotations, one to an image


def read_images(files: Files, request: Request) -> Contents:
    index = ImageIndex(files.images if files.tables else [])
    lists = _open_lists(files, index)
    try:
        by_folder = sort_by_folder(files)
    except NbgpuError:
        if not lists:
            raise
        by_folder = ByFolder({}, [])
    chosen = files.path.is_file() or request.label is not None
    if lists and (chosen or _lists_give_labels(lists, index, by_folder, request)):
        listings, notes = _listings_from_lists(lists, index, files, request)
        contents = image_stack.decode_splits(listings, files, request)
        contents = encode_labels(contents.splits, notes + contents.notes)
    else:
        _check_nothing_is_missed(files, by_folder, request)
        contents = image_stack.decode_splits(by_folder.listings, files, request)
        numbers = {name: number for number, name in enumerate(by_folder.classes)}
        for split in contents.splits.values():
            if split.labels is not None:
                split.labels = np.array([numbers[name] for name in split.labels], np.int64)
        contents.classes = by_folder.classes or None
        contents.notes += by_folder.notes
    contents.notes += left_out(
        files.path, files.unreadable + files.arrays, "load reads no such image"
    )
    return contents


def _open_lists(files: Files, index: ImageIndex) -> list[ImageList]:
    crowded = Counter(name.rpartition("/")[0] for name in files.tables)
    names = [name for name in files.tables if crowded[name.rpartition("/")[0]] <= _MAX_TABLES]
    lists = []
    for name in names:
        try:
            lists.append(open_list(files, name, index))
        except NbgpuError:
            if not name.lower().endswith(".txt"):  # notes need not be tables
                raise
    # Kaggle's sample submission has made-up labels, but gives the order of the test images.
    return sorted(filter(None, lists), key=lambda found: is_submission(found.name))


def _lists_give_labels(
    lists: list[ImageList], index: ImageIndex, by_folder: ByFolder, request: Request
) -> bool:
    """Whether the tables give the labels. Class folders stand unless a table disagrees."""
    lists = [found for found in lists if not is_submission(found.name)]
    if len(by_folder.classes) < 2:
        return bool(lists)
    for found in lists:
        rows = [(index.find(row[found.file_column]), row) for _, row in found.table.rows()]
        placed = [(images[0].rpartition("/")[0], row) for images, row in rows if len(images) == 1]
        if 10 * len(placed) < sum(len(listing.labels) for listing in by_folder.listings.values()):
            continue  # numbers in some other table that happen to be files' names
        classes = set(by_folder.classes)
        of_folder = [(next((p for p in f.split("/") if p in classes), None), r) for f, r in placed]
        agreeing = [
            column
            for column in found.other_columns
            if _one_to_one({(name, row[column]) for name, row in of_folder if name})
        ]
        try:
            column = found.label_column(request)
        except NbgpuError:
            if not agreeing:
                raise
            continue
        if column is not None and column not in agreeing:
            return True
        if found.other_columns and not agreeing:
            by_folder.notes.append(
                f"The classes are the folders' names ({name_some(by_folder.classes)}). To take them "
                f"from {found.table.path} instead, pass one of its columns as label=."
            )
    return False


def _one_to_one(pairs: set[tuple[str, str]]) -> bool:
    return len(pairs) == len({left for left, _ in pairs}) == len({right for _, right in pairs})


def _listings_from_lists(
    lists: list[ImageList], index: ImageIndex, files: Files, request: Request
) -> tuple[dict[str, Listing], list[str]]:
    entries: dict[str, Entry] = {}
    for found in lists:
        if is_submission(found.name):
            for _, row in found.table.rows():
                for image in index.find(row[found.file_column], "test")[:1]:
                    entries.setdefault(image, Entry(image, "test", None))
            continue
        for entry in found.entries(index, _label_column(found, request), request.decimal):
            earlier = entries.get(entry.image)
            if (
                earlier
                and None not in (earlier.label, entry.label)
                and earlier.label != entry.label
            ):
                raise NbgpuError(
                    f"{found.table.path} gives {entry.image} the label {entry.label!r}, but it "
                    f"already has {earlier.label!r}. Keep one label for each image, or pass the "
                    "path of one table."
                )
            if earlier:  # one table may give the split, and another the label
                split = earlier.split if entry.split == "train" else entry.split
                entry = Entry(entry.image, split, earlier.label or entry.label)
            entries[entry.image] = entry
    unlisted = [image for image in files.images if image not in entries]
    if files.path.is_file():
        folders = {image.rpartition("/")[0] for image in entries}
        beside = [image for image in unlisted if image.rpartition("/")[0] in folders]
        return _listings(entries, files), left_out(files.path, beside, "it does not list them")
    for image in unlisted:
        if split_of(image.rpartition("/")[0]) != "test":
            raise NbgpuError(
                f"{lists[0].table.path} does not list {files.locate(image)}. Add a line for it, "
                "or pass the table's own path to load only the images that it lists."
            )
        entries[image] = Entry(image, "test", None)
    return _listings(entries, files), []


def _label_column(found: ImageList, request: Request) -> int | None:
    column = found.label_column(request)
    if column is None and found.other_columns and split_of(found.name) != "test":
        names = [found.table.names[at] if found.table.header else at for at in found.other_columns]
        raise NbgpuError(
            f"{found.table.path} does not say which column holds the labels. "
            f"Pass one as label=: {name_some(map(repr, names), 12)}."
        )
    return column


def _listings(entries: dict[str, Entry], files: Files) -> dict[str, Listing]:
    listings = {}
    for split in ("train", "valid", "test"):
        members = [entry for entry in entries.values() if entry.split == split]
        labels = [entry.label for entry in members if entry.label is not None]
        if 0 < len(labels) < len(members):
            raise NbgpuError(
                f"In {files.path}, some {split} images have labels and these have none: "
                f"{name_some(entry.image for entry in members if entry.label is None)}. "
                "Label them, or pass the path of the table that lists the rest."
            )
        if members:
            listings[split] = Listing([entry.image for entry in members], labels)
    return listings


def _check_nothing_is_missed(files: Files, by_folder: ByFolder, request: Request) -> None:
    """A table beside unsorted images is meant to label them, even if it fails to."""
    tables = [name for name in files.tables if not is_submission(name)]
    tables = [name for name in tables if Path(name).suffix != ".txt" or "label" in Path(name).stem]
    if tables and len(by_folder.classes) < 2:
        raise NbgpuError(
            f"{files.locate(tables[0])} names none of the images, such as {files.images[0]}. "
            "Give it a column of their file names, or pass the path of the table or of the "
            "images' own folder."
        )
    if request.label is not None:
        raise NbgpuError(f"{files.path} has no table that lists its images. Leave label= out.")

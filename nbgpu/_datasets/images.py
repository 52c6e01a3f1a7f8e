"""Reads images, whose labels are their folders' names unless a table says otherwise."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nbgpu._datasets.columns import named_label
from nbgpu._datasets.contents import Contents, Request
from nbgpu._datasets.files import Files
from nbgpu._datasets.image_folders import find_masks, listings_from_folders
from nbgpu._datasets.image_lists import (
    ImageList,
    describe,
    listings_from_lists,
    open_lists,
    without_zeros,
)
from nbgpu._datasets.image_stack import Listing, decode_splits
from nbgpu._datasets.labels import encode_labels
from nbgpu._datasets.names import is_submission, name_some, split_of
from nbgpu._errors import NbgpuError


def read_images(files: Files, request: Request) -> Contents:
    """Decode every image, and label it by its folder or by the tables that list it."""
    if request.features:
        raise NbgpuError(f"The samples of {files.path} are its images. Leave features= out.")
    masks = find_masks(files.images)
    files = replace(files, images=[name for name in files.images if name not in masks])
    lists = open_lists(files)
    try:
        listings, notes = listings_from_folders(files)
    except NbgpuError:
        if not any(found.name in files.data_tables for found in lists):
            raise
        listings, notes = {}, []
    labels = [label for listing in listings.values() for label in listing.labels]
    classes = sorted(set(labels))  # the order of torchvision's ImageFolder and of fastai
    chosen = files.path.is_file() or request.label is not None
    if lists and (chosen or _lists_give_labels(lists, labels, request, notes)):
        listings, notes = listings_from_lists(lists, files, request)
        contents, used = decode_splits(listings, files, request), {found.name for found in lists}
        contents.roles = describe(lists, request)
        encode_labels(contents, request)
    else:
        _check_no_table_is_missed(files, classes, request)
        roles, used = _folder_roles(listings), set()
        for listing in listings.values():
            if classes and (name := _label_from_lists(listing, lists, classes, files, notes)):
                roles["label"] += f", and {name} for {listing.folder}"
                used.add(name)
        contents = decode_splits(listings, files, request)
        contents.roles, contents.classes = roles, classes or None
        numbers = {name: number for number, name in enumerate(classes)}
        for split in contents.splits.values():
            if split.labels is not None:
                split.labels = np.array([numbers[name] for name in split.labels], np.int64)
    if unused := [name for name in files.data_tables if name not in used]:
        contents.roles["not used"] = f"{name_some(unused)} (no label was taken from there)"
    why = "masks; to train on them, pass a Dataset to nbgpu.preload"
    contents.notes += notes + files.left_out(sorted(masks), why)
    return contents


def vouch_for(entry: Contents, files: Files) -> Contents | None:
    """A cache entry that lacks its roles, if it is of plain folders, whose reading is unchanged."""
    if files.tables or files.arrays or files.unreadable or find_masks(files.images):
        return None
    listings, _ = listings_from_folders(files)
    if listings.keys() != entry.splits.keys():
        return None
    for name, split in entry.splits.items():
        split.origin = listings[name].folder
    return replace(entry, roles=_folder_roles(listings))


def _folder_roles(listings: dict[str, Listing]) -> dict[str, str]:
    if first := next((listing for listing in listings.values() if listing.labels), None):
        return {"label": f"the folder's name, such as {first.labels[0]!r} for {first.names[0]}"}
    return {"label": "none, since there is no folder for each class and no table of labels"}


def _label_from_lists(
    listing: Listing, lists: list[ImageList], classes: list[str], files: Files, notes: list[str]
) -> str | None:
    """Label an unsorted split from a table's column of the other splits' classes; give its name."""
    known = {without_zeros(name): name for name in classes}
    for found in lists:
        if listing.labels or is_submission(found.name) or not found.other_columns:
            continue
        rows = {images[0]: row for images, row in found.matches(split_of(listing.folder)) if images}
        if rows.keys().isdisjoint(listing.names):
            continue
        columns = {
            at: [known.get(without_zeros(rows[name][at]), "") for name in listing.names]
            for at in (found.other_columns if rows.keys() >= set(listing.names) else [])
        }
        fitting = [at for at in columns if all(columns[at])]
        # Numbers may match by chance, so they count only under a label's name.
        if not all(name.isdigit() for name in classes) and len(fitting) == 1:
            label: int | None = fitting[0]
        else:
            label = named_label(found.table, fitting)
        if label is not None:
            listing.labels = columns[label]
            return found.name
        why = f"it lists images in {listing.folder}, but not each one's class; try label="
        notes += files.left_out([found.name], why)
    return None


def _lists_give_labels(
    lists: list[ImageList], folder_labels: list[str], request: Request, notes: list[str]
) -> bool:
    """Whether the tables give the labels. Class folders stand unless a table disagrees."""
    lists, classes = [found for found in lists if not is_submission(found.name)], set(folder_labels)
    if len(classes) < 2:
        return bool(lists)
    for found in lists:
        rows = [(images[0], row) for images, row in found.matches() if len(images) == 1]
        if 10 * len(rows) < len(folder_labels):
            continue  # numbers in some other table that happen to be files' names
        folders = ((image.split("/")[:-1], row) for image, row in rows)
        classed = [(next((p for p in path if p in classes), None), row) for path, row in folders]
        agreeing = []
        for at in found.other_columns:
            pairs = {(name, row[at]) for name, row in classed if name}
            if len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):
                agreeing.append(at)
        try:
            column = found.label_column(request)
        except NbgpuError:
            if not agreeing:
                raise
            continue
        if column is not None and column not in agreeing:
            return True
        if found.other_columns and not agreeing:
            notes.append(
                f"The classes are the folders' names ({name_some(sorted(classes))}). To take "
                f"them from {found.table.path} instead, pass one of its columns as label=."
            )
    return False


def _check_no_table_is_missed(files: Files, classes: list[str], request: Request) -> None:
    """Refuse a table beside unsorted images: it is meant to label them, even if it fails to."""
    tables = [
        name for name in files.data_tables if name[-4:] != ".txt" or "label" in Path(name).stem
    ]
    if tables and len(classes) < 2:
        raise NbgpuError(
            f"{files.locate(tables[0])} names none of the images, such as {files.images[0]}. "
            "Give it a column of their file names, or pass the path of the table or of the "
            "images' own folder."
        )
    if request.label is not None:
        raise NbgpuError(f"{files.path} has no table that lists its images. Leave label= out.")

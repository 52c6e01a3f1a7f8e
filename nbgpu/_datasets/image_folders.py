"""Reads a folder of images, whose labels are its folders' names unless a table says otherwise."""

from pathlib import Path

import numpy as np

from nbgpu._datasets.contents import Contents, Request, encode_labels
from nbgpu._datasets.files import SPLITS, Files, is_submission, name_some, split_in_name, words
from nbgpu._datasets.image_file import Listing, decode_splits
from nbgpu._datasets.image_lists import ImageList, listings_from_lists, open_lists
from nbgpu._errors import NbgpuError

Folder = tuple[str, ...]

# A lone folder with such a name holds images without saying what they show.
_NO_CLASS = {"images", "image", "imgs", "img", "photos", "pictures", "data", "files", "unknown"}
_NO_CLASS |= {"png", "jpg", "jpeg", "all", "dummy", "none", "nolabel"}


def read_images(files: Files, request: Request) -> Contents:
    """Decode every image, and label it by its folder or by the tables that list it."""
    lists = open_lists(files)
    try:
        listings, notes = _listings_from_folders(files)
    except NbgpuError:
        if not any(found.name in files.data_tables for found in lists):
            raise
        listings, notes = {}, []
    labels = [label for listing in listings.values() for label in listing.labels]
    classes = sorted(set(labels))  # the order of torchvision's ImageFolder and of fastai
    chosen = files.path.is_file() or request.label is not None
    if lists and (chosen or _lists_give_labels(lists, labels, request, notes)):
        listings, notes = listings_from_lists(lists, files, request)
        contents = decode_splits(listings, files, request)
        contents = encode_labels(contents.splits, contents.notes)
    else:
        _check_no_table_is_missed(files, classes, request)
        contents = decode_splits(listings, files, request)
        contents.classes, numbers = classes or None, {name: n for n, name in enumerate(classes)}
        for split in contents.splits.values():
            if split.labels is not None:
                split.labels = np.array([numbers[name] for name in split.labels], np.int64)
    notes += files.left_out(files.unreadable + files.arrays, "load reads no such image")
    contents.notes += notes
    return contents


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


def _listings_from_folders(files: Files) -> tuple[dict[str, Listing], list[str]]:
    """Read `class/`, `split/class/` and `class/split/`, however deeply they are wrapped."""
    grouped: dict[str, list[str]] = {}
    for name in files.images:
        grouped.setdefault(name.rpartition("/")[0], []).append(name)
    images = {tuple(filter(None, folder.split("/"))): names for folder, names in grouped.items()}
    depth = _split_depth(list(images))
    if depth is None:
        return {"train": _by_class(images, set(), files)}, []
    parts: dict[str, dict[Folder, list[str]]] = {}
    outside: list[str] = []
    for folder, names in images.items():
        if len(folder) > depth and split_in_name(folder[depth]):
            parts.setdefault(folder[depth], {})[folder[:depth] + folder[depth + 1 :]] = names
        else:
            outside += names
    notes = files.left_out(outside, "outside the train, valid and test folders")
    listings: dict[str, Listing] = {}
    for split, name in _split_folders(list(parts), files, notes).items():
        known = set(listings["train"].labels) if "train" in listings else set()
        listings[split] = _by_class(parts[name], known, files)
    return listings, notes


def _split_depth(folders: list[Folder]) -> int | None:
    """How deep the split folders lie. One `train` among `bus` and `car` is a class."""
    for depth in range(max(map(len, folders))):
        deep = [folder for folder in folders if len(folder) > depth]
        names = {folder[depth] for folder in deep}
        splits = {name: split for name in names if (split := split_in_name(name))}
        kinds = set(splits.values())
        inside = {f[depth + 1] for f in deep if f[depth] in splits and len(f) > depth + 1}
        if len(kinds) == 1 and len(set(filter(None, map(split_in_name, inside)))) > 1:
            continue  # a wrapper around the real splits
        # `test tube` and `steam train` are splits only if nothing else fits.
        bare = {split for name, split in splits.items() if name.isalnum()}
        mostly_bare = len(bare) > 1 and len(names) <= 2 * len(splits)
        if len(inside) > 1 or mostly_bare or len(kinds) == len(names):
            return depth
    return None


def _split_folders(names: list[str], files: Files, notes: list[str]) -> dict[str, str]:
    """Choose each split's folder, train first."""
    chosen: dict[str, str] = {}
    for name in names:
        other = chosen.setdefault(split := split_in_name(name) or "train", name)
        if other != name:
            raise NbgpuError(
                f"{files.path} has both {other} and {name}, and only one can be the {split} "
                "split. Rename or move one, or pass the path of the one that you want."
            )
    if extra := chosen.pop("extra", None):
        if "test" in chosen and "valid" not in chosen:
            chosen["valid"] = chosen.pop("test")
        if chosen.setdefault("test", extra) != extra:
            notes += files.left_out([extra], "there are three splits without it")
    return {split: chosen[split] for split in SPLITS if split in chosen}


def _by_class(images: dict[Folder, list[str]], known: set[str], files: Files) -> Listing:
    """List one split. Its classes are the first folders that differ; deeper ones are theirs."""
    [folder, *others] = images
    generic = not folder or split_in_name(folder[-1]) or _NO_CLASS & set(words(folder[-1]))
    if not others and generic and not known & set(folder):
        return Listing(images[folder])
    levels = [set(names) for names in zip(*images, strict=False)]
    depth = next(
        (at for at, names in enumerate(levels) if len(names) > 1 or names <= known), len(levels)
    )
    depth = depth if others else min(depth, len(folder) - 1)
    listing = Listing()
    for folder, names in images.items():
        if len(folder) <= depth:
            raise NbgpuError(
                f"In {files.path}, {name_some(names)} lie beside the class folders, in none "
                "of them. Move each into its class's folder, or out of the dataset."
            )
        if known and folder[depth] not in known:
            raise NbgpuError(
                f"{files.locate(names[0])} is in the class {folder[depth]!r}, which the training "
                f"images lack (they have {name_some(sorted(known), 10)}). Rename or remove its "
                "folder, or pass the path of the training folder."
            )
        listing.names += names
        listing.labels += [folder[depth]] * len(names)
    return listing

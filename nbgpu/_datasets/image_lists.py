"""Tables that list images, with or without their labels."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace

from nbgpu._datasets.columns import find_label, is_missing_label, no_such_column
from nbgpu._datasets.contents import Request
from nbgpu._datasets.files import Files, is_image, is_submission, left_out, name_some, split_of
from nbgpu._datasets.image_file import Listing
from nbgpu._datasets.text_table import ANY_LABEL_NAME, Row, TextTable, simplify, sniff
from nbgpu._errors import NbgpuError

_SPLIT_COLUMNS = {"split", "set", "dataset", "datasets", "subset", "usage", "partition", "isvalid"}
_FILE_WORDS = ("file", "path", "image", "img", "name", "id")

_MAX_TABLES = 12  # more in one folder are annotations, one to an image


class ImageIndex:
    """Finds the images that a cell may mean: by path or name, with or without the suffix."""

    def __init__(self, images: list[str]) -> None:
        self._by_name: dict[str, list[str]] = {}
        for image in images:
            name = _folded(image.rpartition("/")[2])
            for key in {name, _stem_key(name.rpartition(".")[0])}:
                self._by_name.setdefault(key, []).append(image)

    def find(self, cell: str, split: str | None = None) -> list[str]:
        parts = _folded(cell).replace("\\", "/").split("/")
        found = self._by_name.get(_stem_key(parts[-1]), [])
        if len(found) < 2:
            return found

        def closeness(image: str) -> tuple[int, bool, bool]:
            pairs = zip(_folded(image).split("/")[-2::-1], parts[-2::-1], strict=False)
            folder, _, name = image.rpartition("/")
            exact = cell.endswith((name, name.rpartition(".")[0]))
            return sum(a == b for a, b in pairs), split_of(folder) == (split or "train"), exact

        best = max(map(closeness, found))
        return [image for image in found if closeness(image) == best]


@dataclass(frozen=True)
class Entry:
    image: str
    split: str
    label: str | None


@dataclass(frozen=True)
class ImageList:
    name: str
    table: TextTable
    file_column: int
    split_column: int | None

    @property
    def other_columns(self) -> list[int]:
        names = [simplify(name) for name in self.table.names]
        taken = (self.file_column, self.split_column)
        saved_index = ("", "unnamed0", "index", "id")
        return [i for i, name in enumerate(names) if i not in taken and name not in saved_index]

    def label_column(self, request: Request) -> int | None:
        """The column asked for, or named as labels are, or else the only other one."""
        others = self.other_columns
        found = find_label(self.table, request.label, self.file_column)
        if found is None and request.label is not None and split_of(self.name) != "test":
            raise no_such_column(self.table, request.label)
        return others[0] if found is None and request.label is None and len(others) == 1 else found

    def entries(self, index: ImageIndex, label_at: int | None, decimal: str | None) -> list[Entry]:
        entries = [self._entry(index, row, label_at) for row in self.table.rows()]
        labels = {entry.label for entry in entries if entry.label}
        with_comma = sorted(label for label in labels if "," in label)
        if not with_comma or not all(re.fullmatch(r"-?\d+(,\d+)?", label) for label in labels):
            return entries
        if decimal != ",":
            raise NbgpuError(
                f"In {self.table.path}, the label {with_comma[0]!r} could be an amount or two "
                "classes. For amounts, pass decimal=','. For classes, separate them with a space."
            )
        return [replace(e, label=e.label and e.label.replace(",", ".")) for e in entries]

    def _entry(self, index: ImageIndex, row: Row, label_at: int | None) -> Entry:
        number, cells = row
        where, cell = f"{self.table.path}, line {number:,}", cells[self.file_column]
        split = split_of(self.name)
        if self.split_column is not None:
            split = _parse_split(cells[self.split_column], self.table.names[self.split_column])
            if split is None:
                raise NbgpuError(
                    f"{where}: {cells[self.split_column]!r} is not a split. "
                    "Write train, valid or test."
                )
        found = index.find(cell, split)
        if not found:
            raise NbgpuError(f"{where}: there is no image {cell!r}. Add it, or remove the line.")
        if len(found) > 1:
            raise NbgpuError(
                f"{where}: {cell!r} could be {name_some(found)}. Write the path in full."
            )
        split = split or split_of(found[0].rpartition("/")[0]) or "train"
        label = None if label_at is None else cells[label_at]
        if label is not None and is_missing_label(label):
            if split != "test":
                raise NbgpuError(f"{where}: {cell} has no label. Fill it in, or remove the line.")
            label = None
        return Entry(found[0], split, label)


def open_list(files: Files, name: str, index: ImageIndex) -> ImageList | None:
    """The table as a list of images, if one of its columns mostly names them."""
    table = sniff(
        files.root / name, lambda row: any(is_image(c) or index.find(c) for c in row[:64])
    )
    if table is None:
        return None
    names = [simplify(name) for name in table.names]

    def likelihood(column: int) -> tuple[bool, bool, bool, int]:
        named = Counter(cells[column] for _, cells in table.sample if index.find(cells[column]))
        most = 2 * len(named) >= len(table.sample) or 2 * named.total() > len(table.sample) > 0
        suffixed = any("." in cell for cell in named)
        most = most and names[column] not in ANY_LABEL_NAME
        return most, suffixed, any(word in names[column] for word in _FILE_WORDS), len(named)

    column = max(range(min(len(names), 64)), key=likelihood)
    if not any(likelihood(column)[:2]):
        return None
    split_column = next(
        (
            at
            for at, heading in enumerate(names)
            if heading in _SPLIT_COLUMNS and _parse_split(table.sample[0][1][at], heading)
        ),
        None,
    )
    return ImageList(name, table, column, split_column)


def _parse_split(cell: str, heading: str) -> str | None:
    if simplify(heading) == "isvalid":  # fastai's convention
        return {"true": "valid", "1": "valid", "false": "train", "0": "train"}.get(cell.lower())
    return split_of(cell)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _stem_key(stem: str) -> str:
    """Spreadsheets turn the id 00042 into 42."""
    return stem.lstrip("0") or "0" if stem.isdigit() else stem


def open_lists(files: Files, index: ImageIndex) -> list[ImageList]:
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


def listings_from_lists(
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

"""Finds images' splits and labels in the tables that list them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from posixpath import basename, dirname

from nbgpu._datasets.cells import is_missing_label
from nbgpu._datasets.columns import find_column, list_columns, named_label
from nbgpu._datasets.contents import Request
from nbgpu._datasets.files import Files
from nbgpu._datasets.image_stack import Listing
from nbgpu._datasets.names import SPLITS, is_image, is_submission, name_some, split_of
from nbgpu._datasets.table import ANY_LABEL_NAME, Table, simplify
from nbgpu._datasets.table_files import open_table
from nbgpu._errors import NbgpuError

_SPLIT_COLUMNS = {"split", "set", "dataset", "datasets", "subset", "usage", "partition", "isvalid"}
_FILE_WORDS = ("file", "path", "image", "img", "name", "id")
_MAX_TABLES = 12  # more in one folder are annotations, one to an image

Entry = tuple[str, str, str | None]  # an image, its split and its label


class ImageIndex:
    """Finds the images that a cell may mean: by path or name, with or without the suffix."""

    def __init__(self, images: list[str]) -> None:
        self._by_name: dict[str, list[str]] = {}
        for image in images:
            name = _folded(basename(image))
            for key in {name, without_zeros(name.rpartition(".")[0])}:
                self._by_name.setdefault(key, []).append(image)

    def find(self, cell: str, split: str | None = None) -> list[str]:
        """The images of that name whose folders best match the cell's, and then the split."""
        parts = _folded(cell).replace("\\", "/").split("/")
        found = self._by_name.get(without_zeros(parts[-1]), [])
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
class ImageList:
    """A table in which one column names images."""

    name: str
    table: Table
    index: ImageIndex
    file_column: int
    split_column: int | None

    @property
    def other_columns(self) -> list[int]:
        """The columns that could hold labels."""
        names, taken = map(simplify, self.table.names), (self.file_column, self.split_column)
        saved_index = ("", "unnamed0", "index", "id")
        return [at for at, name in enumerate(names) if at not in taken and name not in saved_index]

    def label_column(self, request: Request) -> int | None:
        """The column asked for, or named as labels are, or else the only other one."""
        if request.label is None:
            among = [at for at in range(len(self.table.names)) if at != self.file_column]
            found, others = named_label(self.table, among), self.other_columns
            return others[0] if found is None and len(others) == 1 else found
        with suppress(*[NbgpuError] if split_of(self.name) == "test" else []):
            return find_column(self.table, request.label)
        return None

    def matches(self, split: str | None = None) -> Iterator[tuple[list[str], list[str]]]:
        """For each row, the images that it may mean and its cells."""
        for _, cells in self.table.rows():
            yield self.index.find(cells[self.file_column], split), cells

    def entries(self, request: Request) -> list[Entry]:
        """Every row, each of which must name exactly one image."""
        table, column = self.table, self.label_column(request)
        if column is None and self.other_columns and split_of(self.name) != "test":
            raise NbgpuError(
                f"{table.path} does not say which column holds the labels. "
                f"Pass one as label=: {list_columns(table, self.other_columns, 12)}."
            )
        entries = [self._entry(place, cells, column) for place, cells in table.rows()]
        labels = {label for _, _, label in entries if label}
        with_comma = sorted(label for label in labels if "," in label)
        if not with_comma or not all(re.fullmatch(r"-?\d+(,\d+)?", label) for label in labels):
            return entries
        if request.decimal != ",":
            raise NbgpuError(
                f"In {table.path}, the label {with_comma[0]!r} could be an amount or two "
                "classes. For amounts, pass decimal=','. For classes, separate them with a space."
            )
        return [(name, split, label and label.replace(",", ".")) for name, split, label in entries]

    def _entry(self, place: str, cells: list[str], label_column: int | None) -> Entry:
        where, cell = f"{self.table.path}, {place}", cells[self.file_column]
        split = split_of(self.name)
        if (at := self.split_column) is not None:
            split = _parse_split(cells[at], self.table.names[at])
            if split is None:
                raise NbgpuError(f"{where}: {cells[at]!r} is no split. Use train, valid or test.")
        found = self.index.find(cell, split)
        if not found:
            raise NbgpuError(f"{where}: there is no image {cell!r}. Add it, or remove the line.")
        if len(found) > 1:
            raise NbgpuError(f"{where}: {cell!r} could be {name_some(found)}. Write the full path.")
        split = split or split_of(dirname(found[0])) or "train"
        if label_column is not None and not is_missing_label(cells[label_column]):
            return found[0], split, cells[label_column]
        if label_column is not None and split != "test":
            raise NbgpuError(f"{where}: {cell} has no label. Fill it in, or remove the line.")
        return found[0], split, None


def open_lists(files: Files) -> list[ImageList]:
    """The tables that list images, with Kaggle's sample submission last."""
    index = ImageIndex(files.images if files.tables else [])
    per_folder, lists = Counter(map(dirname, files.tables)), []
    for name in sorted(files.tables, key=is_submission):
        try:
            if per_folder[dirname(name)] <= _MAX_TABLES:
                lists.append(_open_list(files, name, index))
        except NbgpuError:
            if not name.lower().endswith(".txt"):  # notes need not be tables
                raise
    return list(filter(None, lists))


def _open_list(files: Files, name: str, index: ImageIndex) -> ImageList | None:
    """The table as a list of images, if one of its columns mostly names them."""
    table = open_table(
        files, [name], lambda row: any(is_image(c) or index.find(c) for c in row[:64])
    )
    if table is None:
        return None
    names, rows = [simplify(name) for name in table.names], len(table.sample)

    def likelihood(column: int) -> tuple[bool, bool, bool, int]:
        named = Counter(cell for cell in table.sample_cells(column) if index.find(cell))
        most = 2 * len(named) >= rows or 2 * named.total() > rows
        suffixed = any("." in cell for cell in named)
        most = most and names[column] not in ANY_LABEL_NAME
        return most, suffixed, any(word in names[column] for word in _FILE_WORDS), len(named)

    column = max(range(min(len(names), 64)), key=likelihood)
    if not any(likelihood(column)[:2]):
        return None
    named = [at for at, heading in enumerate(names) if heading in _SPLIT_COLUMNS]
    splits = (at for at in named if _parse_split(table.sample[0][1][at], names[at]))
    return ImageList(name, table, index, column, next(splits, None))


def listings_from_lists(
    lists: list[ImageList], files: Files, request: Request
) -> tuple[dict[str, Listing], list[str]]:
    """Each split's images and labels as the tables give them, and notes on what is left out."""
    splits: dict[str, str] = {}
    labels: dict[str, str] = {}
    for found in lists:
        if is_submission(found.name):  # its labels are made up, but it orders the test images
            for images, _ in found.matches("test"):
                if images:
                    splits.setdefault(images[0], "test")
            continue
        for image, split, label in found.entries(request):
            if label is not None and labels.setdefault(image, label) != label:
                raise NbgpuError(
                    f"{found.table.path} gives {image} the label {label!r}, but it already has "
                    f"{labels[image]!r}. Keep one label for each image, or pass the path of "
                    "one table."
                )
            if image not in splits or split != "train":  # one table may give only the labels
                splits[image] = split
    unlisted, notes = [image for image in files.images if image not in splits], []
    if files.path.is_file():
        folders = set(map(dirname, splits))
        beside = [image for image in unlisted if dirname(image) in folders]
        unlisted, notes = [], files.left_out(beside, "it does not list them")
    for image in unlisted:
        if split_of(dirname(image)) != "test":
            raise NbgpuError(
                f"{lists[0].table.path} does not list {files.locate(image)}. Add a line for it, "
                "or pass the table's own path to load only the images that it lists."
            )
        splits[image] = "test"
    listings = {}
    for split in SPLITS:
        names = [image for image in splits if splits[image] == split]
        unlabelled = [image for image in names if image not in labels]
        if 0 < len(unlabelled) < len(names):
            raise NbgpuError(
                f"In {files.path}, some {split} images have labels and these have none: "
                f"{name_some(unlabelled)}. Label them, or pass the path of the table that lists "
                "the rest."
            )
        if names:
            listings[split] = Listing(names, [labels[image] for image in names if image in labels])
    return listings, notes


def describe(lists: list[ImageList], request: Request) -> dict[str, str]:
    """The roles of the columns of the table that gives the labels."""
    for found in sorted(lists, key=lambda found: split_of(found.name) == "test"):
        if not is_submission(found.name) and (label := found.label_column(request)) is not None:
            table, rest = found.table, [at for at in found.other_columns if at != label]
            taken = {"label": label, "images": found.file_column, "splits": found.split_column}
            roles = {
                role: f"column {table.option(at)!r} of {found.name}"
                for role, at in taken.items()
                if at is not None
            }
            return roles | ({"unused": f"column {list_columns(table, rest)}"} if rest else {})
    return {"label": "none, since the tables only list the images"}


def _parse_split(cell: str, heading: str) -> str | None:
    if simplify(heading) == "isvalid":  # fastai's convention
        return {"true": "valid", "1": "valid", "false": "train", "0": "train"}.get(cell.lower())
    return split_of(cell)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def without_zeros(stem: str) -> str:
    """An id without its leading zeros, since spreadsheets turn 00042 into 42."""
    return stem.lstrip("0") or "0" if stem.isdigit() else stem

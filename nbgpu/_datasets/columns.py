"""Works out what each column of a table is: a feature, a pixel, the label or an index."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from nbgpu._datasets.files import name_some
from nbgpu._datasets.text_table import LABEL_NAMES, TextTable, simplify
from nbgpu._errors import NbgpuError

_NUMERAL = re.compile(r"[-+−]?(\d[\d.,'’\s]*|[.,]\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)  # noqa: RUF001
_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|#n/a|null|none|[-?]|", re.IGNORECASE)
_PIXEL = re.compile(r"(pixel|pix|px)\d+|\d+x\d+")
_ID_NAMES = {"id", "index", "idx", "row", "rowid", "rownumber", "imageid", "sampleid"}
_DIGIT_PIXELS = 784
_BYTES = frozenset(range(256))


@dataclass(frozen=True)
class Columns:
    """A table, and the positions of its features and its label."""

    table: TextTable
    features: list[int]
    label: int | None
    side: int | None  # the width and height, if the features are an image's pixels
    notes: list[str]

    def has_fractions(self) -> bool:
        """Whether the features hold fractions, as pixels do that were scaled before saving."""
        cells = set(self.table.sample_cells(*self.features))
        return any(re.search("[.,]", cell) and not _as_bytes([cell]) for cell in cells)


def is_number(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(cell))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_missing_label(cell: str) -> bool:
    """Whether a label is missing. A class may well be called `none`."""
    return is_missing(cell) and cell.lower() not in ("none", "-", "null")


def is_data(cells: list[str]) -> bool:
    """Whether a row has enough numbers to be data, even beside an id and a label."""
    others = [cell for cell in cells if not cell.isdigit() and not is_number(cell)]
    numbers, text = len(cells) - len(others), sum(not is_missing(cell) for cell in others)
    return numbers > 0 and text <= max(numbers, len(cells) * 3 // 4)


def find_label(table: TextTable, label: str | int | None, ignore: int | None = None) -> int | None:
    """The column asked for, or else the one whose name says that it is the label."""
    names = table.names
    if isinstance(label, int):
        return label % len(names) if -len(names) <= label < len(names) else None
    keys = ["" if at == ignore else simplify(name) for at, name in enumerate(names)]
    if label is not None:
        found = [at for at, name in enumerate(names) if name == label]
        found = found or [at for at, key in enumerate(keys) if key == simplify(label)]
    else:
        tiers = LABEL_NAMES[:-1] if "z" in keys else LABEL_NAMES  # beside z, y is a coordinate
        matches = ([at for at, key in enumerate(keys) if key in tier] for tier in tiers)
        found = next(filter(None, matches), [])
    if len(found) > 1:
        raise NbgpuError(
            f"{table.path} has several columns that could be the label: "
            f"{name_some(repr(names[at]) for at in found)}. "
            f"Choose one by name or position, such as label={found[0]}."
        )
    return found[0] if found else None


def no_such_column(table: TextTable, label: str | int) -> NbgpuError:
    return NbgpuError(
        f"{table.path} has no column {label!r}. Pass as label= a position from 0 to "
        f"{len(table.names) - 1}, or one of: {name_some(map(repr, table.names), 12)}."
    )


def assign_columns(
    table: TextTable, asked: str | int | None = None, held_out: TextTable | None = None
) -> Columns:
    """Give each column its role. The label is the one `asked` for, or one that `held_out` lacks."""
    table, notes = _with_numbered_header(table)
    names, (line, first) = table.names, table.sample[0]
    under_title = line > 1 and not table.header
    if under_title and table.separator == "," and re.fullmatch(r"\d+,\d+", ",".join(first)):
        notes.append(
            f"{table.path} was read as two columns under a title. If {','.join(first)} is one "
            "number, write it with a point."
        )
    label = find_label(table, asked)
    indexes = [at for at in range(len(names)) if at != label and _is_index(table, at)]
    features = [at for at in range(len(names)) if at != label and at not in indexes]
    if label is None and asked is None:
        label = _infer_label(table, features, held_out)
        features = [at for at in features if at != label]
    if not features:
        besides = name_some(names)
        raise NbgpuError(f"{table.path} has no columns of numbers besides {besides}. Add some.")
    named_pixels = all(_PIXEL.fullmatch(simplify(names[at])) for at in features)
    if named_pixels:  # some tools sort columns as text: pixel1, pixel10, pixel100
        features.sort(key=lambda at: [int(n) for n in re.findall(r"\d+", names[at])])
    side = math.isqrt(len(features))
    if named_pixels and side > 1 and side * side == len(features):
        return Columns(table, features, label, side, notes)
    if len(features) == _DIGIT_PIXELS and _as_bytes(table.sample_cells(*features)) - {0, 1}:
        return Columns(table, features, label, side, notes)
    if named_pixels:
        notes.append(
            f"{table.path} has {len(features):,} pixel columns, which make no square image. "
            "They are served as they stand, one row of numbers for each sample."
        )
    if ids := [repr(names[at]) for at in indexes if simplify(names[at]) in _ID_NAMES - {"index"}]:
        why = "a column that only names the rows"
        notes.append(f"Left out of {table.path}: {name_some(ids)} ({why}).")
    return Columns(table, features, label, None, notes)


def match_columns(table: TextTable, train: Columns) -> Columns:
    """Find the training columns in another split's table, in any order and maybe unlabelled."""
    table, _ = _with_numbered_header(table)
    names, train_names = ([simplify(name) for name in t.names] for t in (table, train.table))
    wanted = [train_names[at] for at in train.features]
    kept = [at for at in range(len(names)) if not _is_index(table, at)]
    if len(kept) == len(wanted) and not (table.header and train.table.header):
        return replace(train, table=table, features=kept, label=None)
    if names == train_names:
        return replace(train, table=table)
    places = {name: at for at, name in enumerate(names)}
    label = None if train.label is None else places.get(train_names[train.label])
    given = [names[at] for at in kept if at != label]
    if sorted(given) != sorted(wanted) or len(set(given)) < len(given):
        raise NbgpuError(
            f"{table.path} and {train.table.path} differ in their columns: "
            f"{name_some(sorted(set(given) ^ set(wanted))) or 'some names come twice'}. "
            "If one of these is the label, pass it as label=; or load each file by itself."
        )
    return replace(train, table=table, features=[places[name] for name in wanted], label=label)


def check_columns(columns: Columns, asked: str | int | None) -> None:
    """Refuse a missing label column, or a column of text, before the long read."""
    table = columns.table
    if asked is not None and columns.label is None:
        raise no_such_column(table, asked)
    for at in columns.features:
        cells = table.sample_cells(at)
        if not any(map(is_number, cells)) and (text := [c for c in cells if not is_missing(c)]):
            name = table.names[at] if table.header else at
            raise NbgpuError(
                f"{table.path}, column {name!r} holds text, such as {text[0]!r}. "
                f"If it is the label, pass label={name!r}. Otherwise drop it or encode it as "
                "numbers with pandas, and pass the arrays to nbgpu.preload."
            )


def _with_numbered_header(table: TextTable) -> tuple[TextTable, list[str]]:
    """Take a first row of 0, 1, 2 for pandas' default header, or give a note if it may be data."""
    (line, first), *rest = table.sample
    if table.header or not rest or len(first) < 2 or first != table.names:
        return table, []
    all_digits = all(cell.isdigit() for _, cells in rest for cell in cells)
    if not all_digits or (len(first) > 16 and rest[0][1][0] != str(len(first))):
        return replace(table, header=first, sample=rest), []
    return table, [f"{table.path}, line {line} was read as data. If it is a header, remove it."]


def _is_index(table: TextTable, column: int) -> bool:
    """Whether a column is a saved index or an id, which would be a useless or leaking feature."""
    if not table.header:
        return False
    name, cells = simplify(table.header[column]), table.sample_cells(column)
    if re.fullmatch(r"unnamed0\d*", name) or (not name and column == 0):
        return not any(re.fullmatch(r"-?\d*[.,]\d*[1-9]", cell) for cell in cells)
    return (not name and not any(cells)) or (name in _ID_NAMES and len(set(cells)) == len(cells))


def _infer_label(table: TextTable, features: list[int], held_out: TextTable | None) -> int | None:
    """The label that no name gives away: the column that `held_out` lacks, or a digit's."""
    there = held_out and _with_numbered_header(held_out)[0].header
    if table.header and there:
        shared = set(map(simplify, there))
        only_here = [at for at in features if simplify(table.header[at]) not in shared]
        if len(only_here) == 1:
            return only_here[0]
    if len(features) != _DIGIT_PIXELS + 1:
        return None
    if not _as_bytes(table.sample[0][1][features[1] : features[-1]]):
        return None
    # The label is first or last. An image's corner is blank, or brighter than a class's number.
    likely = []
    for end in (features[0], features[-1]):
        cells = table.sample_cells(end)
        blank = sum(_as_bytes([cell]) == {0} for cell in cells)
        if max(_as_bytes(cells), default=255) < 100 and 2 * blank <= len(cells):
            likely.append(end)
    if len(likely) != 1:
        raise NbgpuError(
            f"{table.path} looks like 28×28 images and a label, but does not say which column "
            "the label is. Pass label=0 for the first, or label=-1 for the last."
        )
    return likely[0]


def _as_bytes(cells: Iterable[str]) -> set[float]:
    """The cells' values if all are whole numbers from 0 to 255, such as `7` or `7,0`; else none."""
    try:
        values = {float(cell.replace(",", ".")) for cell in set(cells)}
    except ValueError:
        return set()
    return values if values <= _BYTES else set()

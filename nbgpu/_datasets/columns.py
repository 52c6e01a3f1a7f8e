"""What each column of a numeric table is: a feature, a pixel, the label or a row's number."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbgpu._datasets.contents import Request
from nbgpu._datasets.files import left_out, name_some
from nbgpu._datasets.text_table import LABEL_NAMES, TextTable, simplify
from nbgpu._errors import NbgpuError

_PIXEL = re.compile(r"(pixel|pix|px)\d+|\d+x\d+")
_ROW_NAMES = {"id", "index", "idx", "row", "rowid", "rownumber", "imageid", "sampleid"}
_DIGIT_PIXELS = 784

_NUMERAL = re.compile(r"[-+−]?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?")  # noqa: RUF001
_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|#n/a|null|none|[-?]|", re.IGNORECASE)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234: a thousand or so, or one?
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}'’\s]\d{{3}})+([{mark}]\d*)?")  # noqa: RUF001
    for mark, other in (".,", ",.")
}
_BYTES = frozenset(range(256))
_TRUTH = {"true": 1.0, "false": 0.0}


def label_column(
    names: Sequence[str], label: str | int | None, source: object, ignore: int | None = None
) -> int | None:
    """The column asked for, or else the one whose name says that it is the label."""
    if isinstance(label, int):
        return label % len(names) if -len(names) <= label < len(names) else None
    plains = ["" if index == ignore else simplify(name) for index, name in enumerate(names)]
    if label is not None:
        found = [index for index, name in enumerate(names) if name == label]
        found = found or [index for index, name in enumerate(plains) if name == simplify(label)]
    else:
        # `label` and `target` side by side is a question; `label` beside `y` is not.
        strong = set().union(*LABEL_NAMES[:3])
        tiers = [strong, *LABEL_NAMES[3 : -1 if "z" in plains else None]]
        matches = ([index for index, name in enumerate(plains) if name in tier] for tier in tiers)
        found = next(filter(None, matches), [])
    if len(found) > 1:
        raise NbgpuError(
            f"{source} has several columns that could be the label: "
            f"{name_some(repr(names[index]) for index in found)}. "
            f"Choose one by name or position, such as label={found[0]}."
        )
    return found[0] if found else None


def no_such_column(source: object, label: object, names: Sequence[str]) -> NbgpuError:
    return NbgpuError(
        f"{source} has no column {label!r}. Pass as label= a position from 0 to {len(names) - 1}, "
        f"or one of: {name_some(map(repr, names), 12)}."
    )


@dataclass(frozen=True)
class Columns:
    table: TextTable
    features: list[int]
    label: int | None
    side: int | None  # the width and height, if the features are an image's pixels
    notes: list[str]

    @property
    def feature_names(self) -> list[str]:
        names = self.table.names
        return [simplify(names[index]) for index in self.features]


def is_data(cells: list[str]) -> bool:
    """Enough numbers to be a row of data, even beside a row's name and a label."""
    numbers = sum(map(is_number, cells))
    text = sum(not is_number(cell) and not is_missing(cell) for cell in cells)
    return numbers > 0 and text <= max(numbers, len(cells) * 3 // 4)


def assign_columns(table: TextTable, request: Request, held_out: Columns | None = None) -> Columns:
    """`held_out`, if given, is an unlabelled table: the column that it lacks is the label."""
    table, notes = _with_numbered_header(table)
    names = table.names
    line, first = table.sample[0]
    if (
        line > 1
        and not table.header
        and table.separator == ","
        and len(first) == 2
        and all(map(str.isdigit, first))
    ):
        notes.append(
            f"{table.path} was read as two columns under a title. If {','.join(first)} is one "
            "number, write it with a point."
        )
    label = label_column(names, request.label, table.path)
    skipped = [index for index in range(len(names)) if index != label and _is_index(table, index)]
    features = [index for index in range(len(names)) if index != label and index not in skipped]
    if label is None and request.label is None:
        label = _infer_label(table, features, held_out)
        features = [index for index in features if index != label]
    if not features:
        raise NbgpuError(
            f"{table.path} has no columns of numbers besides {name_some(names)}. Add some."
        )
    named_pixels = all(_PIXEL.fullmatch(simplify(names[index])) for index in features)
    if named_pixels:  # some tools sort columns as text: pixel1, pixel10, pixel100
        features.sort(key=lambda index: [int(n) for n in re.findall(r"\d+", names[index])])
    side = _image_side(table, features, named_pixels)
    if named_pixels and not side:
        notes.append(
            f"{table.path} has {len(features):,} pixel columns, which make no square image. "
            "They are served as they stand, one row of numbers for each sample."
        )
    if not side:
        ids = [
            repr(names[i])
            for i in skipped
            if not re.fullmatch(r"(unnamed\d+|index)?", simplify(names[i]))
        ]
        notes += left_out(table.path, ids, "a column that only names the rows")
    return Columns(table, features, label, side, notes)


def match_columns(table: TextTable, train: Columns) -> Columns:
    """Another split's table, whose columns may come in another order, and without the label."""
    table, _ = _with_numbered_header(table)
    names, wanted = [simplify(name) for name in table.names], train.feature_names
    kept = [index for index in range(len(names)) if not _is_index(table, index)]
    if len(kept) == len(wanted) and not (table.header and train.table.header):
        return replace(train, table=table, features=kept, label=None, notes=[])
    if names == [simplify(name) for name in train.table.names]:
        return replace(train, table=table, notes=[])
    label_name = None if train.label is None else simplify(train.table.names[train.label])
    label = names.index(label_name) if label_name in names else None
    given = [names[index] for index in kept if index != label]
    if sorted(given) != sorted(wanted) or len(set(given)) < len(given):
        raise NbgpuError(
            f"{table.path} and {train.table.path} differ in their columns: "
            f"{name_some(sorted(set(given) ^ set(wanted))) or 'some names come twice'}. "
            "If one of these is the label, pass it as label=; or load each file by itself."
        )
    places = {name: index for index, name in enumerate(names)}
    return replace(train, table=table, features=[places[n] for n in wanted], label=label, notes=[])


def check_columns(columns: Columns, request: Request) -> None:
    """Refuse a missing label column, or a column of text, before the long read."""
    table = columns.table
    if request.label is not None and columns.label is None:
        raise no_such_column(table.path, request.label, table.names)
    for index in columns.features:
        cells = [row[index] for _, row in table.sample if not is_missing(row[index])]
        if cells and not any(map(is_number, cells)):
            name = table.names[index] if table.header else index
            raise NbgpuError(
                f"{table.path}, column {name!r} holds text, such as {cells[0]!r}. "
                f"If it is the label, pass label={name!r}. Otherwise drop it or encode it as "
                "numbers with pandas, and pass the arrays to nbgpu.preload."
            )


def _with_numbered_header(table: TextTable) -> tuple[TextTable, list[str]]:
    """pandas calls unnamed columns 0, 1, 2, which reads like a row of data."""
    (line, first), *rest = table.sample
    counts = [str(index) for index in range(len(first))]
    if table.header or not rest or len(first) < 2 or first != counts:
        return table, []
    below = [cell for _, cells in rest for cell in cells]
    if not all(map(str.isdigit, below)) or (len(first) > 16 and rest[0][1][0] != str(len(first))):
        return replace(table, header=first, sample=rest), []
    return table, [f"{table.path}, line {line} was read as data. If it is a header, remove it."]


def _is_index(table: TextTable, index: int) -> bool:
    """A saved index or an id, which would be a useless or a leaking feature."""
    if not table.header:
        return False
    name = simplify(table.header[index])
    cells = [cells[index] for _, cells in table.sample]
    if not any(cells) and not name:
        return True
    if re.fullmatch(r"unnamed0\d*", name) or (not name and index == 0):
        return not any(re.fullmatch(r"-?\d*[.,]\d*[1-9]", cell) for cell in cells)
    return name in _ROW_NAMES and len(set(cells)) == len(cells)


def _infer_label(table: TextTable, features: list[int], held_out: Columns | None) -> int | None:
    if held_out and table.header and held_out.table.header:
        there = set(held_out.feature_names)
        only_here = [index for index in features if simplify(table.header[index]) not in there]
        if len(only_here) == 1:
            return only_here[0]
    if len(features) != _DIGIT_PIXELS + 1:
        return None
    # Digits with the label first or last. An image's corner is blank, or brighter than a class.
    ends = {end: [cells[end] for _, cells in table.sample] for end in (features[0], features[-1])}
    if not all(map(is_byte, table.sample[0][1][features[1] : features[-1]])):
        return None
    likely = [
        end
        for end, cells in ends.items()
        if all(map(is_byte, cells))
        and max(map(_amount, cells)) < 100
        and 2 * sum(not _amount(cell) for cell in cells) <= len(cells)
    ]
    if len(likely) != 1:
        raise NbgpuError(
            f"{table.path} looks like 28×28 images and a label, but does not say which column "
            "the label is. Pass label=0 for the first, or label=-1 for the last."
        )
    return likely[0]


def _image_side(table: TextTable, features: list[int], named_pixels: bool) -> int | None:
    side = math.isqrt(len(features))
    if side < 2 or side * side != len(features):
        return None
    if named_pixels:
        return side
    cells = {row[index] for _, row in table.sample for index in features}
    bright = all(map(is_byte, cells)) and max(map(_amount, cells)) > 1
    return side if len(features) == _DIGIT_PIXELS and bright else None


def _amount(cell: str) -> float:
    return float(cell.replace(",", "."))


def is_number(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(cell)) or cell.lower() in _TRUTH


def is_byte(cell: str) -> bool:
    """A whole number from 0 to 255, be it written `7`, `7,0` or `7.000e+00`."""
    try:
        return float(cell.replace(",", ".")) in _BYTES
    except ValueError:
        return False


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_missing_label(cell: str) -> bool:
    """A class may well be called `none`."""
    return is_missing(cell) and cell.lower() not in ("none", "-", "null")


def value(cell: str, mark: str | None) -> float:
    """Raises ValueError. With no known mark, a point is one and a comma is refused."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if cell.lower() in _TRUTH:
        return _TRUTH[cell.lower()]
    if not _NUMERAL.fullmatch(cell):
        raise ValueError(cell)
    if mark is None and "," in cell:
        marks = _marks_shown(cell)
        if marks != {"."}:
            raise ValueError(cell)
    mark = mark or "."
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^-\d{mark}]", "", cell)
    elif mark == "," and "." in cell:
        raise ValueError(cell)
    return float(cell.replace(mark, "."))


def decimal_mark(table: TextTable, columns: list[int]) -> str | None:
    """The mark that the first rows prove, or None if they show none."""
    first: dict[str, tuple[int, str]] = {}
    doubtful = None
    for number, cells in table.sample:
        for cell in (cells[column] for column in columns):
            if ("," in cell or "." in cell) and is_number(cell):
                for mark in _marks_shown(cell):
                    first.setdefault(mark, (number, cell))
                if _EITHER.fullmatch(cell) and ("," in cell or table.separator == ";"):
                    doubtful = doubtful or (number, cell)
    if len(first) == 2:
        (line, cell), (other_line, other) = first.values()
        raise NbgpuError(
            f"{table.path} mixes decimal marks: {cell!r} on line {line}, {other!r} on line "
            f"{other_line}. Write them all one way."
        )
    if doubtful and not first:
        raise NbgpuError(
            f"{table.path}, line {doubtful[0]}: {doubtful[1]!r} could have decimals or thousands. "
            "Say which is the decimal mark with decimal='.' or decimal=','."
        )
    return next(iter(first), None)


def _marks_shown(cell: str) -> set[str]:
    """The decimal mark that one number proves: `1,5` and `1.234.567` both prove the comma."""
    marks = re.findall("[.,]", cell)
    if not marks or _EITHER.fullmatch(cell):
        return set()
    repeated = marks.count(marks[-1]) > 1
    return {".,"[marks[-1] == "."] if repeated else marks[-1]}

"""Works out what each column of a table is: a feature, a pixel, the label or an id."""

import math
import re
from dataclasses import dataclass, replace

from nbgpu._datasets.cells import as_bytes, is_missing, is_number
from nbgpu._datasets.contents import Request
from nbgpu._datasets.names import name_some, words
from nbgpu._datasets.table import LABEL_NAMES, Table, simplify
from nbgpu._datasets.text_table import TextTable
from nbgpu._errors import NbgpuError
from nbgpu._units import plural

_PIXEL = re.compile(r"(pixel|pix|px)\d+|\d+x\d+")
_ID_NAMES = {"id", "index", "idx", "row", "rowid", "rownumber", "imageid", "sampleid"}
_DIGIT_PIXELS = 784
_LONG_COUNT = 20  # fewer rows may count up by chance


@dataclass(frozen=True)
class Columns:
    """A table, the positions of its features and its label, and what to tell the user of them."""

    table: Table
    features: list[int]
    label: int | None
    side: int | None  # the width and height, if the features are an image's pixels
    notes: list[str]
    roles: dict[str, str]

    def has_fractions(self) -> bool:
        """Whether the features hold fractions, as pixels do that were scaled before saving."""
        cells = set(self.table.sample_cells(*self.features))
        return any(re.search("[.,]", cell) and not as_bytes([cell]) for cell in cells)


def find_column(table: Table, asked: str | int) -> int:
    """The column with this position or name, in any spelling."""
    names = table.names
    if isinstance(asked, int):
        found = [asked % len(names)] if -len(names) <= asked < len(names) else []
    else:
        found = [at for at, name in enumerate(names) if name == asked]
        found = found or [at for at, name in enumerate(names) if simplify(name) == simplify(asked)]
    if len(found) != 1:
        raise NbgpuError(
            f"{table.path} has {'more than one' if found else 'no'} column {asked!r}. Pass a "
            f"position from 0 to {len(names) - 1}, or one of: {name_some(map(repr, names), 12)}."
        )
    return found[0]


def named_label(table: Table, among: list[int]) -> int | None:
    """The column whose name says that it is the label."""
    keys = {at: simplify(table.names[at]) for at in among}
    tiers = LABEL_NAMES[:-1] if "z" in keys.values() else LABEL_NAMES  # y is then a coordinate
    found = next(filter(None, ([at for at in keys if keys[at] in tier] for tier in tiers)), [])
    if len(found) > 1:
        raise _which_label(table, found)
    return found[0] if found else None


def list_columns(table: Table, columns: list[int], shown: int = 8) -> str:
    return name_some((repr(table.option(at)) for at in columns), shown)


def assign_columns(table: Table, request: Request, held_out: Table | None = None) -> Columns:
    """Give each column its role, or refuse and name the option that would."""
    table, notes = _with_numbered_header(table)
    every = list(range(len(table.names)))
    chosen = [find_column(table, name) for name in request.features or ()]
    ids = [at for at in every if at not in chosen and _is_id(table, at)]
    if request.label is None:
        label, why = _find_label(table, [at for at in every if at not in ids + chosen], held_out)
    else:
        label, why = find_column(table, request.label), "as you asked"
    if label in chosen:
        raise NbgpuError(f"{request.label!r} is the label, so take it out of features=.")
    features = chosen or [at for at in every if at != label and at not in ids]
    _check_numbers(table, features, label)
    named_pixels = all(_PIXEL.fullmatch(simplify(table.names[at])) for at in features)
    if named_pixels:  # some tools sort columns as text: pixel1, pixel10, pixel100
        features.sort(key=lambda at: [int(n) for n in re.findall(r"\d+", table.names[at])])
    side = math.isqrt(len(features))
    digits = len(features) == _DIGIT_PIXELS and as_bytes(table.sample_cells(*features)) - {0, 1}
    pixels = digits or (named_pixels and side > 1 and side * side == len(features))
    if named_pixels and not pixels:
        notes.append(
            f"{table.path} has {len(features):,} pixel columns, which make no square image. "
            "They are served as they stand, one row of numbers for each sample."
        )
    rest = sorted(set(every) - {*features, label})
    roles = {
        "features": ("the pixels " if pixels else "") + list_columns(table, features),
        "label": why if label is None else f"column {table.option(label)!r}, {why}",
    }
    named_ids = [
        at for at in rest if not re.fullmatch(r"|index|unnamed.*", simplify(table.names[at]))
    ]
    if named_ids and not chosen and not pixels:
        notes.append(
            f"Left out of {table.path}: {list_columns(table, named_ids)} (it only names the "
            "rows; features= can keep it)."
        )
    elif rest:
        why = "not in features=" if chosen else "it only names the rows"
        roles["unused"] = f"column {list_columns(table, rest)} ({why})"
    if not chosen and _counts_rows(table, features[0]):
        notes.append(
            f"In {table.path}, column {table.option(features[0])!r} counts the rows, but is "
            "served as a feature. To leave it out, list the others in features=."
        )
    if isinstance(table, TextTable) and (above := table.first_line - 1 - bool(table.header)):
        roles["skipped"] = f"{plural(above, 'line')} above the data (titles or empty rows)"
    return Columns(table, features, label, side if pixels else None, notes, roles)


def match_columns(table: Table, train: Columns, request: Request) -> Columns:
    """Find the training columns in another split's table, in any order and maybe unlabelled."""
    table, _ = _with_numbered_header(table)
    names, train_names = ([simplify(name) for name in t.names] for t in (table, train.table))
    wanted = [train_names[at] for at in train.features]
    kept = [at for at, name in enumerate(names) if name in wanted or not _is_id(table, at)]
    if len(kept) == len(wanted) and not (table.header and train.table.header):
        return replace(train, table=table, features=kept, label=None)
    if names == train_names:
        return replace(train, table=table)
    places = {name: at for at, name in enumerate(names)}
    label = None if train.label is None else places.get(train_names[train.label])
    given = [names[at] for at in kept if at != label]
    given = [name for name in given if name in wanted or not request.features]
    if sorted(given) != sorted(wanted) or len(set(given)) < len(given) or not table.header:
        raise NbgpuError(
            f"{table.path} and {train.table.path} differ in their columns: "
            f"{name_some(sorted(set(given) ^ set(wanted))) or 'some names come twice'}. "
            "Pass the label as label= and the columns that both have as features=."
        )
    return replace(train, table=table, features=[places[name] for name in wanted], label=label)


def _check_numbers(table: Table, features: list[int], label: int | None) -> None:
    """Refuse columns of text before the long read, and offer those that would do."""
    columns = {at: table.sample_cells(at) for at in features}
    filled = {at: [cell for cell in columns[at] if not is_missing(cell)] for at in features}
    text = [at for at in features if filled[at] and not any(map(is_number, filled[at]))]
    if features and not text:
        return
    whole = [table.option(at) for at in features if all(map(is_number, columns[at]))]
    cause = f"has no columns of numbers besides {name_some(table.names)}"
    ways = ["make the features numbers with pandas and load the DataFrame"]
    if text:
        cause = f"has text in {list_columns(table, text)}, such as {filled[text[0]][0][:40]!r}"
    if whole:
        ways.insert(0, f"keep only the numbers with features=[{name_some(map(repr, whole), 40)}]")
    if text and label is None:
        ways.insert(0, f"pass label={table.option(text[-1])!r} if that is the label")
    raise NbgpuError(f"{table.path} {cause}. You can {', or '.join(ways)}.")


def _with_numbered_header(table: Table) -> tuple[Table, list[str]]:
    """Take a first row of 0, 1, 2 for pandas' default header, or give a note if it may be data."""
    (place, first), *rest = table.sample
    if table.header or not isinstance(table, TextTable):
        return table, []
    if (
        table.first_line > 1
        and table.separator == ","
        and re.fullmatch(r"\d+,\d+", ",".join(first))
    ):
        doubt = f"If {','.join(first)} is one number, write it with a point."
        return table, [f"{table.path} was read as two columns under a title. {doubt}"]
    if not rest or len(first) < 2 or first != table.names:
        return table, []
    all_digits = all(cell.isdigit() for _, cells in rest for cell in cells)
    if not all_digits or (len(first) > 16 and rest[0][1][0] != str(len(first))):
        return replace(table, header=first, sample=rest, first_line=table.first_line + 1), []
    return table, [f"{table.path}, {place} was read as data. If it is a header, remove it."]


def _is_id(table: Table, column: int) -> bool:
    """Whether a column is a saved index or an id, which would be a useless or leaking feature."""
    if not table.header:
        return False
    heading, cells = table.header[column], table.sample_cells(column)
    name, whole = simplify(heading), not any(re.fullmatch(r"-?\d*[.,]\d*[1-9]", c) for c in cells)
    if re.fullmatch(r"unnamed0\d*", name) or (not name and column == 0):
        return whole
    if name in ("classid", "labelid") or len(set(cells)) < len(cells):
        return not name and not any(cells)
    return name in _ID_NAMES or (whole and "id" in words(heading)) or not (name or any(cells))


def _counts_rows(table: Table, column: int) -> bool:
    cells = table.sample_cells(column)
    counts = ([str(n + start) for n in range(len(cells))] for start in (0, 1))
    return len(cells) >= _LONG_COUNT and cells in counts


def _find_label(table: Table, among: list[int], held_out: Table | None) -> tuple[int | None, str]:
    """The label, and what gave it away: that `held_out` lacks it, its name, or a digit's form."""
    if table.header and held_out and (there := _with_numbered_header(held_out)[0].header):
        shared = set(map(simplify, there))
        if only_here := [at for at in among if simplify(table.header[at]) not in shared]:
            label = named_label(table, only_here) if only_here[1:] else only_here[0]
            if label is None:
                raise _which_label(table, only_here)
            return label, "which the held-out table lacks"
    if (label := named_label(table, among)) is not None:
        return label, "going by its name"
    if len(among) != _DIGIT_PIXELS + 1 or not as_bytes(table.sample[0][1][among[1] : among[-1]]):
        return None, "none, since no column is named like one (label= chooses it)"
    # The label is first or last. An image's corner is blank, or brighter than a class's number.
    likely = []
    for end in (among[0], among[-1]):
        cells = table.sample_cells(end)
        blank = sum(as_bytes([cell]) == {0} for cell in cells)
        if max(as_bytes(cells), default=255) < 100 and 2 * blank <= len(cells):
            likely.append(end)
    if len(likely) != 1:
        raise _which_label(table, [among[0], among[-1]])
    return likely[0], "the one beside 28×28 pixels"


def _which_label(table: Table, columns: list[int]) -> NbgpuError:
    return NbgpuError(
        f"{table.path} has several columns that could be the label: {list_columns(table, columns)}"
        f". Choose one by name or position, such as label={columns[0]}."
    )

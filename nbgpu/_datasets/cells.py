"""What a cell's text means: a number written one way or another, or a missing value."""

import math
import re

from nbgpu._datasets.table import Table
from nbgpu._datasets.text_table import TextTable
from nbgpu._errors import NbgpuError

_NUMERAL = re.compile(r"[-+−]?(\d[\d.,'’\s]*|[.,]\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)  # noqa: RUF001
_MOST_GROUPS = 6  # of thousands. More spaces make a list, such as an image's pixels in one cell
_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|#n/a|null|none|[-?]|", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a thousand or so, or one?
# A number for each decimal mark. pandas' own `thousands=` would read 1,5 as 15.
_GROUPED = r"[1-9]\d?\d?([%s'\u2019\s]\d{3})+"
_NUMBER = {
    mark: re.compile(rf"[-+]?(?=.?\d)(\d*|{_GROUPED % other})([{mark}]\d*)?(e[-+]?\d+)?")
    for mark, other in (".,", ",.")
}


def is_number(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(cell)) and cell.count(" ") <= _MOST_GROUPS


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_missing_label(cell: str) -> bool:
    """Whether a label is missing. A class may well be called `none`."""
    return is_missing(cell) and cell.lower() not in ("none", "-", "null")


def is_data(cells: list[str]) -> bool:
    """Whether a row has enough numbers to be data, even beside an id and a label."""
    others = [cell for cell in cells if not cell.isdigit() and not is_number(cell)]
    numbers, text = len(cells) - len(others), sum(not is_missing(cell) for cell in others)
    return numbers > 0 and text <= max(numbers, len(cells) * 7 // 8)


def to_number(cell: str, decimal: str | None) -> float:
    """Read what pandas leaves as text, such as grouped thousands or `True`. NaN if no number."""
    cell, mark = cell.strip().replace("\N{MINUS SIGN}", "-").lower(), decimal or "."
    unclear = decimal is None and "," in cell and _AMBIGUOUS.fullmatch(cell)
    if unclear or not _NUMBER[mark].fullmatch(cell):
        return {"true": 1, "false": 0}.get(cell, math.nan)
    return float(re.sub(rf"[^-e\d{mark}]", "", cell).replace(mark, "."))


def as_bytes(cells: list[str]) -> set[float]:
    """The cells' values if all are whole numbers from 0 to 255, such as `7` or `7,0`; else none."""
    try:
        values = {float(cell.replace(",", ".")) for cell in set(cells)}
    except ValueError:
        return set()
    return values if values.issubset(range(256)) else set()


def find_decimal_mark(table: Table, columns: list[int]) -> str | None:
    """The decimal mark that the first rows prove, or None if they show none."""
    proofs: dict[str, str] = {}
    ambiguous = []
    for place, cells in table.sample:
        for cell in (cells[column] for column in columns):
            if cell.isdigit() or not is_number(cell) or not (marks := re.findall("[.,]", cell)):
                continue
            if not _AMBIGUOUS.fullmatch(cell):
                mark = marks[-1]
                if marks.count(mark) > 1:  # 1.234.567 proves the comma
                    mark = "," if mark == "." else "."
                proofs.setdefault(mark, f"{cell!r} on {place}")
            elif "," in cell or (isinstance(table, TextTable) and table.separator == ";"):
                ambiguous.append(f"{place}: {cell!r}")
    if len(proofs) == 2:
        both = ", ".join(proofs.values())
        raise NbgpuError(f"{table.path} mixes decimal marks: {both}. Write them all one way.")
    if ambiguous and not proofs:
        raise NbgpuError(
            f"{table.path}, {ambiguous[0]} could have decimals or thousands. "
            "Say which is the decimal mark with decimal='.' or decimal=','."
        )
    return next(iter(proofs), None)

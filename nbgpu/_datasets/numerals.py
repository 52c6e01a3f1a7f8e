"""Numbers as they are written: decimal commas, grouped thousands, typographic minus signs."""

import re

from nbgpu._datasets.text_table import TextTable
from nbgpu._errors import NbgpuError

_NUMERAL = re.compile(r"[-+−]?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?")  # noqa: RUF001
_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|#n/a|null|none|[-?]|", re.IGNORECASE)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234: a thousand or so, or one?
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}'’\s]\d{{3}})+([{mark}]\d*)?")  # noqa: RUF001
    for mark, other in (".,", ",.")
}
_BYTES = frozenset(range(256))
_TRUTH = {"true": 1.0, "false": 0.0}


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

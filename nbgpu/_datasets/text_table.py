"""Delimited text as people and spreadsheets save it: its encoding, separator, header and rows."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from nbgpu._datasets.files import damaged, open_bytes, words
from nbgpu._errors import NbgpuError

# Names that say "label", the plainest first.
LABEL_NAMES = (
    {"label", "labels"},
    {"target", "targets"},
    {"class", "classes", "classname", "classlabel", "labelname"},
    {"classid", "labelid"},
    {"species", "breed", "digit", "outcome", "diagnosis", "category", "variety"},
    {"y"},
)

MAX_LINE = 16_000_000
SPACES = " "  # as a separator, any run of spaces and tabs

Row = tuple[int, list[str]]  # a line's number, and its cells

_HEAD_LINES = 200
_BLOCK_CHARACTERS = 1_000_000
_NAMING = set().union(*LABEL_NAMES)
_EMPTY = re.compile(r'[\s,;|"\x1a]*$|# |#$')  # an empty row, or a comment
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def simplify(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return "".join(words(name)) or name


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("nbgpu-windows-1252", _as_windows_1252)


@dataclass(frozen=True)
class TextTable:
    path: Path
    separator: str
    header: list[str] | None  # as wide as the rows
    sample: list[Row]  # the first rows of data

    @property
    def names(self) -> list[str]:
        return self.header or [str(index) for index in range(len(self.sample[0][1]))]

    def blocks(self) -> Iterator[tuple[int, list[str]]]:
        """The data's lines, many at a time, each block with the number of its first line."""
        with _open_text(self.path) as text:
            number = self.sample[0][0]
            for _ in range(number - 1):
                text.readline()
            while block := text.read(_BLOCK_CHARACTERS) + _line(text, self.path):
                lines, quotes = io.StringIO(block).readlines(), block.count('"')
                for _ in range(_HEAD_LINES):  # never cut inside a quoted cell
                    if quotes % 2 and (line := _line(text, self.path)):
                        lines.append(line)
                        quotes += line.count('"')
                yield number, lines
                number += len(lines)

    def rows_of(self, first: int, lines: list[str]) -> Iterator[Row]:
        """A block's rows, less the empty ones, each exactly as wide as the table."""
        width = len(self.names)
        for number, cells in _parse(self.path, lines, self.separator, first):
            if any(cells) and not _EMPTY.match(lines[number - first]):
                if any(cells[width:]) or len(cells) < width:
                    raise NbgpuError(
                        f"{self.path}, line {number:,} has {len(cells):,} cells, but the table "
                        f"has {width:,} columns. Mend or remove that line."
                    )
                yield number, cells[:width]

    def rows(self) -> Iterator[Row]:
        for first, lines in self.blocks():
            yield from self.rows_of(first, lines)


def filled(lines: list[str]) -> list[str]:
    return [line for line in lines if not _EMPTY.match(line)]


def sniff(path: Path, is_data: Callable[[list[str]], bool]) -> TextTable | None:
    """Work out a table's form from its first lines; None if `is_data` accepts none of them."""
    lines = _head(path)
    separator = _separator(path, lines)
    # numpy.savetxt writes the header as a comment.
    parsed = _parse(path, [re.sub(r"^#( |$)", "", line) for line in lines], separator, 1)
    rows = [(number, cells) for number, cells in parsed if any(cells)]
    body = [(number, cells) for number, cells in rows if not _EMPTY.match(lines[number - 1])]
    data = [(number, cells) for number, cells in body if is_data(cells)]
    naming = [row for row in data if _names(row[1])]
    if len(naming) == 1 and not any(_names(cells) for n, cells in rows if n < naming[0][0]):
        data.remove(naming[0])  # more than one, or one under a header, is a label's value
    if not data:
        return None
    # A title may hold a number too, so the data starts with the first row that is like the most.
    forms = [(_used(cells), *(is_data([cell]) for cell in cells[:16])) for _, cells in data]
    usual = max(reversed(forms), key=Counter(forms).__getitem__)
    width, first_usual = usual[0], data[forms.index(usual)][0]
    above = [row for row in rows if row[0] < first_usual and row not in data]
    header_line, header = _header(above, width, lines)
    if header and len(header) < width and lines[first_usual - 1].startswith('"'):
        header = ["", *header]  # R names no column for its quoted row names
    if header:
        start, width = next(number for number, _ in body if number > header_line), len(header)
    else:  # a short or spoilt first row must not pass for a title
        start = next(
            n
            for n, cells in data
            if n == first_usual or is_data(cells[:1]) or _used(cells) >= width
        )
    sample = [(number, (cells + [""] * width)[:width]) for number, cells in body if number >= start]
    return TextTable(path, separator, header, sample)


def _header(above: list[Row], width: int, lines: list[str]) -> tuple[int, list[str] | None]:
    """Among the lines above the data, the one that names the columns."""
    rows = [(number, cells[: _used(cells)]) for number, cells in above]
    fitting = [
        (number, cells)
        for number, cells in rows
        if len(cells) == width or (len(cells) > width and not _EMPTY.match(lines[number - 1]))
    ]
    one_short = [
        (number, cells)
        for number, cells in rows
        if len(cells) == width - 1 > 1 and (_names(cells) or lines[number - 1].startswith('"'))
    ]
    candidates = [row for row in fitting if _names(row[1])] or fitting or one_short
    return candidates[-1] if candidates else (0, None)


def _names(cells: list[str]) -> bool:
    """A header even if it is mostly numbers: `label,400,410`, or pandas' `,0,1,2`."""
    unnamed_first = not cells[0] and cells[1:3] == ["0", "1"][: len(cells) - 1]
    first_is_id = cells[0].lower() in ("id", "index")
    return (
        unnamed_first
        or first_is_id
        or any(simplify(cell) in _NAMING for cell in cells if cell[:1].isalpha())
    )


def _separator(path: Path, lines: list[str]) -> str:
    """The one that cuts most lines into equally many cells. Commas may be decimal: they yield."""
    body = filled(lines) or ["\n"]
    if told := re.fullmatch(r'"?sep=(.)"?\s*', body[0], re.IGNORECASE):  # Excel's hint
        return told[1]
    body = body[-50:]
    agreeing = {}
    for separator in ("\t", ";", "|", ",", SPACES):
        widths = [len(cells) for _, cells in _parse(path, body, separator, 1)]
        agreeing[separator] = widths.count(width) if (width := _commonest(widths)) > 1 else 0
    best = max("\t;|,", key=agreeing.__getitem__)
    spaced_decimals = re.fullmatch(r"\s*([-+\d,]*\d +)+[-+\d,]+\s*", body[-1]) and best == ","
    if spaced_decimals and agreeing[SPACES] >= agreeing[best]:
        return SPACES
    if 2 * agreeing[best] < len(body) and agreeing[SPACES] > max(agreeing[best], len(body) // 3):
        return SPACES
    return best if 2 * agreeing[best] >= min(len(body), 4) else ","


def _parse(path: Path, lines: list[str], separator: str, first: int) -> Iterator[Row]:
    if separator == SPACES:
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    number = first
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = first + reader.line_num
    except csv.Error as error:
        raise damaged(f"{path}, line {number:,}", f"a quote is never closed ({error})") from error


def _head(path: Path) -> list[str]:
    lines: list[str] = []
    size = 0
    with _open_text(path) as text:
        while len(lines) < _HEAD_LINES and size < MAX_LINE and (line := _line(text, path)):
            lines.append(line)
            size += len(line)
    return lines


def _line(text: IO[str], path: Path) -> str:
    line = text.readline(MAX_LINE)
    if len(line) == MAX_LINE or "\0" in line:
        raise damaged(path, "it is not a text table, or has lines of over 16 MB")
    return line


@contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as stream:
        start = stream.read(64)
    encoding = next((name for marks, name in _BYTE_ORDER_MARKS if start.startswith(marks)), None)
    for offset, name in ((1, "utf-16-le"), (0, "utf-16-be")):
        if not encoding and 4 * start[offset::2].count(0) > len(start):
            encoding = name
    errors = "replace" if encoding else "nbgpu-windows-1252"
    with open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, encoding or "utf-8-sig", errors)


def _used(cells: list[str]) -> int:
    """A row's width without the empty cells at its end."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1]), 0)


def _commonest(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))

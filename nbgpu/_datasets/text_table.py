"""Delimited text as people and spreadsheets save it: finds its form, for pandas to read it by."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mode, multimode
from typing import TYPE_CHECKING

from charset_normalizer import from_bytes

from nbgpu._datasets.opening import damaged, open_bytes
from nbgpu._datasets.table import ANY_LABEL_NAME, SAMPLE_ROWS, Row, Table, simplify
from nbgpu._errors import NbgpuError

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_LINE = 16_000_000
SPACES = " "  # as a separator, any run of spaces and tabs

Record = tuple[int, list[str]]  # the number of a row's first line, and its cells

# Ranks among the encodings that fit. By its words alone, a table in UTF-8 can pass for cp1252.
_ENCODINGS = dict(utf_8=0, cp1252=1, latin_1=2, utf_32=3, utf_16=3, utf_16_le=3, utf_16_be=3)  # noqa: C408
_ENCODING_SAMPLE_BYTES = 4_000_000
_ENCODING_SEARCHED_SAMPLES = 250  # so that a table too large to load is still refused quickly
_BLOCK_ROWS = 40_000
_BLANK = re.compile(r'([\s,;|\x1a]|"")*$|# |#$')  # an empty row, or a comment


@dataclass(frozen=True)
class TextTable(Table):
    """A table in a text file, whose data starts on line `first_line`."""

    encoding: str
    separator: str
    first_line: int
    padded_width: int  # with the empty cells that spreadsheets add at the end

    def counts(self) -> Iterator[int]:
        lines, count = filter(str.strip, self._lines()), 0
        while more := sum(1 for _ in islice(lines, _BLOCK_ROWS)):
            yield (count := count + more)

    def rows(self, start: int = 0) -> Iterator[Row]:
        width = len(self.names)
        for line, cells in islice(_records(self.path, self._lines(), self.separator), start, None):
            if len(cells) < width or any(cells[width:]):
                raise NbgpuError(
                    f"{self.path}, line {line:,} has {len(cells):,} cells, but the table "
                    f"has {width:,} columns. Mend or remove that line."
                )
            yield f"line {line:,}", cells[:width]

    def blocks(self, as_text: list[int], decimal: str) -> Iterator["DataFrame"]:
        import pandas as pd  # slow to import, and a list of images needs only `rows`

        width, checked = len(self.names), False
        try:
            for frame in pd.read_csv(
                _Stream(self._lines()),
                sep=r"\s+" if self.separator == SPACES else self.separator,
                names=range(max(width, self.padded_width) + 1),
                index_col=False,
                dtype=dict.fromkeys(as_text, object) or None,  # even an empty one is slow
                decimal=decimal,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
                chunksize=_BLOCK_ROWS // math.isqrt(width),  # pandas pays for each column of each
            ):
                # pandas pads short rows, so rows that do not end in the last column are looked at.
                empty = frame.iloc[:, width - 1 :].isna().to_numpy()
                if not checked and (empty[:, 0].any() or not empty[:, 1:].all()):
                    checked = all(self.rows())
                yield frame.copy()  # which joins the columns, so that selecting is quick
        except pd.errors.ParserError as error:
            all(self.rows())  # to name the line
            raise damaged(self.path, error) from error

    def _lines(self) -> Iterator[str]:
        """Every line, with those that hold no data emptied, so that the rest keep their numbers."""
        for number, text in enumerate(_read_lines(self.path, self.encoding), 1):
            yield "\n" if number < self.first_line or _BLANK.match(text) else text


class _Stream(io.StringIO):
    """Lines, as a file that pandas can read."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines

    def read(self, size: int | None = -1) -> str:
        return "".join(islice(self._lines, 64))


def sniff(file: Path, is_data: Callable[[list[str]], bool]) -> TextTable | None:
    """Work out a table's form from its first lines; None if `is_data` accepts none of them."""
    path, encoding, head, size = str(file), _encoding(file), [""], 0  # lines count from 1
    for text in islice(_read_lines(path, encoding), SAMPLE_ROWS):
        head.append(text)
        if (size := size + len(text)) >= MAX_LINE:
            break
    filled = ["\n" if _BLANK.match(text) else text for text in head[1:]]
    separator = _find_separator(path, filled)
    body = list(_records(path, filled, separator))
    body = body[:-1] if len(head) > SAMPLE_ROWS and body[1:] else body  # it may be cut short
    data = [row for row in body if is_data(row[1])]
    # numpy.savetxt writes the header as a comment.
    comments = [(n, text[2:]) for n, text in enumerate(head) if text.startswith("# ")]
    rows = body + [(n, cells) for n, c in comments for _, cells in _records(path, [c], separator)]
    naming = [row for row in data if _is_header(row[1])]
    if len(naming) == 1 and not any(_is_header(cells) for n, cells in rows if n < naming[0][0]):
        data.remove(naming[0])  # more than one, or one under a header, is a label's value
    if not data:
        return None
    # A title may hold a number too, so the data starts with the first row that is like the most.
    forms = [(_width(cells), *(is_data([cell]) for cell in cells[:16])) for _, cells in data]
    usual = mode(reversed(forms))
    width, first_usual = usual[0], data[forms.index(usual)][0]
    above = sorted(row for row in rows if row[0] < first_usual and row not in data)
    header_line, header = _find_header(above, width, head)
    if header and len(header) < width and head[first_usual].startswith('"'):
        header = ["", *header]  # R names no column for its quoted row names
    if header:
        start, width = header_line + 1, len(header)
    else:  # a short or spoilt first row must not pass for a title
        start = next(line for line, cells in data if is_data(cells[:1]) or _width(cells) >= width)
    body = [row for row in body if row[0] >= start]
    sample = [(f"line {line}", (cells + [""] * width)[:width]) for line, cells in body]
    padded = max(len(cells) for _, cells in body)
    return TextTable(path, header, sample, encoding, separator, body[0][0], padded)


def _find_header(above: list[Record], width: int, head: list[str]) -> Record | tuple[int, None]:
    """Among the rows above the data, the one that names the columns."""
    fitting, one_short = [], []
    for line, cells in above:
        cells = cells[: _width(cells)]
        if len(cells) == width or (len(cells) > width and not _BLANK.match(head[line])):
            fitting.append((line, cells))
        elif width > 2 and len(cells) == width - 1 and (_is_header(cells) or head[line][0] == '"'):
            one_short.append((line, cells))
    candidates = [row for row in fitting if _is_header(row[1])] or fitting or one_short
    return candidates[-1] if candidates else (0, None)


def _is_header(cells: list[str]) -> bool:
    """Whether a row names columns, even if mostly by numbers: `label,400,410`, pandas' `,0,1`."""
    unnamed_first = not cells[0] and cells[1:3] == ["0", "1"][: len(cells) - 1]
    has_label = any(simplify(cell) in ANY_LABEL_NAME for cell in cells if cell[:1].isalpha())
    return unnamed_first or has_label or cells[0].lower() in ("id", "index")


def _find_separator(path: str, lines: list[str]) -> str:
    """The separator that cuts most rows into equally many cells. A comma loses a tie."""
    lines = list(filter(str.strip, lines)) or ["\n"]
    if hint := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE):  # Excel's
        return hint[1]
    votes, rows = dict.fromkeys("\t;|, ", 0), 50
    for separator in votes:
        with suppress(NbgpuError):  # cut at the wrong sign, a long line is one vast cell
            widths = [len(cells) for _, cells in _records(path, lines, separator)][-50:]
            width, rows = max(multimode(widths), default=1), min(rows, len(widths))
            votes[separator] = widths.count(width) if width > 1 else 0
    best = max("\t;|,", key=votes.__getitem__)
    spaced_decimals = re.fullmatch(r"\s*([-+\d,]*\d +)+[-+\d,]+\s*", lines[-1])
    if spaced_decimals and best == "," and votes[SPACES] >= votes[best]:
        return SPACES
    if 2 * votes[best] < rows and votes[SPACES] > max(votes[best], rows // 3):
        return SPACES
    return best if 2 * votes[best] >= min(rows, 4) else ","


def _width(cells: list[str]) -> int:
    """A row's width without the empty cells at its end."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1]), 0)


def _records(path: str, lines: Iterable[str], separator: str) -> Iterator[Record]:
    """The rows that are not empty, without the spaces around their cells."""
    if separator == SPACES:
        lines = (text.replace("\t", " ").strip() + "\n" for text in lines)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if cells:
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise damaged(f"{path}, line {line:,}", f"a quote is never closed ({error})") from error


def _read_lines(path: str, encoding: str) -> Iterator[str]:
    with open_bytes(Path(path)) as stream, io.TextIOWrapper(stream, encoding) as file:
        try:
            for text in iter(partial(file.readline, MAX_LINE), ""):
                if "\0" in text:
                    raise damaged(path, f"it is not a text table, since {text[:40]!r} has a NUL")
                if len(text) >= MAX_LINE:
                    raise damaged(path, "it is not a text table, or has lines of over 16 MB")
                yield text.removeprefix("\N{BYTE ORDER MARK}")
        except UnicodeError as error:
            raise NbgpuError(f"{path} is not all in one encoding. Save it as UTF-8.") from error


def _encoding(path: Path) -> str:
    """The encoding of a file's first megabytes that are not ASCII: the whole may not fit in RAM."""
    with open_bytes(path) as stream:
        parts = iter(partial(stream.read, _ENCODING_SAMPLE_BYTES), b"")
        sample = bytearray(next(parts, b""))
        if sample.isascii():
            later = islice(parts, _ENCODING_SEARCHED_SAMPLES)
            sample = bytearray(next((part for part in later if not part.isascii()), sample))
        while not sample[-2:].isascii() and (more := stream.read(4)):  # end on a whole character
            sample += more
    fitting = from_bytes(bytes(sample), cp_isolation=list(_ENCODINGS), threshold=math.inf)
    # Read in too narrow an encoding, UTF-16 is full of NULs.
    readable = [fit for fit in fitting if 10 * str(fit).count("\0") <= len(str(fit))] or fitting
    return min(readable, key=lambda fit: _ENCODINGS[fit.encoding]).encoding

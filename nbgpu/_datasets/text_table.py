"""Delimited text as people and spreadsheets save it: its encoding, separator, header and rows."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mode, multimode

from charset_normalizer import from_bytes

from nbgpu._datasets.files import damaged, open_bytes, words
from nbgpu._errors import NbgpuError

MAX_LINE = 16_000_000
SPACES = " "  # as a separator, any run of spaces and tabs
# Column names that say "label", the plainest first.
LABEL_NAMES = (
    {"label", "labels", "target", "targets", "class", "classes"}
    | {"classname", "classlabel", "labelname"},
    {"classid", "labelid"},
    {"species", "breed", "digit", "outcome", "diagnosis", "category", "variety"},
    {"y"},
)
ANY_LABEL_NAME = set().union(*LABEL_NAMES)

Record = tuple[int, str]  # a row's text, which may span lines, after the number of its first line
Row = tuple[int, list[str]]  # the same, cut into cells

# A table has too few words to tell one legacy encoding from another.
_ENCODINGS = ["ascii", "utf_8", "cp1252", "latin_1"]
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ENCODING_SAMPLE_BYTES = 4_000_000
_ENCODING_SEARCHED_SAMPLES = 250  # so that a table too large to load is still refused quickly
_FIRST_LINES_BYTES = 65_536
_SNIFFED_RECORDS = 200
_BLANK = re.compile(r'[\s,;|"\x1a]*$|# |#$')  # an empty row, or a comment
_QUOTED_CELL = re.compile(r'(^|[\t,;|]) *"| "\w')


@dataclass(frozen=True)
class TextTable:
    """A table's file and form, with its first rows of data as `sample`."""

    path: Path
    encoding: str
    separator: str
    header: list[str] | None
    sample: list[Row]

    @property
    def names(self) -> list[str]:
        return self.header or [str(index) for index in range(len(self.sample[0][1]))]

    def sample_cells(self, *columns: int) -> list[str]:
        return [cells[column] for _, cells in self.sample for column in columns]

    def records(self) -> Iterator[Record]:
        """The text of every row of data."""
        start = self.sample[0][0]
        for line, text in _read_records(self.path, self.encoding):
            if line >= start and not _BLANK.match(text):
                yield line, text

    def cells(self, line: int, text: str) -> list[str]:
        """A record's cells, which must be as many as the table's columns."""
        cells, width = _split(self.path, line, text, self.separator), len(self.sample[0][1])
        if len(cells) < width or any(cells[width:]):
            raise NbgpuError(
                f"{self.path}, line {line:,} has {len(cells):,} cells, but the table "
                f"has {width:,} columns. Mend or remove that line."
            )
        return cells[:width]

    def rows(self) -> Iterator[Row]:
        return ((line, self.cells(line, text)) for line, text in self.records())


def simplify(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return "".join(words(name)) or name


def sniff(path: Path, is_data: Callable[[list[str]], bool]) -> TextTable | None:
    """Work out a table's form from its first lines; None if `is_data` accepts none of them."""
    encoding, head, size = _detect_encoding(path), {}, 0
    for line, text in islice(_read_records(path, encoding), _SNIFFED_RECORDS):
        head[line] = text
        if (size := size + len(text)) >= MAX_LINE:
            break
    filled = {line: text for line, text in head.items() if not _BLANK.match(text)}
    separator = _find_separator(path, list(filled.items()) or [(1, "\n")])
    # numpy.savetxt writes the header as a comment.
    rows = [(n, _split(path, n, re.sub("^#( |$)", "", head[n]), separator)) for n in head]
    rows = [(line, cells) for line, cells in rows if any(cells)]
    data = [(line, cells) for line, cells in rows if line in filled and is_data(cells)]
    naming = [row for row in data if _is_header(row[1])]
    if len(naming) == 1 and not any(_is_header(cells) for n, cells in rows if n < naming[0][0]):
        data.remove(naming[0])  # more than one, or one under a header, is a label's value
    if not data:
        return None
    # A title may hold a number too, so the data starts with the first row that is like the most.
    forms = [(_width(cells), *(is_data([cell]) for cell in cells[:16])) for _, cells in data]
    usual = mode(reversed(forms))
    width, first_usual = usual[0], data[forms.index(usual)][0]
    above = [row for row in rows if row[0] < first_usual and row not in data]
    header_line, header = _find_header(above, width, head)
    if header and len(header) < width and head[first_usual].startswith('"'):
        header = ["", *header]  # R names no column for its quoted row names
    if header:
        start, width = header_line + 1, len(header)
    else:  # a short or spoilt first row must not pass for a title
        start = next(line for line, cells in data if is_data(cells[:1]) or _width(cells) >= width)
    body = [(line, cells + [""] * width) for line, cells in rows if line in filled]
    sample = [(line, cells[:width]) for line, cells in body if line >= start]
    return TextTable(path, encoding, separator, header, sample)


def _find_header(above: list[Row], width: int, head: dict[int, str]) -> Row | tuple[int, None]:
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


def _find_separator(path: Path, records: list[Record]) -> str:
    """The separator that cuts most rows into equally many cells. A comma loses a tie."""
    if hint := re.fullmatch(r'"?sep=(.)"?\s*', records[0][1], re.IGNORECASE):  # Excel's
        return hint[1]
    records, votes = records[-50:], {}
    for separator in ("\t", ";", "|", ",", SPACES):
        widths = [len(_split(path, *record, separator)) for record in records]
        votes[separator] = widths.count(width) if (width := max(multimode(widths))) > 1 else 0
    best = max("\t;|,", key=votes.__getitem__)
    spaced_decimals = re.fullmatch(r"\s*([-+\d,]*\d +)+[-+\d,]+\s*", records[-1][1])
    if spaced_decimals and best == "," and votes[SPACES] >= votes[best]:
        return SPACES
    if 2 * votes[best] < len(records) and votes[SPACES] > max(votes[best], len(records) // 3):
        return SPACES
    return best if 2 * votes[best] >= min(len(records), 4) else ","


def _split(path: Path, line: int, text: str, separator: str) -> list[str]:
    """A record's cells, without the spaces around them."""
    if separator == SPACES:
        text = text.replace("\t", " ").strip()
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        return [cell.strip() for cells in rows for cell in cells]
    except csv.Error as error:
        raise damaged(f"{path}, line {line:,}", f"a quote is never closed ({error})") from error


def _width(cells: list[str]) -> int:
    """A row's width without the empty cells at its end."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1]), 0)


def _read_records(path: Path, encoding: str) -> Iterator[Record]:
    """A file's lines, with those of a quoted cell joined."""
    with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding) as file:
        lines = enumerate(iter(partial(file.readline, MAX_LINE), ""), 1)
        try:
            for line, text in lines:
                if '"' in text and text.count('"') % 2 and _QUOTED_CELL.search(text):
                    for _, more in lines:
                        text += more
                        if more.count('"') % 2 or len(text) > csv.field_size_limit():
                            break
                if len(text) >= MAX_LINE or "\0" in text:
                    raise damaged(path, "it is not a text table, or has lines of over 16 MB")
                yield line, text
        except UnicodeError as error:
            raise NbgpuError(f"{path} is not all in one encoding. Save it as UTF-8.") from error


def _detect_encoding(path: Path) -> str:
    """The encoding of a file's first megabytes that are not ASCII: the whole may not fit in RAM."""
    with open_bytes(path) as stream:
        sample = bytearray(stream.read(_ENCODING_SAMPLE_BYTES))
        is_wide = b"\0" in sample[:_FIRST_LINES_BYTES]
        if sample.isascii() and not is_wide:
            later = islice(iter(partial(stream.read, len(sample)), b""), _ENCODING_SEARCHED_SAMPLES)
            sample = bytearray(next((part for part in later if not part.isascii()), sample))
        while not sample[-2:].isascii() and (more := stream.read(4)):  # end on a whole character
            sample += more
    # No threshold: to charset-normalizer, a table's digits and signs look like a wrong guess.
    candidates = _WIDE_ENCODINGS if is_wide else _ENCODINGS
    matches = from_bytes(bytes(sample), cp_isolation=candidates, threshold=math.inf)
    # What is valid in one of these is valid in the later ones too, and hardly ever meant so.
    match = next((m for name in _ENCODINGS for m in matches if m.encoding == name), matches.best())
    if match is None:
        raise damaged(path, "it is not a text table in UTF-8, UTF-16 or Windows-1252")
    return "utf_8_sig" if match.encoding in ("ascii", "utf_8") else match.encoding

"""A run's report as plain text."""

import re
import textwrap

from nbgpu._show.report import Report, VerdictRow
from nbgpu._show.time_table import TimeRow
from nbgpu._units import format_table

_WIDTH, _TABLE_WIDTH = 100, 120
_GLUE = "\N{NO-BREAK SPACE}"
_INDENT = " " * 9


def report_text(report: Report) -> str:
    lines = [printable(report.title), printable(f"({report.details})")]
    for row in report.rows:
        code = [f"{_INDENT}    {line}" for line in (row.code or "").splitlines()]
        lines += map(printable, _wrap(row) + code)
        if row.diff:  # as it is: `git apply` takes neither indentation nor escapes
            lines += ["", row.diff, ""]
    lines += [] if report.is_live else _time_text(report.time)
    if link := next((row.link for row in report.rows if row.link), None):
        lines.append(printable("See".ljust(len(_INDENT)) + link))
    return "\n".join(lines)


def _wrap(row: VerdictRow) -> list[str]:
    """A row's label and words, with no break inside a path, or between a number and its unit."""
    glued = re.sub(r"(?<=\d) (?=([mµ]?s|min|h|[kMGT]?B)\b)", _GLUE, row.words)
    lines = textwrap.wrap(
        glued, _WIDTH - len(_INDENT), break_long_words=False, break_on_hyphens=False
    )
    return _labelled(row.label, [line.replace(_GLUE, " ") for line in lines])


def _labelled(label: str, lines: list[str]) -> list[str]:
    return [("" if n else label).ljust(len(_INDENT)) + line for n, line in enumerate(lines)]


def _time_text(rows: list[TimeRow]) -> list[str]:
    cells = []
    for row in rows:
        heavy = [(line.seconds, printable(f"{line.place} {line.source}")) for line in row.lines]
        first, *others = heavy or [("", "")]
        cells.append([row.label, row.seconds, f"{row.percent}%", "", *first])
        cells += [["", "", "", "", *other] for other in others]
    lines = format_table(cells, "<>><><").split("\n") if cells else []
    labelled = _labelled("Time", lines)
    return [
        line if len(line) <= _TABLE_WIDTH else f"{line[: _TABLE_WIDTH - 1]}…" for line in labelled
    ]


def status_line(report: Report) -> str:
    return printable(" · ".join([report.title, *(row.words for row in report.rows)]))


def printable(text: str) -> str:
    """Escapes control characters, so that a name or a line of source cannot drive a terminal."""
    return re.sub(
        r"[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text
    )

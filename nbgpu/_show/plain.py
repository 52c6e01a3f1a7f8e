"""Reports as plain text."""

import re
import textwrap

from nbgpu._show.report import Report

_INDENT = " " * 9


def report_text(report: Report) -> str:
    lines = [_headline(report), f"({report.details})"]
    for row in report.rows:
        lines += textwrap.wrap(
            row.words, 100, initial_indent=row.label.ljust(len(_INDENT)), subsequent_indent=_INDENT
        )
        lines += [f"{_INDENT}    {line}" for line in (row.code or "").splitlines()]
    if link := next((row.link for row in report.rows if row.link), None):
        lines.append("See".ljust(len(_INDENT)) + link)
    return "\n".join(map(printable, lines))


def status_line(report: Report) -> str:
    return printable(" · ".join([_headline(report), *(row.words for row in report.rows)]))


def table_text(rows: list[list[str]]) -> str:
    rows = [[printable(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows
    )


def _headline(report: Report) -> str:
    return f"{report.name}: {report.headline}" if report.name else report.headline


def printable(text: str) -> str:
    """Control characters in a name or a line of source must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)

"""Quantities and tables as people read them."""

from collections.abc import Iterable, Sequence


def format_bytes(size: float) -> str:
    """`47 MB`, `1.2 GB`: decimal units, as sizes are written everywhere in nbgpu."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale * 0.9995:
            return f"{format_count(size / scale)} {unit}"
    return f"{size:.0f} B"


def format_count(value: float) -> str:
    """One decimal below ten, none above: `0.4`, `7.5`, `1,840`."""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.1f}".removesuffix(".0")


def format_seconds(seconds: float) -> str:
    """`3.2 ms`, `41 s`, `25 min`, `1.5 h`."""
    if seconds >= 5400:
        return f"{format_count(seconds / 3600)} h"
    if seconds >= 120:
        return f"{format_count(seconds / 60)} min"
    if seconds >= 0.9995 or seconds == 0:
        return f"{format_count(seconds)} s"
    if seconds >= 1e-4:
        return f"{format_count(seconds * 1e3)} ms"
    return f"{format_count(seconds * 1e6)} µs"


def plural(count: int, noun: str) -> str:
    """`1 core`, `2 cores`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_table(rows: Iterable[Sequence[object]], align: str) -> str:
    """Rows as columns of text. `align` has a `<` or a `>` for each column, as in `"<>>"`."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(align, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)

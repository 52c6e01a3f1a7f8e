"""A run's report and chart as HTML."""

from html import escape

from nbgpu._show.chart import Chart
from nbgpu._show.markup import ONE_LINE, block, div, faint, legend, stacked_bar, swatch, title
from nbgpu._show.picture import chart_html
from nbgpu._show.report import Report, VerdictRow
from nbgpu._show.time_table import TimeRow

_MONOSPACE = "font-family:ui-monospace,Menlo,Consolas,monospace"
_CODE = (
    "margin:3px 0;padding:4px 8px;border-radius:4px;background:rgba(128,128,128,.14);"
    f"{_MONOSPACE};font-size:12.5px;color:inherit;white-space:pre-wrap;overflow-wrap:anywhere"
)


def report_html(report: Report, chart: Chart) -> str:
    """A live report keeps each row on one line, so that what is below it does not jump."""
    name = f"{faint(report.name)} &nbsp;" if report.name else ""
    wrap = ONE_LINE if report.is_live else "overflow-wrap:break-word"
    return block(
        title(name + escape(report.headline)),
        div(faint(report.details), f"font-size:12px;{wrap}"),
        chart_html(chart),
        *(_labelled(row.label, _row(row), wrap) for row in report.rows),
        _labelled("Time", _time(report), "") if report.time else "",
    )


def _labelled(label: str, html: str, style: str) -> str:
    row = f'<b style="float:left">{escape(label)}</b>{div(html, f"margin-left:60px;{style}")}'
    return div(row, "margin-top:4px")


def _row(row: VerdictRow) -> str:
    code = "".join(f'<pre style="{_CODE}">{escape(s)}</pre>' for s in (row.code, row.diff) if s)
    link = ""
    if row.link and row.link.startswith("https://"):  # a path in a checkout would lead nowhere
        style = "color:inherit;text-decoration:underline"
        link = f' <a href="{escape(row.link)}" style="{style}">What this means</a>'
    return escape(row.words) + (code + link if code else link)


def _time(report: Report) -> str:
    """A bar of the run's parts, and below it a legend, which at the end names the heavy lines."""
    rows = report.time
    bar = stacked_bar([(row.label, row.color, row.percent / 100) for row in rows])
    bar = div(bar, "overflow:hidden")  # or its margin would push the label down too
    if report.is_live:
        keys = legend([(swatch(row.color), f"{row.label} {row.percent}%") for row in rows])
        return bar + div(keys, "font-size:12px")
    return bar + "".join(map(_time_row, rows))


def _time_row(row: TimeRow) -> str:
    heavy = "".join(
        f'<div style="{ONE_LINE}" title="{escape(line.source)}">'
        f"{faint(f'{line.seconds} · {line.place}')} "
        f'<span style="{_MONOSPACE};font-size:12px">{escape(line.source)}</span></div>'
        for line in row.lines
    )
    cell = "float:left;white-space:nowrap"
    return div(
        div(swatch(row.color) + escape(row.label), f"{cell};width:124px")
        + div(row.seconds, f"{cell};width:54px;text-align:right")
        + div(f"{row.percent}%", f"{cell};width:42px;text-align:right")
        + div(heavy, "margin-left:234px"),
        "overflow:hidden",
    )

"""Reports as HTML with no script. Colours are inherited, so it suits any theme."""

from base64 import b64encode
from html import escape

from nbgpu._show.chart import GREY
from nbgpu._show.report import Report, VerdictRow
from nbgpu._show.svg import WIDTH

_ONE_LINE = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
_CODE = (
    "margin:3px 0;padding:4px 8px;border-radius:4px;background:rgba(128,128,128,.14);"
    "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:12.5px;color:inherit;"
    "white-space:pre-wrap;overflow-wrap:anywhere"
)


def report_html(report: Report, picture: str | None, *, live: bool = False) -> str:
    """A report as HTML. A live one keeps its height, with each part on one line."""
    name = f'<span style="color:{GREY}">{escape(report.name)}</span> &nbsp;' if report.name else ""
    wrap = _ONE_LINE if live else ""
    return block(
        title(name + escape(report.headline)),
        f'<div style="color:{GREY};font-size:12px;{wrap}">{escape(report.details)}</div>',
        *(_row(row, wrap) for row in report.rows if live),
        image(picture, report.headline) if picture else "",
        *(_row(row, wrap) for row in report.rows if not live),
    )


def block(*parts: str) -> str:
    # Without these classes, MathJax would typeset what lies between two dollar signs.
    return (
        f'<div class="nbgpu tex2jax_ignore mathjax_ignore" style="max-width:{WIDTH}px;'
        f'font:13px/1.5 system-ui,sans-serif;font-variant-numeric:tabular-nums">'
        f"{''.join(parts)}</div>"
    )


def title(html: str) -> str:
    return f'<div style="font-size:15px;font-weight:600">{html}</div>'


def image(svg: str, description: str) -> str:
    # An untrusted notebook strips inline SVG, but shows it inside an <img>.
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    style = "display:block;max-width:100%;height:auto;margin:4px 0;background:none"
    return f'<img src="{source}" alt="{escape(description)}" style="{style}">'


def table(rows: list[list[str]]) -> str:
    def cells(row: list[str], tag: str) -> str:
        return "".join(
            f'<{tag} style="padding:2px 10px;text-align:{"right" if column else "left"}">'
            f"{escape(cell)}</{tag}>"
            for column, cell in enumerate(row)
        )

    lines = (f"<tr>{cells(row, 'td' if index else 'th')}</tr>" for index, row in enumerate(rows))
    return f'<table style="margin:4px 0;table-layout:auto">{"".join(lines)}</table>'


def page(heading: str, *blocks: str) -> str:
    """A whole document that loads nothing."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f'<meta name="color-scheme" content="light dark"><title>{escape(heading)}</title></head>'
        f'<body style="max-width:{WIDTH}px;margin:32px auto;padding:0 16px;display:grid;gap:32px">'
        f"{''.join(blocks)}</body></html>\n"
    )


def _row(row: VerdictRow, wrap: str) -> str:
    code = f'<pre style="{_CODE}">{escape(row.code)}</pre>' if row.code else ""
    return (
        f'<div style="margin-top:3px"><b style="float:left">{escape(row.label)}</b>'
        f'<div style="margin-left:70px;{wrap}">{_link(row.link)}{escape(row.words)}{code}</div>'
        "</div>"
    )


def _link(target: str | None) -> str:
    """The entry's name. A path in a checkout would lead nowhere from a notebook, so it is a tip."""
    if target is None:
        return ""
    attribute = "href" if target.startswith("https://") else "title"
    return (
        f'<a {attribute}="{escape(target)}" style="float:right;margin-left:12px;color:{GREY}">'
        f"{escape(target.rpartition('#')[2])}</a>"
    )

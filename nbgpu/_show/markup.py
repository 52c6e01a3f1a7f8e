"""Pieces of HTML that need no script and suit any theme.

An untrusted notebook drops flex and grid, so boxes are placed with floats.
"""

from base64 import b64encode
from html import escape

WIDTH = 860
ONE_LINE = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
FAINT = "opacity:.75"  # keeps a contrast of 4.5 in the hosts' light and dark themes


def div(html: str, style: str) -> str:
    return f'<div style="{style}">{html}</div>'


def block(*parts: str) -> str:
    # Without these classes, MathJax would typeset what lies between two dollar signs.
    html = (
        f'<div class="nbgpu tex2jax_ignore mathjax_ignore" style="max-width:{WIDTH}px;'
        f'font:13px/1.5 system-ui,sans-serif;font-variant-numeric:tabular-nums">'
        f"{''.join(parts)}</div>"
    )
    return html.encode(errors="backslashreplace").decode()  # a file's name may not be UTF-8


def title(html: str) -> str:
    return div(html, "font-size:15px;font-weight:600;overflow-wrap:break-word")


def faint(words: str) -> str:
    return f'<span style="{FAINT}">{escape(words)}</span>'


def image(svg: str, description: str, height: int) -> str:
    """A picture as wide as its box. An untrusted notebook strips inline SVG, but not an <img>."""
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    style = f"display:block;width:100%;height:{height}px;margin:0;background:none"
    return f'<img src="{source}" alt="{escape(description)}" style="{style}">'


def swatch(color: str, opacity: float = 1) -> str:
    return key_mark(f"width:9px;height:9px;background:{color};opacity:{opacity}")


def key_mark(style: str) -> str:
    """The small mark that stands before a label in a legend."""
    return f'<span style="display:inline-block;margin-right:4px;{style}"></span>'


def legend(entries: list[tuple[str, str]]) -> str:
    """Marks with their labels, in a line that wraps between them."""
    style = "white-space:nowrap;margin-right:8px"
    return " ".join(f'<span style="{style}">{mark}{escape(s)}</span>' for mark, s in entries)


def stacked_bar(parts: list[tuple[str, str, float]]) -> str:
    """A bar of parts, each with a label, a colour and a share of the width."""
    segments = (
        f'<div title="{escape(label)}" style="float:left;height:14px;background:{color};'
        f'width:{int(share * 1000) / 10}%"></div>'  # rounded down, or the last would wrap
        for label, color, share in parts
    )
    return div("".join(segments), "height:14px;margin:3px 0;overflow:hidden")


def table(rows: list[list[str]]) -> str:
    def cells(row: list[str], tag: str) -> str:
        return "".join(
            f'<{tag} style="padding:2px 8px;text-align:{"right" if column else "left"}">'
            f"{escape(cell)}</{tag}>"
            for column, cell in enumerate(row)
        )

    lines = (f"<tr>{cells(row, 'td' if index else 'th')}</tr>" for index, row in enumerate(rows))
    html = f'<table style="margin:4px 0;table-layout:auto">{"".join(lines)}</table>'
    return div(html, "overflow-x:auto")


def page(heading: str, *blocks: str) -> str:
    """A whole document that loads nothing."""
    body = "".join(div(each, "margin:24px 0") for each in blocks)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f'<meta name="color-scheme" content="light dark"><title>{escape(heading)}</title></head>'
        f'<body style="max-width:{WIDTH}px;margin:32px auto;padding:0 16px">'
        f'<h1 style="font:600 20px system-ui,sans-serif">{escape(heading)}</h1>{body}'
        "</body></html>\n"
    )

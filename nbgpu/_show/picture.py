"""The chart in HTML.

Only the lines are pictures, which stretch to the window. The words around them are the page's
own text, so they keep their size, wrap, and take the theme's colour.
"""

from html import escape
from itertools import groupby

from nbgpu._show.chart import Chart, Panel, Series, Ticks
from nbgpu._show.markup import FAINT, div, image, key_mark, legend, swatch
from nbgpu._show.palette import GREY

_MAIN_HEIGHT, _SIDE_HEIGHT = 176, 68  # pixels
_ACROSS = 1000  # a picture's own units
_LABEL_HEIGHT = 14
_MARGIN = _LABEL_HEIGHT // 2  # in a picture, above and below, so that labels centre on their rules
_DASHES = {"solid": "none", "dashed": "6 3", "dotted": "1.5 3"}
_BAND_OPACITY = 0.2
_PLOT_AREA = "margin:0 14px 0 40px"


def chart_html(chart: Chart) -> str:
    shares, throughput, memory = chart.panels
    marks = [
        (key_mark(f"height:10px;border-left:2px dotted {GREY}"), "epoch"),
        (swatch(GREY, 2 * _BAND_OPACITY), "validation"),
    ]
    marks = [mark for mark, at in zip(marks, (chart.epochs, chart.validations), strict=True) if at]
    main = _panel(chart, shares, _MAIN_HEIGHT, marks) + _time_labels(chart.time_ticks, chart.span)
    side = _panel(chart, throughput, _SIDE_HEIGHT, []) + _panel(chart, memory, _SIDE_HEIGHT, [])
    side += _time_labels(chart.time_ticks[::2], chart.span)
    columns = div(main, "float:left;width:60%;min-width:280px")
    columns += div(side, "float:left;width:39%;min-width:180px")
    return div(columns, "overflow:hidden;margin:6px 0;font-size:12px")


def _panel(chart: Chart, panel: Panel, height: int, marks: list[tuple[str, str]]) -> str:
    keys = [(_line_mark(series), series.label) for series in panel.series]
    heading = f'<b style="margin-right:8px">{escape(panel.title)}</b> {legend(keys + marks)}'
    picture = image(_svg(chart, panel, height, bool(marks)), panel.title, height + 2 * _MARGIN)
    return (
        div(heading, "clear:both;margin-left:40px")
        + _value_labels(panel.ticks, height)
        + div(picture, _PLOT_AREA)
    )


def _line_mark(series: Series) -> str:
    return key_mark(f"width:14px;vertical-align:middle;border-top:2px {series.dash} {series.color}")


def _value_labels(ticks: Ticks, height: int) -> str:
    *upper, lowest = (label for _, label in reversed(ticks))
    labels = "".join(div(label, f"height:{height // len(upper)}px") for label in upper) + lowest
    style = f"float:left;width:35px;text-align:right;line-height:{_LABEL_HEIGHT}px"
    return div(labels, f"{style};white-space:nowrap;{FAINT}")


def _time_labels(ticks: Ticks, span: float) -> str:
    """Boxes a tick wide, with their labels centred. The first is the half that lies right of 0."""
    width = 100 * ticks[1][0] / span if len(ticks) > 1 else 100
    labels = "".join(
        f'<span style="display:inline-block;width:{width if time else width / 2:.1f}%;'
        f'text-align:{"center" if time else "left"}">{label}</span>'
        for time, label in ticks
    )
    return div(labels, f"clear:both;{_PLOT_AREA};line-height:1;white-space:nowrap;{FAINT}")


def _svg(chart: Chart, panel: Panel, height: int, marks_epochs: bool) -> str:
    def x(time: float) -> int:
        return round(_ACROSS * min(1.0, time / chart.span))

    def y(value: float) -> int:
        return round(height * (1 - value / panel.top))

    bands = "".join(f"M{x(start)} 0V{height}H{x(end)}V0z" for start, end in chart.validations)
    rules = "".join(f"M0 {y(value)}H{_ACROSS}" for value, _ in panel.ticks)
    epochs = "".join(f"M{x(time)} 0V{height}" for time in chart.epochs if marks_epochs)
    parts = [
        _area(bands, GREY),
        _line(rules, GREY, 'opacity=".35"'),
        _line(epochs, GREY, 'opacity=".6" stroke-dasharray="3 3"'),
    ]
    for series in panel.series:
        pairs = zip(chart.times, series.values, strict=True)
        for _, stretch in groupby(pairs, key=lambda pair: pair[1] is None):
            if corners := [(x(time), y(value)) for time, value in stretch if value is not None]:
                path = "M" + " ".join(f"{left},{top}" for left, top in corners)
                if series.filled:
                    parts.append(_area(f"{path}V{height}H{corners[0][0]}z", series.color))
                style = f'stroke-width="2" stroke-dasharray="{_DASHES[series.dash]}"'
                parts.append(_line(path, series.color, style))
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" preserveAspectRatio="none" fill="none" '
        f'stroke-linejoin="round" viewBox="0 -{_MARGIN} {_ACROSS} {height + 2 * _MARGIN}">'
        f"{''.join(parts)}</svg>"
    )


def _area(path: str, color: str) -> str:
    return f'<path d="{path}" fill="{color}" opacity="{_BAND_OPACITY}"/>'


def _line(path: str, color: str, style: str) -> str:
    return f'<path d="{path}" stroke="{color}" {style} vector-effect="non-scaling-stroke"/>'

"""The chart as a plotly figure."""

from html import escape
from typing import Any

from plotly.subplots import make_subplots

from nbgpu._show.chart import Chart
from nbgpu._show.palette import GREY

_DASHES = {"solid": "solid", "dashed": "dash", "dotted": "dot"}


def make_figure(chart: Chart) -> Any:
    titles = [panel.title for panel in chart.panels]
    figure = make_subplots(
        len(titles), shared_xaxes=True, subplot_titles=titles, row_heights=[2, 1, 1]
    )
    for row, panel in enumerate(chart.panels, start=1):
        for series in panel.series:
            figure.add_scatter(
                x=chart.times,
                y=series.values,
                name=escape(series.label),
                mode="lines",
                line={"color": series.color, "dash": _DASHES[series.dash]},
                fill="tozeroy" if series.filled else "none",
                row=row,
                col=1,
            )
        number = ".0%" if panel.ticks[-1][1].endswith("%") else ",.0f"
        figure.update_yaxes(range=[0, 1.02 * panel.top], tickformat=number, row=row, col=1)
    whole_height = {"y0": 0, "y1": 1, "yref": "y domain", "opacity": 0.3}
    bands = [
        {"type": "rect", "x0": start, "x1": end, "fillcolor": GREY, "line": {"width": 0}}
        for start, end in chart.validations
    ]
    epochs = [{"type": "line", "x0": x, "x1": x, "line": {"dash": "dash"}} for x in chart.epochs]
    figure.update_xaxes(title="seconds", row=len(titles), col=1)
    shapes = [whole_height | each for each in bands + epochs]
    return figure.update_layout(height=560, hovermode="x", shapes=shapes)

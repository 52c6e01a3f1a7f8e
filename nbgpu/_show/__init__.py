"""One description of the chart and the verdict, drawn as HTML, text or a plotly figure."""

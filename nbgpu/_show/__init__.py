"""One description of the chart and the verdict, drawn as a widget, a picture or text."""

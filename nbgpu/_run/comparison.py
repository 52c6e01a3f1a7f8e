"""`compare`, and the comparison that it gives."""

import os
from html import escape
from pathlib import Path

from nbgpu._errors import NbgpuError
from nbgpu._marks import IGNORED, marked
from nbgpu._run import saving
from nbgpu._run.run import Run
from nbgpu._show import markup
from nbgpu._show.comparison import Entry, SideBySide
from nbgpu._show.report import page_title
from nbgpu._show.report_text import printable
from nbgpu._units import format_table


@marked(IGNORED)
class Comparison:
    """Runs side by side: a table and bars in a notebook, and a table when printed."""

    def __init__(self, runs: dict[str, Run]) -> None:
        self._runs = {label: Run._of(run._read(), run.findings) for label, run in runs.items()}
        self._sides = SideBySide([_entry(label, run) for label, run in self._runs.items()])

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one `.html` page to share: the comparison, then each run's report."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in (".html", ".htm"):
            raise NbgpuError(
                f"A comparison is saved as a page, so {str(path)!r} must end in .html. "
                "To compare again later, save each run as .json."
            )
        reports = [
            markup.block(markup.faint(page_title(label, run._read()))) + run._repr_html_()
            for label, run in self._runs.items()
        ]
        saving.write(path, markup.page(" vs. ".join(self._runs), self._repr_html_(), *reports))
        return path

    def __repr__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self._sides.table()]
        table = format_table(rows, "<".ljust(len(rows[0]), ">"))
        return f"{printable(self._sides.conclusion())}\n{table}"

    def _repr_html_(self) -> str:
        sides = self._sides
        title = markup.title(escape(sides.conclusion()))
        return markup.block(title, markup.table(sides.table()), sides.bars_html())


def compare(*runs: Run) -> Comparison:
    """Runs side by side: time, throughput, wait, and predicted against actual gain."""
    if len(runs) < 2 or not all(isinstance(run, Run) for run in runs):
        given = ", ".join(type(run).__name__ for run in runs) or "nothing"
        raise NbgpuError(
            f"compare needs two or more runs, and was given {given}. "
            "Try nbgpu.compare(*nbgpu.runs[-2:])."
        )
    names = [run.name for run in runs]
    labelled: dict[str, Run] = {}
    for number, run in enumerate(runs, start=1):
        label = run.name or "run"
        if names.count(run.name) > 1 or not run.name:
            label += f" {number}"
        while label in labelled:  # "run 2" may be a run's own name
            label += f" ({number})"
        labelled[label] = run
    return Comparison(labelled)


def _entry(label: str, run: Run) -> Entry:
    promise = next((each for each in run.findings if each.fix and each.speedup), None)
    return Entry(label, run._read(), promise)

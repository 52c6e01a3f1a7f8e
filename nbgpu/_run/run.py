"""A run's figures, verdict and views."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbgpu._errors import NbgpuError
from nbgpu._explain import Finding, explain
from nbgpu._explain.breakdown import break_down
from nbgpu._marks import IGNORED, marked
from nbgpu._record.recording import Gpu, Recording
from nbgpu._run import saving
from nbgpu._show import markup
from nbgpu._show.chart import describe_chart
from nbgpu._show.displays import bundle
from nbgpu._show.report import describe_run, page_title
from nbgpu._show.report_text import report_text


@marked(IGNORED)
class Run:
    """What a watch measured. While the watch lasts, its figures are those so far.

    What was not measured is None. Runs come from `watch`, `runs` and `load_run`.
    """

    __module__ = "nbgpu"

    def __init__(self, read: Callable[[], Recording]) -> None:
        self._read = read
        self._findings: list[Finding] | None = None

    @classmethod
    def _of(cls, recording: Recording, findings: list[Finding] | None = None) -> "Run":
        run = cls(lambda: recording)
        run._findings = findings
        return run

    @property
    def name(self) -> str | None:
        return self._read().name

    @property
    def steps(self) -> int:
        """Training batches, or with no loader the optimizer's steps. Validation is left out."""
        return self._read().training.batches

    @property
    def samples(self) -> int | None:
        """The samples in those batches; None if no loader served them."""
        return self._read().samples

    @property
    def seconds(self) -> float:
        return self._read().seconds

    @property
    def samples_per_second(self) -> float | None:
        """Training samples over `seconds`, less any time that a fix took to load the data."""
        return self._read().samples_per_second

    @property
    def data_wait(self) -> float | None:
        """The share of the time, from 0 to 1, that was lost to fetching batches."""
        return self._read().data_wait

    @property
    def gpu_utilization(self) -> float | None:
        """From 0 to 1: the mean over the GPUs that the run used."""
        return self._read().gpu_utilization

    @property
    def gpus(self) -> list[Gpu]:
        """Every card, used or not."""
        return self._read().gpus

    @property
    def findings(self) -> list[Finding]:
        """The causes, the one that matters most first. Empty if the run was too short to judge."""
        return explain(self._read()) if self._findings is None else list(self._findings)

    def summary(self) -> dict[str, str | float | None]:
        """The main figures as a flat dict, for loggers."""
        run = Run._of(self._read(), self._findings)  # one moment, even of a live run
        figures = "name steps samples seconds samples_per_second data_wait gpu_utilization"
        progress = run._read().progress
        return {name: getattr(run, name) for name in figures.split()} | {
            **break_down(run._read()).shares(),
            "fresh_samples_per_second": run._read().fresh_samples_per_second,
            "seconds_left": progress.seconds_left if progress else None,
            "cause": next((finding.cause for finding in run.findings), None),
        }

    def plot(self) -> Any:
        """The chart as a plotly `Figure`."""
        from nbgpu._show.figure import make_figure

        return make_figure(describe_chart(self._read()))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write `.json` for `load_run`, or `.html`: one page to share, which loads nothing."""
        path = Path(path).expanduser()
        match path.suffix.lower():
            case ".json":
                text = saving.to_json(self._read(), self.findings)
            case ".html" | ".htm":
                text = markup.page(page_title(self.name or "Run", self._read()), self._repr_html_())
            case _:
                raise NbgpuError(f"Cannot tell a format from {str(path)!r}. Use .json or .html.")
        saving.write(path, text)
        return path

    def __repr__(self) -> str:
        return report_text(describe_run(self._read(), self.findings))

    def _repr_html_(self) -> str:
        return bundle(self._read(), self.findings)["text/html"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Run._of, (self._read(), self._findings)


def load_run(path: str | os.PathLike[str]) -> Run:
    """A run that was saved as `.json`, or the merged ranks that a killed job left in a folder."""
    path = Path(path).expanduser()
    if path.is_dir() and (recordings := saving.read_all(path)):
        return Run._of(saving.merge(recordings, final=True))
    return Run._of(*saving.read(path))

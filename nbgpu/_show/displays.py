"""The two ways of showing a run while it lasts, and choosing one for this host."""

import os
import sys
from abc import ABC, abstractmethod
from typing import Any, TextIO

from tqdm import tqdm

from nbgpu._errors import NbgpuError
from nbgpu._explain import Finding
from nbgpu._machine import host
from nbgpu._record.recording import Recording
from nbgpu._show.chart import describe_chart
from nbgpu._show.clearing import ClearGuard
from nbgpu._show.report import describe_run
from nbgpu._show.report_html import report_html
from nbgpu._show.report_text import report_text, status_line

BUSY_CORES = 0.75  # the share in use, above which a browser would take its time from training


def bundle(recording: Recording, findings: list[Finding]) -> dict[str, str]:
    """A notebook output that needs no script, widget or trust."""
    report = describe_run(recording, findings)
    html = report_html(report, describe_chart(recording))
    return {"text/html": html, "text/plain": report_text(report)}


class Display(ABC):
    """Shows a live run. The first `update` is on the main thread, which ties it to its cell."""

    @abstractmethod
    def update(self, recording: Recording, findings: list[Finding]) -> None: ...

    def finish(self, recording: Recording, findings: list[Finding]) -> None:
        self.update(recording, findings)

    def close(self) -> None:  # noqa: B027  # most have nothing to undo
        """Undoes what showing needed. It may be repeated."""

    def pause(self, recording: Recording) -> float:
        """Seconds to the next update. Late in a long run, little changes between two."""
        elapsed = recording.seconds
        return 0.2 if elapsed < 0.5 else min(5.0, max(0.9, elapsed / 200))


class Text(Display):
    """Prints whole lines, ever rarer: one redrawn in place would fight other progress bars."""

    def update(self, recording: Recording, findings: list[Finding]) -> None:
        if recording.seconds >= 0.4:
            # A script's output may be piped to a program. A notebook paints stderr red.
            stream = sys.stdout if host.shell() else sys.stderr
            print_above_bars(status_line(describe_run(recording, findings)), stream)

    def finish(self, recording: Recording, findings: list[Finding]) -> None:
        print_above_bars(report_text(describe_run(recording, findings)))

    def pause(self, recording: Recording) -> float:
        return min(30.0, max(0.45, 2 * recording.seconds))


class Picture(Display):
    """An output that is updated through its display id, leaving the cell's others alone.

    Unlike a widget it is whole at every moment, so a page can be saved or reloaded at any time,
    and the browser has no library to load.
    """

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle: Any = DisplayHandle()
        self._output: dict[str, str] = {}
        self._guard = ClearGuard(self._show)

    def update(self, recording: Recording, findings: list[Finding]) -> None:
        is_shown = bool(self._output)
        has_begun = recording.points or recording.outcome != "running"
        self._output = bundle(recording, findings) if has_begun else {"text/plain": "Watching…"}
        if is_shown:
            self._handle.update(self._output, raw=True)
        else:
            self._show()
            self._guard.open()

    def finish(self, recording: Recording, findings: list[Finding]) -> None:
        self.update(recording, findings)
        if host.in_kaggle_batch():
            print_above_bars(self._output["text/plain"])

    def close(self) -> None:
        self._guard.close()

    def pause(self, recording: Recording) -> float:
        """A browser needs tens of milliseconds for each picture, perhaps on the same cores."""
        is_busy = recording.points and recording.points[-1].levels.get("cpu", 0) > BUSY_CORES
        return max(1.9 if is_busy else 0.9, super().pause(recording))

    def _show(self) -> None:
        self._handle.display(self._output, raw=True)


# Programs written for release 0.1.0 may ask for "widget".
DISPLAYS: dict[str, type[Display]] = {"picture": Picture, "text": Text, "widget": Picture}


def print_above_bars(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    clear = "\r\x1b[K" if stream.isatty() else ""  # fastai's bar redraws itself on the next row
    tqdm.write(clear + text.encode(encoding, "replace").decode(encoding), file=stream)
    stream.flush()


def choose_way(show: bool | str) -> str | None:
    """One of `DISPLAYS`, or None to draw nothing. `NBGPU_SHOW` stands in for `show=True`."""
    if not show:
        return None
    way = show if isinstance(show, str) else os.environ.get("NBGPU_SHOW") or None
    if way not in (*DISPLAYS, None):
        origin = "show" if isinstance(show, str) else "NBGPU_SHOW"
        raise NbgpuError(f"{origin} cannot be {way!r}. Use 'picture' or 'text'.")
    return (way or "picture") if hasattr(host.shell(), "kernel") else "text"

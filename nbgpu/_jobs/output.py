"""Passing on what a job prints."""

import re
import sys
from pathlib import Path

from nbgpu._one_off import Progress

_REDRAW = re.compile(rb"\r|\x1b\[A")  # back to the line's start, or up to an outer bar
_BAR = re.compile(r"\|[^|]*\|")


class Output:
    """Follows the file of one stream. Whole lines are printed, and a bar's latest state is kept."""

    def __init__(self, path: Path, label: str) -> None:
        path.touch()
        self._path, self._label = path, label
        self._position, self._unfinished = 0, b""
        self.status = ""

    def relay(self, *, is_last: bool = False) -> None:
        with self._path.open("rb") as file:
            file.seek(self._position)
            new = file.read()
        self._position += len(new)
        *lines, rest = (self._unfinished + new + b"\n" * is_last).split(b"\n")
        self._unfinished = rest[rest.rfind(b"\r", 0, -1) + 1 :]
        if shown := [f"[{self._label}] {text}" for text in map(_visible, lines) if text]:
            Progress.write("\n".join(shown), file=(stream := getattr(sys, self._path.name)))
            stream.flush()
        self.status = _BAR.sub("", _visible(rest.replace(b"\x1b[A", b""))).strip()


def _visible(line: bytes) -> str:
    """What a terminal would be left showing."""
    return _REDRAW.split(line.removesuffix(b"\r"))[-1].decode(errors="replace").rstrip()

"""Looks at each loader's first steps, for how they are written and their precision."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from nbgpu import _one_off
from nbgpu._marks import IGNORED, marked
from nbgpu._record import torch_private
from nbgpu._record.journal import Journal
from nbgpu._record.patches import Patches
from nbgpu._record.recording import LoaderNote
from nbgpu._record.steps import StepNote
from nbgpu._user_code.holders import user_frames
from nbgpu._user_code.search import find_line, users_sources
from nbgpu._user_code.source import file_label, text_at
from nbgpu._user_code.step import read_step_code

# What asks for bfloat16, the likeliest first.
_IN_AUTOCAST = r"to_bf16\(|\bbf16 *=(?! *False)|precision *= *.bf16", r"autocast\(.*bfloat16"
_IN_WEIGHTS = r"^(?!.*autocast).*\bbfloat16\b", r"Model\w*\.from_pretrained\("


@marked(IGNORED)
class StepStudy:
    """Fills in one note. It reads the user's code twice at most, and autocast until that is on."""

    def __init__(self) -> None:
        self.note = StepNote()
        self._read: set[bool] = set()

    def read_code(self, in_backward: bool = True) -> None:
        if not self._read & {True, in_backward}:
            self._read.add(in_backward)
            self.note.code = read_step_code()
            self.note.code.is_tunable &= in_backward
            self.read_autocast()  # it may have been entered before the watch
            if self.note.code.weights == "bfloat16" and not self.note.line:
                self._place(find_line(dict(users_sources()), _IN_WEIGHTS))

    def read_autocast(self) -> None:
        if not self.note.autocast and torch.is_autocast_enabled("cuda"):
            self.note.autocast = str(torch.get_autocast_dtype("cuda")).removeprefix("torch.")
            if self.note.autocast == "bfloat16":
                self._place(_autocast_line() or find_line(dict(users_sources()), _IN_AUTOCAST))

    def _place(self, found: tuple[str, int, str] | None) -> None:
        if found:
            self.note.file, self.note.line, self.note.source = found


@marked(IGNORED)
class StepStudies:
    """A study for each loader, and under None for the steps that run in no pass."""

    def __init__(
        self, journal: Journal, listening: Callable[[], bool], warn: Callable[[Exception], None]
    ) -> None:
        self.by_loader: defaultdict[int | None, StepStudy] = defaultdict(StepStudy)
        self._journal, self._listening, self._warn = journal, listening, warn
        self._autocast_hook: Patches | None = None

    def main_step(self, loaders: list[LoaderNote]) -> StepNote:
        """The note on the loader with most training steps, or else on what ran in no pass."""
        main = max(range(len(loaders)), key=lambda at: loaders[at].training.batches, default=None)
        return replace(self.by_loader.get(main, StepStudy()).note)

    def follow_autocast(self, is_wanted: bool) -> None:
        """Sets or removes the hook on autocast, which only a pass's first steps pay for."""
        if is_wanted and not self._autocast_hook:
            self._autocast_hook = Patches()
            torch_private.hook_autocast(self._autocast_hook, self._in_autocast)
        elif self._autocast_hook and not is_wanted:
            self._autocast_hook.undo()
            self._autocast_hook = None

    @torch_private.uncompiled
    def _in_autocast(self) -> None:
        self.look(StepStudy.read_autocast)

    def look(self, read: Callable[[StepStudy], None]) -> bool:
        """Takes a look at the running step. False if it is not the watched loop's."""
        if not self._listening() or _one_off.state.active:
            return False
        current = self._journal.current
        try:
            read(self.by_loader[current.loader if current and not current.is_over else None])
        except Exception as error:
            self._warn(error)
        return True


def _autocast_line() -> tuple[str, int, str] | None:
    """The user's running line, if it is the one that enters autocast."""
    for frame in user_frames()[-1:]:
        file, line = frame.f_code.co_filename, frame.f_lineno or 0
        if "autocast" in (text := text_at(file, line) or ""):
            return file_label(file), line, text
    return None

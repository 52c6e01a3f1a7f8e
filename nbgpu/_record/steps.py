"""Notes how the steps are written, and the precision in which they run."""

from dataclasses import dataclass, field

import torch

from nbgpu._marks import IGNORED, marked
from nbgpu._user_code.holders import user_frames
from nbgpu._user_code.search import find_line, users_sources
from nbgpu._user_code.source import file_label, text_at
from nbgpu._user_code.step import StepCode, read_step_code

# What asks for bfloat16, the likeliest first.
_IN_AUTOCAST = r"to_bf16\(|\bbf16 *=(?! *False)|precision *= *.bf16", r"autocast\(.*bfloat16"
_IN_WEIGHTS = r"^(?!.*autocast).*\bbfloat16\b", r"Model\w*\.from_pretrained\("


@dataclass
class StepNote:
    """What the rules need to know of the steps on one loader's batches."""

    code: StepCode = field(default_factory=StepCode)
    autocast: str | None = None  # its dtype on CUDA
    tuned: list[str] | None = None  # the options of `tune_step`, if the step is its own
    file: str | None = None  # the line that asks for bfloat16
    line: int | None = None
    source: str | None = None

    @property
    def precision(self) -> str | None:
        return self.autocast or self.code.weights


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


def _autocast_line() -> tuple[str, int, str] | None:
    """The user's running line, if it is the one that enters autocast."""
    for frame in user_frames()[-1:]:
        file, line = frame.f_code.co_filename, frame.f_lineno or 0
        if "autocast" in (text := text_at(file, line) or ""):
            return file_label(file), line, text
    return None

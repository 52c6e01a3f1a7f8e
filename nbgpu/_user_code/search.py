"""Searches the text of the user's files and cells."""

import re
from collections.abc import Iterable, Iterator

from nbgpu._machine.host import shell
from nbgpu._user_code.holders import user_frames, users_methods, variables_of
from nbgpu._user_code.source import file_label, source_of


def users_sources() -> Iterator[tuple[str, str]]:
    """The running files and those of their objects' classes, then the cells, the latest first."""
    frames = user_frames()
    codes = [frame.f_code for frame in frames]
    kinds = {type(value): value for frame in frames for value in variables_of(frame).values()}
    codes += [code for value in kinds.values() for code in users_methods(value)]
    for file in dict.fromkeys(code.co_filename for code in codes):
        yield source_of(file), file_label(file)
    cells = shell().history_manager.input_hist_raw if shell() else []
    for number, cell in reversed(list(enumerate(cells))):
        yield cell, f"cell {number}"


def find_line(sources: dict[str, str], patterns: Iterable[str]) -> tuple[str, int, str] | None:
    """The file, number and text of a line whose code matches. Earlier patterns win."""
    for pattern in patterns:
        for source, label in sources.items():
            for number, line in enumerate(source.split("\n"), start=1):
                if re.search(pattern, line.partition("#")[0]):
                    return label, number, line.strip()
    return None

"""Tells the user's code from libraries', by the name of its file."""

import functools
import os
import sysconfig
from pathlib import Path

_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent)
_LIBRARY_STARTS = (*(f"{folder}{os.sep}" for folder in _LIBRARY_FOLDERS), "<frozen")
_LIBRARY_MARKS = ("site-packages", "dist-packages", "torchinductor_")
_TYPED = ("<ipython-input", "<stdin>", "<python-input")


@functools.lru_cache(maxsize=4096)
def is_users_file(file: str) -> bool:
    """Code with no file (`python -c`, a `%%time` cell, `exec`) may be the user's, so it counts."""
    return not (file.startswith(_LIBRARY_STARTS) or any(mark in file for mark in _LIBRARY_MARKS))


def is_users_text(file: str) -> bool:
    """Whether its lines can be shown as the user's: not so for a dataclass's `__init__`, say."""
    return file.startswith(_TYPED) if file.startswith("<") else is_users_file(file)

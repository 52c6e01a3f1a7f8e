"""The options of `nbgpu.cache`, checked."""

import os
import re
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from nbgpu._errors import NbgpuError

Size = int | float | str
Limit = int | None  # None is "auto"

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d+)?|\.\d+) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    """A cache's budgets, folder and key."""

    ram: Limit
    gpu: Limit
    folder: Path | None
    disk: Limit
    key: Any  # a name, or for a function a function

    @classmethod
    def checked(cls, ram: Size, gpu: Size, folder: object, disk: Size, key: object) -> "Options":
        sizes = parse_size("ram", ram), parse_size("gpu", gpu), parse_size("disk", disk)
        if folder is None and sizes[2]:
            raise NbgpuError(f"disk={disk!r} needs a folder. Pass folder='cache' as well.")
        if folder is not None:
            if not isinstance(folder, str | os.PathLike) or folder == "":
                raise NbgpuError(f"folder={folder!r} is not a path. Pass one, such as 'cache'.")
            folder = Path(folder).expanduser().absolute()
            if folder.is_file():
                raise NbgpuError(f"{folder} is a file. Pass a folder, which need not exist yet.")
        return cls(sizes[0], sizes[1], None if sizes[2] == 0 else folder, sizes[2], key)


def parse_size(name: str, size: object) -> Limit:
    if isinstance(size, str):
        if size == "auto":
            return None
        if match := _SIZE.fullmatch(size.strip()):
            power = " kmgt".index((match[2] or " ").lower())
            return int(round(float(match[1]) * (1024 if match[3] else 1000) ** power, 0))
    elif isinstance(size, Real) and not isinstance(size, bool):
        number = float(size)
        if number == 0 or 1 <= number < float("inf"):
            return int(number)
    raise NbgpuError(
        f"{name}={size!r} is not a size. Pass bytes, text such as '8GB', 'auto', or 0 for none."
    )


DEFAULTS = Options(ram=None, gpu=0, folder=None, disk=None, key=None)

"""Opening the disk tier's folder."""

import json
import os
from contextlib import suppress
from pathlib import Path

from nbgpu._feed.cache.shared import SharedFile
from nbgpu._feed.cache.shelf import Shelf

VERSION = 1
_MANIFEST = "nbgpu-cache.json"
_FILES = ("nbgpu-cache.index", "nbgpu-cache.data")


def open_folder(folder: Path) -> tuple[Shelf, bool]:
    """The folder's shelf, and whether it can be written. Raises OSError if it is of no use."""
    version = _version(folder)
    if version not in (None, VERSION):
        raise OSError(f"it holds a cache of format {version}, and this nbgpu reads {VERSION}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        shelf = _shelf(folder, os.O_RDWR | os.O_CREAT)
        if version is None:
            with shelf.index.locked():
                manifest = {"format": "nbgpu-cache", "version": VERSION}
                (folder / _MANIFEST).write_text(json.dumps(manifest) + "\n")
    except OSError:
        if version is None:
            raise
        return _shelf(folder, os.O_RDONLY), False
    return shelf, not shelf.data.is_retired  # root may write even where it is not meant to


def _version(folder: Path) -> object:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((folder / _MANIFEST).read_text())["version"]
    return None


def _shelf(folder: Path, flags: int) -> Shelf:
    index, data = (SharedFile(os.open(folder / name, flags, 0o666)) for name in _FILES)
    return Shelf(index, data, checked=True)

"""Lists a folder's files by kind."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nbgpu._datasets.names import (
    is_archive,
    is_image,
    is_parquet,
    is_submission,
    name_some,
)
from nbgpu._errors import NbgpuError

MAX_FILES = 5_000_000

_IDX = re.compile(r"idx\d?[-._](ubyte|int|short|float|double)|[-._]ubyte|\.idx\d?\b")
AUDIO = re.compile(r".+\.(wav|flac|ogg|mp3|m4a|opus|aiff?)", re.IGNORECASE)
# What lies around in datasets without being data. Leaving out any other file gets a warning.
_SIDECAR = re.compile(
    "md|rst|pdf|html?|json|xml|ya?ml|toml|ini|cfg|db|log|py|ipynb|sh|url|lnk|bak|tmp|md5|"
    "pth?|pkl|ckpt|safetensors|xmp|aae|names|cache|lock|partial|identifier"
)
_DATA_AFTER_ALL = re.compile(r"(train|val|test|label|annot|instances).*\.(json|xml|pkl|pt)")
_JUNK = re.compile(
    r"\.|~\$|(__macosx|__pycache__|@eadir|\$recycle\.bin|lost\+found|icon\r|_success)$",
    re.IGNORECASE,
)
_DOCUMENTS = re.compile(r"(readme|licen[cs]e|citation|copying|changelog|requirements)(\.txt)?")


@dataclass
class Files:
    """The files that loading `path` may read, named from `root` with forward slashes, sorted."""

    path: Path
    root: Path
    images: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    arrays: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    sidecars: list[str] = field(default_factory=list)

    @property
    def data_tables(self) -> list[str]:
        """The tables, less Kaggle's sample submission unless that is what was asked for."""
        return [name for name in self.tables if self.path.is_file() or not is_submission(name)]

    def left_out(self, names: Sequence[str], why: str) -> list[str]:
        """The note, if any is due, that keeps files from being skipped silently."""
        return [f"Left out of {self.path}: {name_some(names)} ({why})."] if names else []

    def unread(self) -> list[str]:
        """A note for each kind of file that `load` cannot read, with what to do about it."""
        kinds: dict[str, list[str]] = {}
        for name in self.unreadable:
            why = "load reads no such file"
            why = "unpack an archive to load it" if is_archive(name) else why
            why = "nbgpu.audio.Clips reads audio" if AUDIO.fullmatch(name) else why
            kinds.setdefault(why, []).append(name)
        return [note for why, names in kinds.items() for note in self.left_out(names, why)]

    def locate(self, name: str) -> str:
        return f"{self.root}{os.sep}{name}"

    def add(self, name: str) -> None:
        """File a name under its kind."""
        if is_image(name):
            self.images.append(name)
            return
        base = name.rpartition("/")[2].lower()
        stem, _, suffix = base.rpartition(".")
        unpacked = stem.rpartition(".")[2] if suffix in ("gz", "bz2", "xz", "zip") else suffix
        if _DOCUMENTS.fullmatch(base):
            return
        if unpacked in ("csv", "tsv", "txt") or is_parquet(base):
            self.tables.append(name)
        elif suffix in ("npy", "npz") or (suffix != "zip" and _IDX.search(base)):
            self.arrays.append(name)
        elif _SIDECAR.fullmatch(suffix) and not _DATA_AFTER_ALL.fullmatch(base):
            self.sidecars.append(name)
        else:
            self.unreadable.append(name)


def walk(root: Path, limit: int | None = None) -> Files:
    """Every file under a folder, through links, less hidden files and the system's litter."""
    files, seen, limit = Files(root, root), 0, limit or MAX_FILES
    folders: list[tuple[str, frozenset[str]]] = [("", frozenset())]
    while folders:
        prefix, parents = folders.pop()
        real = os.path.realpath(root / prefix)
        if real in parents:  # a link back to where we came from
            continue
        with os.scandir(root / prefix) as entries:
            found = sorted((e.name, e.is_dir()) for e in entries if not _JUNK.match(e.name))
        if (seen := seen + len(found)) > limit:
            raise NbgpuError(f"{root} holds over {limit:,} files. Pass one of its folders.")
        for name, is_folder in reversed(found):
            if is_folder:
                folders.append((f"{prefix}{name}/", parents | {real}))
        for name, is_folder in found:
            if not is_folder:
                files.add(prefix + name)
    return files

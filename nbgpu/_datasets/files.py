"""Lists a folder's files by kind, reads meaning from their names, and opens them."""

import bz2
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from nbgpu._errors import NbgpuError

MAX_FILES = 5_000_000
SPLITS = ("train", "valid", "test")

_IMAGE = re.compile("png|jpe?g|jpe|jfif|bmp|gif|tiff?|webp|p[pgbn]m|jp2|avif")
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
_SPLIT_WORDS = {
    "train": "train training trainset trn",
    "valid": "valid val validation validate validating valset validset dev eval evaluation",
    "test": "test testing testset tests t10k holdout",
    "extra": "pred predict prediction predictions unlabeled unlabelled",
}
_SPLIT_OF_WORD = {word: split for split, text in _SPLIT_WORDS.items() for word in text.split()}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}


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


def is_image(name: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    return bool(stem and _IMAGE.fullmatch(suffix.lower()))


def is_parquet(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


def is_archive(name: str) -> bool:
    return name.lower().endswith((".zip", ".tar", ".tgz", ".gz", ".rar", ".7z"))


def is_submission(name: str) -> bool:
    return "submission" in name.lower()


def words(name: str) -> list[str]:
    """A name's words in lower case: `X_train` and `xTrain` both give `x`, `train`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"t10k|[^\W\d_]+|\d+", spaced)


def split_in_name(name: str) -> str | None:
    """The split that a name such as `Training` or `seg_test` gives: one of `SPLITS`, or `extra`."""
    said = [_SPLIT_OF_WORD[word] for word in words(name) if word in _SPLIT_OF_WORD]
    return said[0] if len(set(said)) == 1 else None


def split_of(path: str) -> str | None:
    """The split named by the last part of a path that names one."""
    split = next(filter(None, map(split_in_name, reversed(path.split("/")))), None)
    return "test" if split == "extra" else split


def name_some(names: Iterable[object], shown: int = 3) -> str:
    """A short list for a message: `a, b, c and 12 more`."""
    every = [str(name) for name in names]
    rest = f" and {len(every) - shown:,} more" if len(every) > shown else ""
    return ", ".join(every[:shown]) + rest


def damaged(name: object, cause: object) -> NbgpuError:
    return NbgpuError(
        f"{name} cannot be read: {str(cause).rstrip('.')}. "
        "If it is damaged or incomplete, fetch or save it again, or remove it."
    )


@contextmanager
def open_bytes(path: Path, member: str | None = None) -> Iterator[IO[bytes]]:
    """Open a file, unpacking it by its contents: browsers unpack downloads and keep the name."""
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        start = stream.read(8)
        stream.seek(0)
        try:
            if start.startswith(b"PK\3\4"):
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(member or _only_member(archive, path)))
            for magic, unpack in _UNPACKERS.items():
                if start.startswith(magic):
                    stream = stack.enter_context(unpack(stream))
            yield stream
        except _DAMAGE as error:
            raise damaged(path, error) from error


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise NbgpuError(f"{path} is an archive of several files. Unpack it and pass the folder.")
    return names[0]

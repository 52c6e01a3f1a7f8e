"""Which files an item was made from, and whether they have changed since."""

import functools
import os
import stat
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from types import FrameType
from typing import Any

from nbgpu._items.rng import calls_seen
from nbgpu._user_code.source import is_users_file

# A file's size, mtime and ctime, and on disk its checksum. None for a file that is not there.
Stamp = list[int] | None
Stamps = dict[str, Stamp]
_NOT_DATA = ("/dev/null", "/dev/urandom", "/dev/tty", "/proc/", "/sys/", "/etc/", "/usr/lib", "<")
_ASKING = {"exists", "lexists", "isfile", "is_file"}
_BLOCK, _BLOCKS = 65_536, 64  # a checksum covers this many blocks, spread over the file


class _Active(threading.local):
    def __init__(self) -> None:
        self.readings: list[FilesRead] = []  # a cached function may call another


_active = _Active()


class FilesRead:
    """The files behind one computation. `given` are its arguments, `around` its other paths."""

    def __init__(self, given: Iterable[str], around: Iterable[str]) -> None:
        self._stamps = {path: stamp(path) for path in given if _is_or_may_be_file(path)}
        self._around = {path: stamp(path) for path in around}
        self._written: set[str] = set()

    @contextmanager
    def following(self, *, closely: bool) -> Iterator[None]:
        """Notes the files that the block reads.

        `closely` also finds paths that are put together on the way, as from a root and an id.
        """
        _active.readings.append(self)
        try:
            if closely:
                with _spying():
                    yield
            else:
                yield
        finally:
            _active.readings.remove(self)

    def stamps(self, *, checksums: bool) -> Stamps:
        """The files' stamps.

        With `checksums` they outlast a copying of the files, which changes their ctime.
        """
        # A file that changes while the item is made is its log, not its source.
        steady = {path: was for path, was in self._around.items() if was == stamp(path)}
        stamps = {p: was for p, was in (steady | self._stamps).items() if p not in self._written}
        for path, was in stamps.items() if checksums else ():
            if was and was[0]:
                stamps[path] = [*was, _checksum(path, *was)]
        return stamps

    def note(self, path: str, *, is_opened: bool = False, is_written: bool = False) -> None:
        if is_written:
            self._written.add(path)
        elif path not in self._around and _may_be_data(path) and (is_opened or is_file(path)):
            self._around[path] = stamp(path)


def stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(found.st_mode):
        return [0, found.st_mtime_ns]
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path is slow, and raises for a long text)


def are_current(stamps: Stamps, *, or_removed: bool = False) -> bool:
    """Whether each of these files is as it was."""
    for path in stamps:
        _tell(path, is_opened=True)  # an outer cached call depends on them too
    return all(
        _is_current(path, was) or (or_removed and not stamp(path)) for path, was in stamps.items()
    )


def is_unchecked(stamps: Stamps) -> bool:
    """Whether they know a file only by its size and mtime, as those of release 0.1.0 do."""
    return any(each and each[0] and len(each) == 2 for each in stamps.values())


def misses_a_file(read: Callable[[], object]) -> bool:
    """Whether `read` looks for a file that is not there."""
    return None in _files_behind(read).values()


def opened_once(read: Callable[[], object]) -> set[str]:
    """The files that only the first of two readings opens, such as labels loaded on first use."""
    return _files_behind(read).keys() - _files_behind(read).keys()


def tracked_readers(builtins: Iterable[object]) -> dict[int, object]:
    """By id, stand-ins that report their file, for the C functions among these that read one."""
    return {id(f): _passing_on(f) for f in builtins if getattr(f, "__name__", "") == "imread"}


def _files_behind(read: Callable[[], object]) -> Stamps:
    files = FilesRead((), ())
    with files.following(closely=True), suppress(Exception):
        read()
    return files.stamps(checksums=False)


def _is_current(path: str, was: Stamp) -> bool:
    now = stamp(path)
    if not now or not was or now == was[:3]:
        return now == (was and was[:3])
    # A stamp without a ctime was written by release 0.1.0.
    return now[:2] == was[:2] and (len(was) == 2 or was[3:] == [_checksum(path, *now)])


@functools.lru_cache(maxsize=4096)
def _checksum(path: str, size: int, *times: int) -> int:
    """Of a file's content, or of 4 MB from all over a larger one. `times` only key the memo."""
    total = 0
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
            total = zlib.crc32(os.pread(file.fileno(), _BLOCK, start), total)
    return total


def looks_like_path(text: str) -> bool:
    return len(text) < 1024 and ("." in text[-12:] or os.sep in text) and "\n" not in text


def _is_or_may_be_file(text: str) -> bool:
    has_suffix = "." in text[-6:-1] and looks_like_path(text)
    return is_file(text) or (has_suffix and stamp(text) is None)


def _may_be_data(path: str) -> bool:
    """Whether a file may be data, and not something that importing a library reads."""
    is_code = path.endswith((".py", ".pyc", ".so")) or "__pycache__" in path or path in sys.path
    return not is_code and not path.startswith(_NOT_DATA) and is_users_file(path)


def _tell(path: Any, **how: bool) -> None:
    if isinstance(path, str | PurePath):
        for reading in _active.readings:
            reading.note(str(path), **how)


@contextmanager
def _spying() -> Iterator[None]:
    """Also notes the paths that the block passes to functions.

    Python reports the files that it opens. Libraries that open them in C are handed a path.
    """
    _listen()

    def on_call(frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if code.co_argcount and caller and _is_reader(caller.f_code.co_filename):
            variables = frame.f_locals
            first = code.co_name == "__init__"  # from Python 3.12, `self` may be a half-made path
            for name in code.co_varnames[first : min(code.co_argcount, 2)]:
                value = variables.get(name)
                if issubclass(type(value), str | PurePath) and looks_like_path(str(value)):
                    _tell(value, is_opened=code.co_name in _ASKING)

    # OpenCV's reader is called straight from the user's line, with no Python call to see.
    opencv = getattr(sys.modules.get("cv2"), "__dict__", {})
    imread = opencv.get("imread")
    ours = _passing_on(imread) if isinstance(imread, type(len)) else None
    try:
        if ours:
            opencv["imread"] = ours
        with calls_seen(on_call):
            yield
    finally:
        if ours:
            opencv["imread"] = imread


@functools.cache
def _is_reader(file: str) -> bool:
    """Whose calls are worth a look: the user's, a dataset library's, and the cache's own."""
    libraries = ("fastai", "torchvision/datasets", "torchaudio/datasets", "nbgpu")
    return file != __file__ and (is_users_file(file) or any(name in file for name in libraries))


def _passing_on(imread: Any) -> Callable[..., Any]:
    def read(filename: Any, *args: Any, **kwargs: Any) -> Any:
        _tell(filename, is_opened=True)
        return imread(filename, *args, **kwargs)

    return functools.wraps(imread)(read)


@functools.cache
def _listen() -> None:
    """Adds the audit hook that reports opened files.

    Python cannot remove an audit hook. This one does nothing outside a cached computation.
    """

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            _tell(arguments[0], is_opened=True, is_written=bool(arguments[2] & os.O_WRONLY))
        elif event in ("os.listdir", "os.scandir"):
            _tell(arguments[0], is_opened=True)

    sys.addaudithook(on_event)

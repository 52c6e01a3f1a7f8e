"""Which files an item was made from, and whether they have changed since."""

import functools
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from types import FrameType
from typing import Any

from nbgpu._feed.cache.draws import calls_seen
from nbgpu._user_code.source import is_users_file

Stamp = list[int] | None  # size and time of change; None for a file that is not there
Stamps = dict[str, Stamp]
_NOT_DATA = ("/dev/null", "/dev/urandom", "/dev/tty", "/proc/", "/sys/", "/etc/", "/usr/lib", "<")


class _Active(threading.local):
    def __init__(self) -> None:
        self.readings: list[Reading] = []  # a cached function may call another


_active = _Active()


class Reading:
    """The files behind one computation. `given` are its arguments, `around` its other paths."""

    def __init__(self, given: Iterable[str], around: Iterable[str]) -> None:
        self._stamps = {path: stamp(path) for path in given if _is_or_may_be_file(path)}
        self._around = {path: stamp(path) for path in around}
        self._written: set[str] = set()

    @contextmanager
    def following(self, *, closely: bool) -> Iterator[None]:
        """`closely` also finds paths that are put together on the way, as from a root and an id."""
        _active.readings.append(self)
        try:
            if closely:
                with _spying():
                    yield
            else:
                yield
        finally:
            _active.readings.remove(self)

    def stamps(self) -> Stamps:
        # A file that changes while the item is made is its log, not its source.
        steady = {path: was for path, was in self._around.items() if was == stamp(path)}
        return {
            path: was for path, was in (steady | self._stamps).items() if path not in self._written
        }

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
    return [0 if stat.S_ISDIR(found.st_mode) else found.st_size, found.st_mtime_ns]


def is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path is slow, and raises for a long text)


def are_current(stamps: Stamps) -> bool:
    for path in stamps:
        _tell(path, is_opened=True)  # an outer cached call depends on them too
    return all(stamp(path) == was for path, was in stamps.items())


def looks_like_path(text: str) -> bool:
    return len(text) < 1024 and ("." in text[-12:] or os.sep in text) and "\n" not in text


def _is_or_may_be_file(text: str) -> bool:
    has_suffix = "." in text[-6:-1] and looks_like_path(text)
    return is_file(text) or (has_suffix and stamp(text) is None)


def _may_be_data(path: str) -> bool:
    """Not what importing a library reads."""
    is_code = path.endswith((".py", ".pyc", ".so")) or "__pycache__" in path or path in sys.path
    return not is_code and not path.startswith(_NOT_DATA) and is_users_file(path)


def _tell(path: Any, **how: bool) -> None:
    if isinstance(path, str | PurePath):
        for reading in _active.readings:
            reading.note(str(path), **how)


@contextmanager
def _spying() -> Iterator[None]:
    """Python reports the files that it opens. Libraries that open them in C are handed a path."""
    _listen()

    def on_call(frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if code.co_argcount and caller and _is_reader(caller.f_code.co_filename):
            variables = frame.f_locals
            first = code.co_name == "__init__"  # from Python 3.12, `self` may be a half-made path
            for name in code.co_varnames[first : min(code.co_argcount, 2)]:
                value = variables.get(name)
                if issubclass(type(value), str | PurePath) and looks_like_path(str(value)):
                    _tell(value)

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
    """Python cannot remove an audit hook. This one does nothing outside a cached computation."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            _tell(arguments[0], is_opened=True, is_written=bool(arguments[2] & os.O_WRONLY))
        elif event in ("os.listdir", "os.scandir"):
            _tell(arguments[0], is_opened=True)

    sys.addaudithook(on_event)

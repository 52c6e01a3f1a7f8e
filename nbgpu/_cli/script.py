"""`nbgpu run`: an unchanged script under a watch."""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from types import FrameType, ModuleType

from filelock import FileLock, Timeout

from nbgpu._errors import NbgpuError
from nbgpu._record.gauges import own_rank
from nbgpu._run import Run
from nbgpu._run.saving import RankFile, merge, read_all
from nbgpu._run.watching import Watch
from nbgpu._show.displays import print_above_bars


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which torchrun sends to the other ranks when one dies."""


def run_script(script: Path, arguments: list[str], save: Path | None) -> int:
    """Runs a script under a watch, and gives its exit code."""
    if not script.is_file():
        raise NbgpuError(f"There is no script {script}. Usage: nbgpu run script.py [arguments]")
    reporter = Reporter(save)
    watch = Watch(script.name, reporter.file or True)
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    signal.signal(signal.SIGTERM, _on_terminate)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_restore_termination)
    process, run, file = os.getpid(), None, script.absolute()
    try:
        with watch as run:
            try:
                _execute(file)
            except Exception:
                # If another rank's death caused it, SIGTERM follows, and would cut the watch short.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                raise
    except _Terminated:
        return 128 + signal.SIGTERM
    except (Exception, KeyboardInterrupt) as error:
        _print_traceback(error, file)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    finally:
        if run is not None and os.getpid() == process:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            reporter.finish(run)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return 0


def _execute(file: Path) -> None:
    """Runs a file as `python file` would. runpy changes `sys.argv[0]` or `__file__`."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(main))


def _on_terminate(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Terminated


def _restore_termination() -> None:
    """Gives a forked child the usual SIGTERM, with which pools end their processes."""
    if signal.getsignal(signal.SIGTERM) is _on_terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _print_traceback(error: BaseException, script: Path) -> None:
    """Prints an error as Python would have, from the script's first frame."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename != str(script):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)


class Reporter:
    """Saves and prints a script's result, whether it runs alone or as one rank of many.

    No rank waits for another: each merges what is there, and the last one's merge is whole.
    """

    def __init__(self, save: Path | None) -> None:
        self._save = save
        self._rank, self._world_size = own_rank()
        self.file = RankFile.for_outer_watch()  # a notebook cell, which gives the verdict itself
        self._speaks = self.file is None
        if self.file is None and self._rank is not None:
            # Beside the result, the folder is shared by every machine that shares that.
            launcher = Path(tempfile.gettempdir(), f"nbgpu-ranks-{os.getppid()}")
            self.file = RankFile(save.with_name(f"{save.name}.ranks") if save else launcher)
            for mark in ("reported", f"left-{self._rank}"):  # an earlier job's, which was killed
                (self.file.folder / mark).unlink(missing_ok=True)

    def finish(self, run: Run) -> None:
        """Reports the run. What goes wrong here is said, but the exit code stays the script's."""
        try:
            if self.file and self._rank is not None:
                with FileLock(self.file.folder / "lock", timeout=20):
                    self._finish_rank(self.file.folder, run._read().outcome)
            elif self._save:
                run.save(self._save)
        except (NbgpuError, OSError, Timeout) as error:
            print(f"nbgpu: {error}", file=sys.stderr)

    def _finish_rank(self, folder: Path, outcome: str) -> None:
        recordings = [each for each in read_all(folder) if each.world_size == self._world_size]
        if not recordings:
            return  # they could not be written, which the watch has said
        ended = sum(each.outcome != "running" for each in recordings)
        merged = Run._of(merge(recordings, final=True))
        if self._save:
            merged.save(self._save)
        if not self._speaks:
            return
        # After a failure the launcher ends the rest, and some may never get this far.
        over = ended == self._world_size or outcome != "finished"
        if over and not (folder / "reported").exists():
            (folder / "reported").touch()
            print_above_bars(repr(merged))
        # A rank whose watch has ended may still be on its way to the lock, and to these files.
        (folder / f"left-{self._rank}").touch()
        if all((folder / f"left-{rank}").exists() for rank in range(self._world_size)):
            shutil.rmtree(folder, ignore_errors=True)

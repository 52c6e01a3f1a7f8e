"""`nbgpu run`: an unchanged script under a watch."""

import os
import signal
import sys
from pathlib import Path
from types import FrameType, ModuleType

from nbgpu._cli.job import Job
from nbgpu._errors import NbgpuError
from nbgpu._run.watching import Watch


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which torchrun sends to the other ranks when one dies."""


def run_script(script: Path, arguments: list[str], save: Path | None) -> int:
    """The script's exit code."""
    if not script.is_file():
        raise NbgpuError(f"There is no script {script}. Usage: nbgpu run script.py [arguments]")
    job = Job(save)
    watch = Watch(script.name, job.display())
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    signal.signal(signal.SIGTERM, _on_terminate)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_restore_termination)
    process, run, file = os.getpid(), None, script.absolute()
    try:
        with watch as run:
            _execute(file)
    except _Terminated:
        return 128 + signal.SIGTERM
    except (Exception, KeyboardInterrupt) as error:
        _print_traceback(error, file)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    finally:
        if run is not None and os.getpid() == process:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            job.finish(run)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return 0


def _execute(file: Path) -> None:
    """As `python file` would. runpy would change `sys.argv[0]`, or leave `__file__` relative."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(main))


def _on_terminate(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Terminated


def _restore_termination() -> None:
    """Pools end their processes with SIGTERM."""
    if signal.getsignal(signal.SIGTERM) is _on_terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _print_traceback(error: BaseException, script: Path) -> None:
    """As Python would have, from the script's first frame."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename != str(script):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)

"""What happens in a card's worker, which imports torch once and forks a process for each job.

It never starts CUDA, so its forks can. Whatever a job leaves, in memory or as a ruined CUDA
context, ends with that job's process.
"""

import multiprocessing
import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil

# A job's loaders inherit the method, and only forks can run a cell's code unpickled.
_START_METHOD = "fork" if sys.platform == "linux" else "loky"


def start(notebook: int, path: list[str], folder: Path) -> None:
    """Prepares a new worker. torch comes last, so that an interrupt finds the rest in place."""
    if hasattr(os, "setsid"):
        os.setsid()  # Jupyter's interrupts now miss it, and its descendants can always be found
    threading.Thread(target=_end_with, args=(notebook, folder), daemon=True).start()
    sys.path[:] = path  # loky takes "" for the folder in which the notebook started
    import_module("nbgpu._jobs.job")


def run_in_new_process(folder: Path) -> int:
    """Runs the job in this folder, and returns its exit code."""
    context = multiprocessing.get_context(_START_METHOD)
    run = import_module("nbgpu._jobs.job").run
    process = context.Process(target=run, args=(folder,))  # type: ignore[attr-defined]
    process.start()
    process.join()
    end_session(os.getpid())
    return int(process.exitcode)


def end_session(worker: int) -> None:
    """Kills what descends from a worker, orphans included, and waits until it is gone."""
    is_left = hasattr(os, "getsid")
    while is_left:
        is_left = False
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                is_member = pid != os.getpid() and os.getsid(pid) == worker
                if is_member and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    is_left = True
        time.sleep(0.01)


def _end_with(notebook: int, folder: Path) -> None:
    """Cleans up after a notebook that is killed, and so cannot."""
    while psutil.pid_exists(notebook) and (os.getppid() == notebook or os.name == "nt"):
        time.sleep(0.2)
    end_session(os.getpid())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)

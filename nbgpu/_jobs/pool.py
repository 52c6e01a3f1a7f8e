"""The notebook's side of the workers: one loky executor for each card."""

import os
import sys
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from joblib.externals import loky

from nbgpu._jobs import worker
from nbgpu._machine import cards, host
from nbgpu._machine.interrupts import interrupts_deferred

_REFRESH_SECONDS = 0.2
_THREAD_LIMITS = (
    *(f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA", "NUMEXPR")),
    "OPENCV_FOR_THREADS_NUM",
)


class Worker:
    """Runs one job at a time, in a process that starts with the first.

    Interrupts wait, since one would lose a process that is half started or half stopped.
    """

    def __init__(self, environment: dict[str, str], folder: Path) -> None:
        self._environment, self._folder = environment, folder
        self._executor: Any = None

    def submit(self, job_folder: Path) -> Future[int]:
        """Starts the job in this folder, and gives its future exit code."""
        with interrupts_deferred():
            if self._executor:
                with suppress(loky.BrokenProcessPool):
                    return self._submit(job_folder)
                self.close()
            self._executor = loky.ProcessPoolExecutor(
                max_workers=1,
                initializer=worker.start,
                initargs=(os.getpid(), sys.path, self._folder),
                env=self._environment,
            )
            self._pid = self._executor.submit(os.getpid)
            return self._submit(job_folder)

    def close(self) -> None:
        """Kills the worker, its job and all that the job has started."""
        with interrupts_deferred():
            if self._executor:
                self._executor.shutdown(kill_workers=True)
                self._executor = None
                if not self._pid.exception():
                    worker.end_session(self._pid.result())

    def _submit(self, job_folder: Path) -> Future[int]:
        future: Future[int] = self._executor.submit(worker.run_in_new_process, job_folder)
        return future


def workers_for(jobs: int, folder: Path) -> list[Worker]:
    """A worker for each card that these jobs can use, or one for the CPU. They share the cores."""
    own_cards = cards.environments()[:jobs] or [{}]
    threads = max(1, min(torch.get_num_threads(), host.usable_cores() // len(own_cards)))
    common = {
        **dict.fromkeys(_THREAD_LIMITS, str(threads)),
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # sets in one order on all cards
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
    }
    return [Worker(common | card, folder) for card in own_cards]


def ended_among(exit_codes: list[Future[int]]) -> set[Future[int]]:
    """Waits for a job to end, but only until it is time to pass on their output."""
    with interrupts_deferred():  # or a lock that loky needs could stay held
        return wait(exit_codes, _REFRESH_SECONDS, FIRST_COMPLETED).done

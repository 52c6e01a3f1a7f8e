"""Gives each free worker the next job, and collects how the jobs end."""

import pickle
import shutil
import signal
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nbgpu._errors import NbgpuError
from nbgpu._items.rng import draw_seed
from nbgpu._jobs import job, parcels
from nbgpu._jobs.output import Output
from nbgpu._jobs.pool import Worker, ended_among, workers_for
from nbgpu._jobs.settings import Settings
from nbgpu._one_off import Progress


class _Running(NamedTuple):
    key: Any
    folder: Path
    definitions: parcels.Definitions
    outputs: list[Output]
    exit_code: Future[int]


class Schedule:
    """The jobs of one call. `results` and `failures` fill as they end, under the items' keys."""

    def __init__(self, function: Callable[[Any], Any], items: dict[Any, Any]) -> None:
        self.results: dict[Any, Any] = {}
        self.failures: dict[Any, str] = {}
        self._function, self._items, self._settings = function, items, pickle.dumps(Settings())
        self._waiting = enumerate(items, start=draw_seed(torch.default_generator))  # seed, key
        self._running: dict[Worker, _Running] = {}
        self._shown = 0, ""

    def run(self) -> None:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nbgpu-jobs-")))
            bar = stack.enter_context(Progress(total=len(self._items), desc="Jobs", unit="job"))
            stack.callback(self._rescue, bar)
            workers = workers_for(len(self._items), folder)
            for worker in workers:
                stack.enter_context(closing(worker))
            for worker in workers:
                self._start_next(worker, folder)
            while self._running:
                ended = ended_among([running.exit_code for running in self._running.values()])
                for worker, running in list(self._running.items()):
                    if running.exit_code in ended:
                        self._collect(worker)
                        self._start_next(worker, folder)
                self._show(bar)

    def _start_next(self, worker: Worker, parent: Path) -> None:
        for seed, key in self._waiting:
            folder, item = Path(tempfile.mkdtemp(dir=parent)), self._items[key]
            try:
                (folder / job.SETTINGS).write_bytes(self._settings)
                definitions = parcels.send((self._function, item, seed), folder / job.PARCEL)
            except Exception as error:
                shutil.rmtree(folder, ignore_errors=True)
                self._refuse(key, error)
                continue
            outputs = [Output(folder / name, f"job {key}") for name in job.STREAMS]
            exit_code = worker.submit(folder)
            self._running[worker] = _Running(key, folder, definitions, outputs, exit_code)
            return

    def _refuse(self, key: Any, error: Exception) -> None:
        """Says why a job could not be sent. If the function is the cause, then none can be."""
        if not parcels.can_send(self._function):
            names = ", ".join(parcels.unsendable_names(self._function)) or "something"
            raise NbgpuError(
                f"The function uses {names}, which cannot be pickled for another process: "
                f"{error!r}. Create that inside the function."
            ) from None
        if parcels.can_send(self._items[key]):
            place = tempfile.gettempdir()
            self._fail(
                key, f"Its data could not be written: {error!r}. Free some disk space in {place}."
            )
        else:
            advice = "Pass a name or a number, and create the object inside the function."
            self._fail(key, f"Its item cannot be pickled: {error!r}. {advice}")

    def _collect(self, worker: Worker) -> None:
        key, folder, definitions, outputs, exit_code = self._running[worker]
        for output in outputs:
            output.relay(is_last=True)
        if (folder / job.RESULT).exists():
            try:
                self.results[key] = parcels.receive_back(folder / job.RESULT, definitions)
            except Exception as error:
                self._fail(key, f"Its result cannot be unpickled: {error!r}. {job.RESULT_ADVICE}")
        elif (folder / job.FAILURE).exists():
            self._fail(key, (folder / job.FAILURE).read_text("utf-8"))
        else:
            self._fail(key, _why_it_died(None if exit_code.exception() else exit_code.result()))
        del self._running[worker]
        shutil.rmtree(folder, ignore_errors=True)

    def _rescue(self, bar: Progress) -> None:
        """Collects any job that ended just before an interrupt."""
        for worker, running in list(self._running.items()):
            if (running.folder / job.RESULT).exists():
                self._collect(worker)
        self._running.clear()
        self._show(bar)

    def _fail(self, key: Any, why: str) -> None:
        self.failures[key] = why
        if len(self.results) + len(self.failures) < len(self._items):  # else the error is next
            is_new = list(self.failures.values()).count(why) == 1
            Progress.write(f"[job {key}] failed" + (f":\n{why}" if is_new else " in the same way."))

    def _show(self, bar: Progress) -> None:
        states = []
        for running in self._running.values():
            for output in running.outputs:
                output.relay()
                states += [f"job {running.key}: {output.status}"] if output.status else []
        done, status = len(self.results) + len(self.failures), " · ".join(states)
        if (done, status) != self._shown:
            self._shown = done, status
            bar.update(done - bar.n)
            bar.set_postfix_str(status)


def _why_it_died(exit_code: int | None) -> str:
    if exit_code is None or exit_code == -9:  # the worker died too, or SIGKILL
        return (
            "Its process was killed, most likely by the system for lack of RAM. Each running job "
            "has its own copy of the data: load less of it at once, or lower num_workers."
        )
    how = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
    return f"Its process crashed ({how}). Anything that it printed is above, and may say where."

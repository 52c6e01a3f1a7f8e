"""Reading a whole source once, in forked workers where that pays."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader, Dataset

from nbgpu._feed.progress import Progress
from nbgpu._feed.storage.packed import Packer
from nbgpu._feed.workers import as_it_is, can_fork, stop
from nbgpu._machine.host import usable_cores
from nbgpu._sources.probe import Probe

_MAX_WORKERS = 16
_PARALLEL_SECONDS = 0.5  # less work than this is done before workers have started


def read_all(
    read: Callable[[range], Any],
    write: Callable[[range, Any], None],
    probe: Probe,
    *,
    count: int,
    step: int,
    seconds: float,
    unit: str,
) -> None:
    """`write(run, read(run))` for each run of `step` numbers, in order.

    `seconds` is about how long one process would read for.
    """
    runs = [range(start, min(start + step, count)) for start in range(0, count, step)]
    packer, workers = Packer(), _workers_for(probe, seconds)
    with ExitStack() as stack:
        results: Any = [None] * len(runs)
        if workers:
            results = _started(_Runs(read, runs, probe, packer), workers)
            stack.callback(stop, results)
        progress = stack.enter_context(Progress(total=count, desc="Preloading", unit=f" {unit}"))
        for run, packed in zip(runs, results, strict=True):
            # What fails in a worker is done again here, where it raises with its own traceback.
            write(run, read(run) if packed is None else packer.loads(packed))
            progress.update(len(run))


def _workers_for(probe: Probe, seconds: float) -> int:
    worthwhile = seconds > _PARALLEL_SECONDS and usable_cores() > 1
    safe = can_fork() and not probe.parts.holds_open_files()
    return min(usable_cores(), _MAX_WORKERS) if worthwhile and safe else 0


def _started(runs: "_Runs", workers: int) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own count of the cores ignores containers
        loader = DataLoader(
            runs, None, collate_fn=as_it_is, num_workers=workers, multiprocessing_context="fork"
        )
        return iter(loader)


class _Runs(Dataset[bytes | None]):
    def __init__(
        self, read: Callable[[range], Any], runs: list[range], probe: Probe, packer: Packer
    ) -> None:
        self._read, self._runs, self._streams, self._packer = read, runs, probe.streams, packer

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, number: int) -> bytes | None:
        self._streams.seed_worker(number * _MAX_WORKERS)
        try:
            # Bytes travel through a pipe. Tensors would need /dev/shm, which may be tiny.
            return self._packer.dumps(self._read(self._runs[number]))
        except Exception:
            return None

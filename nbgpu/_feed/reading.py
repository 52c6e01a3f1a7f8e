"""Reading a whole source once, in forked workers where that pays."""

import sys
import warnings
from collections.abc import Callable, Generator
from typing import Any

from torch.utils.data import DataLoader, Dataset, get_worker_info
from tqdm.auto import tqdm

from nbgpu._feed.storage.packed import Packer
from nbgpu._machine.host import usable_cores
from nbgpu._sources.probe import Probe

MAX_WORKERS = 16
_PARALLEL_SECONDS = 0.5  # less work than this is done before workers have started


class Progress(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm leaves a thread running for good


def can_fork() -> bool:
    """Workers must be forks: they share the stored bytes, and run code that has no name."""
    return sys.platform == "linux" and get_worker_info() is None


def workers_for(probe: Probe, seconds: float) -> int:
    worthwhile = seconds > _PARALLEL_SECONDS and usable_cores() > 1
    safe = can_fork() and not probe.parts.holds_open_files()
    return min(usable_cores(), MAX_WORKERS) if worthwhile and safe else 0


def read_runs(
    read: Callable[[range], Any], runs: list[range], probe: Probe, workers: int
) -> Generator[Any, None, None]:
    """`read(run)` for each run, in order. Close the generator to stop the workers."""
    if not workers:
        yield from map(read, runs)
        return
    packer = Packer()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own count of the cores ignores containers
        loader = DataLoader(
            _Runs(read, runs, probe, packer),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            multiprocessing_context="fork",
        )
        results: Any = iter(loader)
    try:
        for run, packed in zip(runs, results, strict=True):
            # What fails in a worker is done again here, where it raises with its own traceback.
            yield read(run) if packed is None else packer.loads(packed)
    finally:
        results._shutdown_workers()


class _Runs(Dataset[bytes | None]):
    def __init__(
        self, read: Callable[[range], Any], runs: list[range], probe: Probe, packer: Packer
    ) -> None:
        self._read, self._runs, self._streams, self._packer = read, runs, probe.streams, packer

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, number: int) -> bytes | None:
        info = get_worker_info()
        assert info
        self._streams.seed_private(info.seed + number * MAX_WORKERS)
        try:
            # Bytes travel through a pipe. Tensors would need /dev/shm, which may be tiny.
            return self._packer.dumps(self._read(self._runs[number]))
        except Exception:
            return None


def _unchanged(value: Any) -> Any:
    return value

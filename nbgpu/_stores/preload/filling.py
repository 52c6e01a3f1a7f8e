"""Reading a whole source once, in forked workers where that pays."""

import ctypes
import itertools
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbgpu._items.packing import Packer
from nbgpu._items.probe import Probe
from nbgpu._items.trays import Parcel, Tray
from nbgpu._items.workers import Indexed, as_it_is, can_fork, stop
from nbgpu._machine.host import usable_cores
from nbgpu._one_off import Progress

_MAX_WORKERS = 16
_AHEAD = 2  # runs that each worker has been given
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES, _OLD_GLIBCS_MOST = 2**28, 2**25
_PARALLEL_SECONDS = 0.5  # less work than this is done before workers have started
_QUICK_ITEM, _COLD_FACTOR = 1e-4, 4  # a few cold readings overstate such an item's seconds


def read_all(
    read: Callable[[range], Any],
    write: Callable[[range, Any], None],
    probe: Probe,
    *,
    count: int,
    step: int,
    seconds: float,
    unit: str,
    lends: bool = False,
) -> None:
    """`write(run, read(run))` for each run of `step` numbers, in order.

    `seconds` is about how long one process would read for. With `lends`, `write` copies what it
    keeps, so it may be given arrays whose memory is used again.
    """
    runs = [range(start, min(start + step, count)) for start in range(0, count, step)]
    packer, workers = Packer(), workers_for(probe, seconds)
    with ExitStack() as stack:
        results: Any = [None] * len(runs)
        if workers:
            # One more for each worker, which goes on while its last run is being written.
            trays = [Tray(packer) for _ in range(workers * (_AHEAD + 1))]
            for tray in trays:
                stack.callback(tray.clear)
            jobs = [*zip(runs, itertools.cycle(trays))]
            results = _started(lambda n: _in_worker(read, probe, *jobs[n]), len(runs), workers)
            stack.callback(stop, results)
            # torch's threads spin between writes, on the cores that the workers need.
            stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
            torch.set_num_threads(min(threads, max(1, usable_cores() - workers)))
        progress = stack.enter_context(Progress(total=count, desc="Preloading", unit=f" {unit}"))
        for number, (run, parcel) in enumerate(zip(runs, results, strict=True)):
            # What fails in a worker is done again here, where it raises with its own traceback.
            write(run, read(run) if parcel is None else jobs[number][1].get(parcel, lends))
            progress.update(len(run))


def workers_for(probe: Probe, seconds: float) -> int:
    """How many would share a reading that takes one process so long."""
    are_quick = seconds < _QUICK_ITEM * len(probe.source)
    least = _PARALLEL_SECONDS * (_COLD_FACTOR if are_quick else 1)
    worthwhile = seconds > least and usable_cores() > 1 and probe.source.gains_from_workers
    safe = can_fork() and not (probe.parts.holds_open_files() or probe.parts.holds_threads())
    return min(usable_cores(), _MAX_WORKERS) if worthwhile and safe else 0


def _started(read: Callable[[int], Parcel | None], count: int, workers: int) -> Any:
    with warnings.catch_warnings(action="ignore"):  # torch's count of the cores ignores containers
        options: Any = {"num_workers": workers, "multiprocessing_context": "fork"}
        options |= {"sampler": range(count), "prefetch_factor": _AHEAD, "collate_fn": as_it_is}
        return iter(DataLoader(Indexed(read), None, worker_init_fn=_keep_freed_memory, **options))


def _keep_freed_memory(worker: int) -> None:
    """Makes a worker's glibc keep freed pages: getting new ones takes as long as decoding."""
    with suppress(AttributeError):  # another C library
        set_option = ctypes.CDLL(None).mallopt
        if any(set_option(_M_MMAP_THRESHOLD, most) for most in (_KEPT_BYTES, _OLD_GLIBCS_MOST)):
            set_option(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def _in_worker(read: Callable[[range], Any], probe: Probe, run: range, tray: Tray) -> Parcel | None:
    probe.generators.seed_worker(run.start * _MAX_WORKERS)
    try:
        return tray.put(read(run))
    except Exception:
        return None

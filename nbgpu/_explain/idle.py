"""Divides the time for which a GPU stood idle among the things that kept it waiting.

A GPU works through its queue whatever the host is doing, so the host's time in something proves
no loss. Each suspect claims what the host spent on it, and gets no more than the idle time that
the suspects before it have left.
"""

import statistics
from dataclasses import dataclass

from nbgpu._explain import thresholds
from nbgpu._record.lines import stages
from nbgpu._record.recording import LoaderNote, Recording, Site, mean_level, seconds_in


@dataclass(frozen=True)
class Losses:
    """Seconds that the model lost outside its loaders' fetches."""

    workers: float = 0.0  # the training thread waited for a core that a loader's worker had
    other_programs: float = 0.0  # or that something else had
    anomaly_detection: float = 0.0
    overhead: float = 0.0
    transfer: float = 0.0
    host_sync: float = 0.0
    between_passes: float = 0.0  # in work that is not known to be overhead
    small_steps: float = 0.0


def divide_idle_time(recording: Recording, sites: list[Site], utilization: float) -> Losses:
    """What a GPU's idle time went to, given the loop's `sites`."""
    busy = (recording.seconds + thresholds.NVML_LAG) * utilization - _busy_at_first(recording)
    waits = recording.training.wait + recording.validation.wait
    idle = max(0.0, steady_seconds(recording) - busy - waits)

    def claim(seconds: float) -> float:
        nonlocal idle
        granted = min(max(0.0, seconds), idle)
        idle -= granted
        return granted

    def elapsed_in(*wanted: str) -> float:
        """The time in these stages, with that in the run queue, which no sample holds."""
        return sum(s.cpu * (1 + stretch) + s.blocked for s in sites if s.stage in wanted)

    stretch = _stretch(recording)
    copying = _copying(recording, elapsed_in(stages.COPY), busy)
    # A blocking copy first waits for the queue, like any other synchronization.
    syncing = max(0.0, elapsed_in(stages.COPY) - copying) + elapsed_in(stages.SYNC)
    round_trips = max(0.0, syncing - busy - copying)  # with nothing left to wait for
    crowded = _time_without_a_core(sites, stretch)
    by_workers = min(crowded, sum(site.cpu for site in recording.sites if site.in_worker))
    in_passes = sum(t.fetch + t.step for t in (recording.training, recording.validation))
    outside_passes = _loop_seconds(recording) - in_passes
    return Losses(
        workers=claim(by_workers),
        other_programs=claim(crowded - by_workers),
        anomaly_detection=claim(seconds_in(sites, stages.ANOMALY)),
        overhead=claim(seconds_in(sites, *stages.OVERHEAD_STAGES)),
        transfer=claim(copying),
        # A sync costs its own round trip, and what the host then needs to refill the queue.
        host_sync=claim(min(syncing, round_trips + seconds_in(sites, stages.MODEL))),
        between_passes=claim(outside_passes - elapsed_in(*stages.OVERHEAD_STAGES) - syncing),
        small_steps=idle,
    )


def steady_seconds(recording: Recording) -> float:
    """The run without what happens only once: set-up, nbgpu's loading and the warm-up."""
    return max(1e-9, _loop_seconds(recording) - warmup_seconds(recording))


def warmup_seconds(recording: Recording) -> float:
    """What the first steps took to load libraries, choose kernels and compile."""
    sampled = [site for site in recording.sites if site.loader is not None]
    return max(
        sum(map(_first_steps_excess, recording.loaders)), seconds_in(sampled, stages.STARTUP)
    )


def _loop_seconds(recording: Recording) -> float:
    return recording.seconds - recording.setup_seconds - recording.one_off_seconds


def _busy_at_first(recording: Recording) -> float:
    """The GPU's own work during set-up and the first steps' warm-up, such as trying kernels."""
    began = recording.setup_seconds + recording.one_off_seconds
    if recording.spans:  # some of that loading may have come later
        began = min(began, recording.spans[0].start)
    if not (warm := began + sum(map(_first_steps_excess, recording.loaders))):
        return 0.0
    points = [point for point in recording.points if point.time <= warm + thresholds.NVML_LAG]
    used = [f"gpu{gpu.index}.utilization" for gpu in recording.gpus if gpu.used]
    levels = [mean_level(points, name) or 0.0 for name in used]
    return statistics.fmean(levels) * points[-1].time if points else 0.0


def _first_steps_excess(note: LoaderNote) -> float:
    later_steps = note.training.batches + note.validation.batches - len(note.first_steps)
    if later_steps < 1:
        return 0.0
    usual = (note.training.step + note.validation.step - sum(note.first_steps)) / later_steps
    return sum(max(0.0, step - thresholds.SLOW_FIRST_STEP * usual) for step in note.first_steps)


def _copying(recording: Recording, in_copy_calls: float, busy: float) -> float:
    """How long the loop's uploads kept the bus, which NVML does not count as busy."""
    uploaded = sum(
        (note.sample_bytes or 0) * (note.training.samples + note.validation.samples)
        for note in recording.loaders
        if not note.on_device
    )
    capability = max((gpu.capability or 0 for gpu in recording.gpus if gpu.used), default=0)
    bus_rate = next(rate for least, rate in thresholds.BUS_RATES if capability >= least)
    at_most = uploaded / thresholds.SLOWEST_UPLOAD
    return max(
        uploaded / bus_rate,  # even where the calls do not block
        min(in_copy_calls, at_most),
        in_copy_calls - busy,  # of data that no loader served
    )


def _stretch(recording: Recording) -> float:
    """The seconds that the training thread waited for a core, for each second that it had one."""
    own = (site for site in recording.sites if site.loader is not None and not site.in_worker)
    on_a_core = sum(site.cpu for site in own)
    return (recording.run_queue_seconds or 0.0) / on_a_core if on_a_core else 0.0


def _time_without_a_core(sites: list[Site], stretch: float) -> float:
    """How long the host's work waited for a core. Its own waiting loses nothing by that."""
    working = [site for site in sites if site.stage not in (stages.SYNC, stages.COPY)]
    # Backward runs on autograd's thread, which queues likewise while this one is blocked.
    backward = sum(site.blocked for site in working if site.stage == stages.MODEL)
    return stretch * (sum(site.cpu for site in working) + backward / (1 + stretch))

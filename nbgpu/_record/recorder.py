"""Measures the thread that starts it, until it is stopped or its trial is over."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime

import torch

from nbgpu import _one_off
from nbgpu._errors import warn_without_raising
from nbgpu._machine.accelerator import Cuda, other_gpu_in_use
from nbgpu._machine.poller import Poller
from nbgpu._marks import IGNORED, marked
from nbgpu._record import torch_private
from nbgpu._record.deadline import TrialOver as TrialOver
from nbgpu._record.device import Device
from nbgpu._record.gauges import Gauges, gpu_memory, own_rank
from nbgpu._record.hooks import LoaderHooks, hook_tuned_steps
from nbgpu._record.ledger import FIRST_STEPS, TRAINING, Ledger
from nbgpu._record.lines.profile import LineProfile
from nbgpu._record.lines.sampler import POLL_PERIOD
from nbgpu._record.patches import Patches
from nbgpu._record.progress import BATCH, Forecast
from nbgpu._record.recording import Point, Recording
from nbgpu._record.roster import Roster
from nbgpu._record.stopwatch import JOURNAL_SECONDS, Stopwatch
from nbgpu._record.timeline import Timeline
from nbgpu._user_code.loops import Loop, running_loops

TICK = 0.5  # between readings of the machine; half of that in a run's first second


@marked(IGNORED)
class Recorder:
    """Runs a stopwatch on the training thread, while a second thread reads the machine.

    `on_tick` is called about twice a second: by the training thread between batches where it
    can, because some hosts drop output from other threads, and otherwise by the second thread.
    `on_fork` is called in a forked process, other than a loader's worker, that starts a pass.
    `on_loader` is given each new loader, and the index of its note in the recording.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        limit: float | None = None,
        on_tick: Callable[[], None] = lambda: None,
        on_fork: Callable[[], None] = lambda: None,
        on_loader: Callable[[int, object], None] = lambda index, loader: None,
        clock: Callable[[], float] = time.perf_counter,
        device: Device | None = None,
    ) -> None:
        self.name = name
        self.declared: str | None = None  # a framework's word for the passes that start now
        self.is_tick_due = False
        self._limit = limit
        self._on_tick = on_tick
        self._on_fork = on_fork
        self._device = device or Cuda()
        self._ledger = Ledger()
        roster = Roster(self._ledger, on_loader)
        self._stopwatch = Stopwatch(self, self._ledger, roster, self._device, clock)
        self._journal = self._stopwatch.journal
        self._timeline, self._forecast = Timeline(), Forecast()
        self._debug_modes: set[str] = set()
        self._rank, self._world_size = own_rank()
        self._on_other_gpu: bool | None = None
        self._warned = False
        self._cleanup: list[Callable[[], None]] = []

    def start(self) -> None:
        """Starts measuring. If this is interrupted, `close` undoes as much as was done."""
        stopwatch, self._gauges = self._stopwatch, Gauges()
        self._lines = LineProfile(self._ledger, lambda: self._journal.moment(stopwatch.is_fetching))
        sampler = self._sampler = self._lines.sampler
        self._watcher = Poller(self._poll, lambda: sampler.poll_period if sampler else POLL_PERIOD)
        patches = Patches()
        self._cleanup = [self._watcher.stop, self._lines.close, patches.undo, self._gauges.close]
        self._cleanup.append(lambda: stopwatch.follow_autocast(False))
        LoaderHooks(patches, stopwatch)
        torch_private.hook_steps(patches, stopwatch.before_backward, stopwatch.after_optimizer)
        stopwatch.follow_autocast(True)
        hook_tuned_steps(patches, stopwatch)
        torch_private.slice_worker_waits(patches, self._tick_if_due)
        torch_private.wrap_worker_tasks(patches, self._wrap_task)
        if sampler:
            sampler.start()
        with self.guarded():
            self._device.refresh()
        self._date = datetime.now().astimezone().isoformat(timespec="seconds")
        stopwatch.start(self._limit)
        self._started = self._ticked = time.monotonic()
        self._watcher.start()
        self._process, self._stopwatch.thread = os.getpid(), threading.get_ident()

    def stop(self, outcome: str = "finished") -> Recording:
        now = self._stopwatch.seconds
        self._stopwatch.thread = None
        try:
            self._watcher.stop()
            with self.guarded():
                self._stopwatch.finish(now)
                self._look_at_torch()
                if torch.is_anomaly_enabled():
                    self._debug_modes.add("anomaly detection left on")
                self._lines.poll()
                self._read_machine(now)
            queued_steps, recording = self._journal.close(), self.snapshot()
            return replace(
                recording,
                outcome=outcome,
                seconds=now,
                progress=recording.progress if outcome in ("trial", "interrupted") else None,
                queued_steps=queued_steps,
                gpu_memory=gpu_memory() if recording.on_cuda else None,
            )
        finally:
            self.close()

    def close(self) -> None:
        """Removes the thread, hooks and timer. Each step may be repeated after an interrupt."""
        self._stopwatch.thread = None
        for undo in self._cleanup:
            undo()
        self._journal.close()

    @property
    def is_running(self) -> bool:
        return self._stopwatch.thread is not None

    def snapshot(self) -> Recording:
        """The run so far. Safe to call from any thread."""
        if self._journal.fetches and self._stopwatch.listening():
            self._journal.post()
        points = self._timeline.points
        loaders, spans = self._ledger.summarize()
        if (current := self._journal.current) and (stall := self._stopwatch.stall):
            loaders[current.loader].training.wait += stall
        for index, loader in enumerate(loaders):
            if loader.workers:
                loader.random = self._lines.random_in_workers.get(index)
                loader.worker_cores = len(self._lines.worker_cores.get(index, ())) or None
        first = self._ledger.first_trained
        gpus = self._gauges.gpus(points, self._device)
        return Recording(
            self._gauges.machine,
            self.name,
            outcome="running",
            seconds=self._stopwatch.seconds,
            one_off_seconds=self._stopwatch.loading,
            setup_seconds=self._stopwatch.setup,
            lead_in_seconds=max(0.0, first.start - first.loading) if first else None,
            lead_in=self._ledger.lead_in,
            run_queue_seconds=self._sampler.run_queue_seconds if self._sampler else None,
            on_cuda=bool(self._device.allocating) or any(gpu.used for gpu in gpus),
            saw_backward=self._journal.backward_calls > 0,
            on_other_gpu=self._on_other_gpu,
            torch_threads=torch.get_num_threads(),
            rank=self._rank,
            world_size=self._world_size,
            debug_modes=sorted(self._debug_modes),
            step=self._stopwatch.main_step(loaders),
            gpus=gpus,
            loaders=loaders,
            points=points,
            spans=spans,
            sites=self._lines.sites(),
            started=self._date,
            progress=self._forecast.at(self._stopwatch.seconds),
        )

    @property
    def saw_loader(self) -> bool:
        return bool(self._ledger.notes)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turns an error in the block into a warning. Too slow for what runs at every fetch."""
        try:
            yield
        except Exception as error:
            self.warn(error)

    def warn(self, error: Exception) -> None:
        """Reports the first thing that breaks. Watching must never stop training."""
        if not self._warned:
            self._warned = True
            warn_without_raising(
                f"nbgpu's monitor hit {error!r}. Training goes on; its figures may be off."
            )

    # The training thread.

    def hand_over(self) -> bool:
        """In a forked process, stops listening, perhaps in favour of new hooks, and says so."""
        if os.getpid() == self._process:
            return False
        self._stopwatch.thread = None
        with self.guarded():
            if torch.utils.data.get_worker_info() is None and not _one_off.state.active:
                self._on_fork()
        return True

    def look_around(self) -> None:
        """Does what is for the training thread alone, between batches."""
        self._look_at_torch()
        self._tick_if_due()

    def _look_at_torch(self) -> None:
        self._device.refresh()
        self._gauges.follow_affinity()
        self._on_other_gpu = self._on_other_gpu or other_gpu_in_use()
        if self._rank is None:  # the script may have formed its process group since
            self._rank, self._world_size = own_rank()
        if torch.is_anomaly_enabled():
            self._debug_modes.add("anomaly detection")
        if self._device.allocating and self._sampler:
            self._sampler.look_for_truth_tests()
        if self._device.allocating and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            self._debug_modes.add("blocking launches")

    def _wrap_task(self, index: object) -> object:
        fetching = self._stopwatch.is_fetching and self._stopwatch.thread == threading.get_ident()
        return self._lines.task(index) if fetching else index

    def _tick_if_due(self) -> None:
        if self.is_tick_due and self._stopwatch.thread == threading.get_ident():
            self.is_tick_due = False
            with self.guarded():
                self._follow_loops()
            self._on_tick()

    def _follow_loops(self) -> None:
        current = self._journal.current
        # The first steps are slow, and a validation pass says nothing of the epoch's progress.
        if not current or self._ledger.batches < FIRST_STEPS:
            return
        # In short passes a tick mostly falls before the first batch, when the role is still open.
        will_train = not current.batches and self._ledger.trains_on(current.loader)
        trains = current.role == TRAINING or (will_train and torch.is_grad_enabled())
        if trains or not self._journal.backward_calls:
            length, batches = self._ledger.notes[current.loader].pass_batches, None
            if length and current.batches <= length:
                batches = Loop((BATCH, current.loader), BATCH, current.batches, length)
            self._forecast.observe(self._stopwatch.seconds, running_loops(), batches)

    # The second thread.

    def _poll(self) -> None:
        with self.guarded():
            self._lines.poll()
            self._gauges.poll(self._device)
            tick = TICK if self._ticked - self._started > 1 else TICK / 2
            if time.monotonic() - self._ticked >= tick:
                self._ticked = time.monotonic()
                self._read_machine(self._stopwatch.seconds)
                if self.is_tick_due:  # the training thread has not come by
                    self._on_tick()
                self.is_tick_due = True

    def _read_machine(self, now: float) -> None:
        ledger, journal = self._ledger, self._journal.fetches
        point = Point(now, ledger.wait, ledger.samples, ledger.batches)
        untrained = ledger.untrained
        point.untrained_samples, point.untrained_batches = untrained.samples, untrained.batches
        if journal and now - (posted := journal[0][1] - self._journal.origin) < 2 * JOURNAL_SECONDS:
            point.time = posted  # the totals are those of that moment
        else:
            point.wait += self._stopwatch.stall
        point.levels = self._gauges.read(now)
        if self._device.allocated is not None:
            point.levels["allocated"] = self._device.allocated
        self._timeline.add(point)

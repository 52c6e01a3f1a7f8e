"""Watching a block of code."""

import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from nbgpu import _one_off
from nbgpu._errors import NbgpuError
from nbgpu._explain import explain
from nbgpu._marks import IGNORED, marked
from nbgpu._record import out_of_memory
from nbgpu._record.hooks import Tracked
from nbgpu._record.recorder import Recorder, TrialOver
from nbgpu._record.recording import Recording
from nbgpu._run.live_log import LiveLog, Logger, check_logger
from nbgpu._run.run import Run
from nbgpu._run.saving import RankFile, RankFolder
from nbgpu._show.displays import DISPLAYS, Display, choose_way
from nbgpu._trial import WatchedLoaders, with_trials

Batch = TypeVar("Batch")

MAX_RUNS = 50
DRAWING_SHARE = 0.004  # of the run's time, at most

runs: list[Run] = []
"""The latest finished runs, oldest first."""

_active: list["Watch"] = []  # outermost first
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_active.clear)


def watch(
    name: str | None = None,
    *,
    show: bool | str = True,
    seconds: float | None = None,
    try_fixes: bool = True,
    log: Logger | None = None,
) -> "Watch":
    """Measure the training inside a `with` block, which gives a `Run`.

    Args:
        name: What reports and comparisons call the run.
        show: False draws nothing; "picture" or "text" overrides the host's way.
        seconds: Leave the block at the first batch or step after this long, as a trial.
        try_fixes: Before offering a fix, run it on a sample of the data for a few seconds.
            Setting NBGPU_TRY_FIXES=0 turns this off for every watch.
        log: Called with a dict of the figures so far, about once a second and at the end.
            `wandb.log` and `mlflow.log_metrics` fit as they are.
    """
    return Watch(name, show, seconds, try_fixes=try_fixes, log=log)


def track(iterable: Iterable[Batch]) -> Tracked[Batch]:
    """Let a watch see the batches of a loop with no DataLoader: `for batch in track(batches)`."""
    if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
        raise NbgpuError(
            f"track needs what the loop iterates over, and was given {type(iterable).__name__}. "
            "Write: for batch in nbgpu.track(batches)"
        )
    return Tracked(iterable)


def declare(role: str | None) -> None:
    """Pass on a framework's word on whether the next passes are training or validation."""
    for each in _on_this_thread():
        each._recorder.declared = role


def _on_this_thread() -> list["Watch"]:
    return [each for each in _active if each._thread is threading.current_thread()]


class _Exit:
    """A watch's `__exit__`, which stops the watch even if it is interrupted on being called.

    No `try` can cover a function's first instruction, where a pending interrupt is raised. But
    `with` looks its `__exit__` up beforehand, and drops it however the block is left.
    """

    def __get__(self, watch: "Watch | None", _: type) -> Callable[..., bool]:
        if watch is None:
            return lambda watch, kind, error, traceback: bool(watch.stop(error))
        bound = partial(Watch.__exit__, watch)
        if not watch.is_running:
            weakref.finalize(bound, watch.stop, KeyboardInterrupt()).atexit = False
        return bound


@marked(IGNORED)
class Watch:
    """Measures a block of code and shows it. Watches may nest; only the outermost one draws.

    A `lazy` watch leaves no trace unless a loader is used. Where the training happens in
    processes that the block starts, the outermost watch takes their merged recordings as its own.
    """

    def __init__(
        self,
        name: str | None,
        show: bool | str | Display,
        seconds: float | None = None,
        *,
        lazy: bool = False,
        try_fixes: bool = True,
        log: Logger | None = None,
    ) -> None:
        if not isinstance(name, str | None):
            raise NbgpuError(
                f"A run's name is text, not {type(name).__name__}. watch finds loaders and models "
                "by itself: put the training loop inside `with nbgpu.watch():`."
            )
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise NbgpuError(f"seconds must be a positive number, not {seconds!r}.")
        check_logger(log)
        self._name, self._seconds, self._lazy = name, seconds, lazy
        self._try_fixes, self._logger = try_fixes, log
        self._given = show if isinstance(show, Display) else None
        self._way = None if isinstance(show, Display) else choose_way(show)
        self._drawing = threading.Lock()
        self._draws = False

    @property
    def is_running(self) -> bool:
        return self in _active

    def __enter__(self) -> Run:
        if self.is_running:
            raise NbgpuError("This watch is already running. Call nbgpu.watch() for another.")
        self._thread = threading.current_thread()
        outer = _on_this_thread()
        self._listed = self._name is not None or not outer
        self._draws = bool(self._way or self._given) and not any(each._draws for each in outer)
        self._display = self._given
        self._next_draw = 0.0
        self._log = None if self._logger is None else LiveLog(self._logger)
        tries = self._try_fixes and not outer and os.environ.get("NBGPU_TRY_FIXES") != "0"
        self._loaders, self._earlier_one_off = WatchedLoaders(), _one_off.state.seconds
        self._recorder = Recorder(
            self._name,
            limit=self._seconds,
            on_tick=self._tick,
            on_fork=_watch_forked_rank,
            on_loader=self._loaders.add if tries else lambda *_: None,
        )
        self._run = Run(lambda: self._ranks.adopt(self._recorder.snapshot()))
        if self._draws and not (self._lazy or self._given):
            self._open_display()
        self._ranks = RankFolder()
        try:
            _active.append(self)
            self._ranks.open()
            self._recorder.start()
            self._draw()
            return self._run
        except BaseException as error:
            self.stop(error)
            raise

    __exit__ = _Exit()

    def stop(self, error: BaseException | None = None) -> bool:
        """Ends the watch, and says whether `error` was its own trial's end. It may be repeated."""
        if not self.is_running:  # it has ended, or a forked child leaves its parent's block
            return False
        try:
            if self._recorder.is_running:
                recording = self._recorder.stop(_outcome(error))
                with self._recorder.guarded():
                    recording = replace(recording, out_of_memory=out_of_memory.examine(error))
                if (adopted := self._ranks.adopt(recording)) is not recording:
                    self._loaders.clear()  # other processes trained, on loaders of their own
                self._conclude(adopted)
            self._release()
        except BaseException:
            self._release()  # perhaps anew, if that is what was interrupted
            raise
        return isinstance(error, TrialOver) and error.args[0] is self._recorder

    def _release(self) -> None:
        self._recorder.close()
        self._ranks.close()
        self._loaders.clear()
        if self._display:
            with self._recorder.guarded():
                self._display.close()
        if self.is_running:
            _active.remove(self)

    def _conclude(self, recording: Recording) -> None:
        if self._listed and any(note.fixes for note in recording.loaders):
            earlier = _one_off.claim(self._earlier_one_off)
            recording = replace(recording, earlier_loading_seconds=earlier)
        self._run._read, self._run._findings = (lambda: recording), []
        if self._listed and (recording.loaders or recording.out_of_memory or not self._lazy):
            runs.append(self._run)
            del runs[:-MAX_RUNS]
        try:
            # After an interrupt or an error the user wants the prompt back, and ranks run in step.
            if recording.outcome in ("finished", "trial") and recording.world_size == 1:
                with self._recorder.guarded():
                    recording = with_trials(recording, self._loaders)
        finally:  # an interrupt ends the trials, and leaves the estimates
            self._report(recording)

    def _report(self, recording: Recording) -> None:
        self._run._read = lambda: recording
        with self._recorder.guarded():
            self._run._findings = explain(recording)
        with self._recorder.guarded():
            # Other processes may have trained, or memory run out before the first batch.
            if self._draws and not self._display and (recording.loaders or recording.out_of_memory):
                self._open_display()
            if self._display:
                self._display.finish(recording, self._run.findings)
        if self._log:
            self._log.send(self._run)

    def _open_display(self) -> None:
        assert self._way
        self._display = DISPLAYS[self._way]()

    def _tick(self) -> None:
        self._draw()
        # Some loggers keep their state by thread.
        if self._log and threading.current_thread() is self._thread:
            self._log.send_if_due(self._run)

    def _draw(self) -> None:
        if not self._draws or time.monotonic() < self._next_draw:
            return
        if self._display is None:
            if not self._recorder.saw_loader or threading.current_thread() is not self._thread:
                return
            self._open_display()
        if self._display and self._drawing.acquire(blocking=False):
            began = time.thread_time()
            try:
                recording = self._run._read()
                self._display.update(recording, explain(recording))
                cost = time.thread_time() - began
                pause = max(self._display.pause(recording), min(2.0, cost / DRAWING_SHARE))
                self._next_draw = time.monotonic() + pause
            except Exception as error:
                self._next_draw = time.monotonic() + 5
                self._recorder.warn(error)
            finally:
                self._drawing.release()


def _watch_forked_rank() -> None:
    """Watches a process that the block forked, as `notebook_launcher` does, until it exits."""
    if not _active and (rank_file := RankFile.for_outer_watch()):
        rank = Watch(None, rank_file)
        rank.__enter__()
        multiprocessing.util.Finalize(None, rank.stop, exitpriority=0)


def _outcome(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    if isinstance(error, TrialOver):
        return "trial"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"

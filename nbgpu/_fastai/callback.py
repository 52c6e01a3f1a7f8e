"""Watches each fit of a fastai `Learner`."""

import functools
from typing import Any

from fastai.callback.core import Callback, CancelFitException
from fastai.learner import Learner

from nbgpu._record.ledger import TRAINING, VALIDATION
from nbgpu._record.patches import Patches
from nbgpu._run import Run
from nbgpu._run.watching import Watch, declare
from nbgpu._show.hosts import choose_way


class GpuMonitorCallback(Callback):  # type: ignore[misc]
    """Shows the live chart during each fit, and keeps the latest fit's `Run` as `last_run`.

    It is silent during `lr_find`, validation on its own, and prediction.

    Args:
        show: False draws nothing; "widget", "picture" or "text" overrides the host's way.
    """

    # Last, so that no other callback's `before_fit` can fail with the watch already open.
    order = 1000
    _stateattrs = ("last_run", "_open")  # left out of an exported Learner
    last_run: Run | None = None
    _open: tuple[Watch, Patches] | None = None

    def __init__(self, show: bool | str = True) -> None:
        choose_way(show)  # refuses a bad value now, not in the middle of a fit
        self._show = show

    def before_fit(self) -> None:
        learn = self.learn
        # Validation and prediction fire this event too; they alone hold the Learner's lock.
        if self._open or learn.lock.locked() or "lr_finder" in vars(learn):
            return
        watch, patches = Watch(None, self._show), Patches()
        self.last_run = watch.__enter__()
        self._open = watch, patches
        patches.wrap(Learner, "_with_events", self._closing)

    def before_train(self) -> None:
        declare(TRAINING)

    def before_validate(self) -> None:
        declare(VALIDATION)

    def after_train(self) -> None:
        declare(None)

    after_validate = after_train

    def after_fit(self) -> None:
        if not self.learn.lock.locked():
            self._close(None)

    def _closing(self, with_events: Any) -> Any:
        """fastai skips `after_fit` on errors and interrupts, so the end is noticed here."""

        @functools.wraps(with_events)
        def wrapper(learn: Any, body: Any, event: str, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            if event != "epoch" or learn is not self.learn:
                with_events(learn, body, event, *args, **kwargs)
                return
            last = learn.epoch == learn.n_epoch - 1
            try:
                with_events(learn, body, event, *args, **kwargs)
            except BaseException as error:
                self._close(None if isinstance(error, CancelFitException) else error)
                raise
            if last:
                self._close(None)

        return wrapper

    def _close(self, error: BaseException | None) -> None:
        if self._open:
            (watch, patches), self._open = self._open, None
            patches.undo()
            declare(None)
            watch.__exit__(type(error) if error else None, error, None)

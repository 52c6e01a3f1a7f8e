"""Watches each fit of a fastai `Learner`."""

import functools
import sys
from typing import Any

from fastai.callback.core import Callback, CancelFitException
from fastai.learner import Learner

from nbgpu._record.ledger import TRAINING, VALIDATION
from nbgpu._record.patches import Method, Patches
from nbgpu._run import Run
from nbgpu._run.live_log import Logger, check_logger
from nbgpu._run.watching import Watch, declare
from nbgpu._show.displays import choose_way


class GpuMonitorCallback(Callback):  # type: ignore[misc]
    """Shows the live chart during each fit, and keeps the latest fit's `Run` as `last_run`.

    It is silent during `lr_find`, validation on its own, and prediction.

    Args:
        show: False draws nothing; "picture" or "text" overrides the host's way.
        log: Called with a dict of the figures so far, about once a second and at the end.
    """

    order = 1000  # last, so that the other callbacks' setting up is not timed
    _stateattrs = ("last_run", "_open", "_log")  # left out of an exported Learner
    last_run: Run | None = None
    _open: tuple[Watch, Patches] | None = None
    _log: Logger | None = None

    def __init__(self, show: bool | str = True, *, log: Logger | None = None) -> None:
        choose_way(show)  # refuses a bad value now, not in the middle of a fit
        check_logger(log)
        self._show, self._log = show, log

    def before_fit(self) -> None:
        learn = self.learn
        # Validation and prediction fire this event too; they alone hold the Learner's lock.
        is_nested = self._open and self._open[0].is_running
        if is_nested or learn.lock.locked() or "lr_finder" in vars(learn):
            return
        watch, patches = Watch(None, self._show, log=self._log), Patches()
        try:
            self._open = watch, patches
            self.last_run = watch.__enter__()
            patches.wrap(Learner, "remove_cbs", self._closing)
        except BaseException as error:
            self._close(error)
            raise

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

    def _closing(self, remove_cbs: Method) -> Method:
        """Wraps the one method that `fit` calls on errors and interrupts; it skips `after_fit`."""
        earlier = sys.exception()  # the fit may run in an `except` block

        @functools.wraps(remove_cbs)
        def wrapper(learn: Learner, *args: Any, **kwargs: Any) -> Any:
            if learn is self.learn and (error := sys.exception()) not in (None, earlier):
                self._close(None if isinstance(error, CancelFitException) else error)
            return remove_cbs(learn, *args, **kwargs)

        return wrapper

    def _close(self, error: BaseException | None) -> None:
        if self._open:
            watch, patches = self._open
            declare(None)
            watch.stop(error)
            patches.undo()  # last, so that an interrupt up to here leads back to this method
            self._open = None

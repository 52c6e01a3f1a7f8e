"""Hands a running watch's figures to the user's logger."""

import time
from collections.abc import Callable

from nbgpu._errors import NbgpuError, warn_without_raising
from nbgpu._run.run import Run

Logger = Callable[[dict[str, float]], object]

LEAST_PAUSE, LONGEST_PAUSE = 0.9, 30.0  # seconds between two calls
LOGGING_SHARE = 0.01  # of the run's time, which a slow logger may take


def check_logger(log: object) -> None:
    if log is not None and not callable(log):
        raise NbgpuError(
            f"log takes a function, not {type(log).__name__}. It is called with a dict of "
            "figures: write log=wandb.log, log=print or log=rows.append."
        )


class LiveLog:
    """Calls a logger about once a second. One that fails never stops the training."""

    def __init__(self, log: Logger) -> None:
        self._log = log
        self._due = time.monotonic() + LEAST_PAUSE
        self._has_warned = False

    def send_if_due(self, run: Run) -> None:
        if (began := time.monotonic()) >= self._due:
            self.send(run)
            pause = max(LEAST_PAUSE, (time.monotonic() - began) / LOGGING_SHARE)
            self._due = time.monotonic() + min(LONGEST_PAUSE, pause)

    def send(self, run: Run) -> None:
        try:
            # Numbers alone, since some loggers take nothing else.
            self._log({k: v for k, v in run.summary().items() if isinstance(v, int | float)})
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                warn_without_raising(f"The function in log= raised {error!r}. Training goes on.")

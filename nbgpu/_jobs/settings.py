"""The notebook's process-wide settings, which a new process would silently lack."""

import linecache
import logging
import warnings
from contextlib import suppress
from pathlib import Path

import torch

_CUDNN = ("enabled", "benchmark", "deterministic")


class Settings:
    """The settings of torch, warnings and logging: read in the notebook, applied in each job."""

    def __init__(self) -> None:
        self._dtype, self._device = torch.get_default_dtype(), torch.get_default_device().type
        self._determinism = torch.get_deterministic_debug_mode()
        self._cudnn = {name: getattr(torch.backends.cudnn, name) for name in _CUDNN}
        self._precision = "highest"
        with suppress(RuntimeError):  # torch refuses to say once `fp32_precision` has been set
            self._precision = torch.get_float32_matmul_precision()
        # Other categories would make each job import their libraries.
        self._filters = [each for each in warnings.filters if each[2].__module__ == "builtins"]
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        heard = [log for log in loggers if isinstance(log, logging.Logger) and log.hasHandlers()]
        self._levels = {log.name: log.level for log in heard if log.level}
        # The cells' source, for tracebacks and `inspect`. With no time, no check drops an entry.
        self._cells = {
            name: (entry[0], None, entry[2], name)
            for name, entry in linecache.cache.copy().items()
            if len(entry) == 4 and not Path(name).exists()
        }

    def apply(self) -> None:
        torch.set_default_dtype(self._dtype)
        if self._device != "cpu":  # any default device slows each call
            torch.set_default_device(self._device)
        if self._determinism:
            torch.set_deterministic_debug_mode(self._determinism)
        if self._precision != "highest":
            torch.set_float32_matmul_precision(self._precision)
        for name, value in self._cudnn.items():
            setattr(torch.backends.cudnn, name, value)
        warnings.resetwarnings()
        warnings.filters = self._filters
        logging.lastResort = logging.StreamHandler()  # in place of the notebook's handlers
        for name, level in self._levels.items():
            logging.getLogger(name).setLevel(level)
        linecache.cache.update(self._cells)

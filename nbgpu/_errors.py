"""Refusals and warnings."""

import warnings
from numbers import Integral


class NbgpuError(Exception):
    """The base of every refusal. Its message names the cause and the way out."""

    __module__ = "nbgpu"  # tracebacks show the public name


class NbgpuWarning(UserWarning):
    """Something in nbgpu failed or fell back, and the work goes on without it."""

    __module__ = "nbgpu"


def warn_without_raising(message: str) -> None:
    """Warns even under `-W error`, which would let a watch stop the training."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", NbgpuWarning)
        warnings.warn(message, NbgpuWarning, stacklevel=3)


def is_count(value: object) -> bool:
    """Whether an argument is a whole number from 1 up, NumPy's included and `True` not."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1

"""Refusals and warnings."""


class NbgpuError(Exception):
    """The base of every refusal. Its message names the cause and the way out."""

    __module__ = "nbgpu"  # tracebacks show the public name


class NbgpuWarning(UserWarning):
    """Something in nbgpu failed or fell back, and the work goes on without it."""

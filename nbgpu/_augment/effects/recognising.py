"""Which of the libraries' steps are served here."""

from typing import Any

from nbgpu._augment.step import Form, Step


def recognise(step: Any, form: Form) -> Step | None:
    """The batched equal of one of a library's steps, if it has one with these settings."""
    return None

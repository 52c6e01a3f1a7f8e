"""fastai's adapter. These names are what `_adapters.registry.Fastai` asks for."""

from typing import Any

from nbgpu._errors import NbgpuError

try:
    from fastai.data.core import DataLoaders as group_class
    from fastai.data.load import DataLoader as loader_class
    from fastai.learner import Learner as learner_class
except ModuleNotFoundError as error:
    raise NbgpuError(
        f"This needs fastai, which cannot be imported ({error}). Run: pip install fastai"
    ) from error

from nbgpu._fastai.adapter import FastaiView as view_of
from nbgpu._fastai.fixed import regrouped
from nbgpu._fastai.steps import WholeAccumulation as accumulation
from nbgpu._fastai.steps import device_of, losses
from nbgpu._fastai.tuning import LearnerSubject as subject

__all__ = [
    "accumulation",
    "device_of",
    "group_class",
    "learner_class",
    "loaded_dls",
    "loader_class",
    "losses",
    "regrouped",
    "subject",
    "view_of",
]


def loaded_dls(*arguments: Any) -> Any:
    """`load(...).dls()`. Imported late, because fastai.vision takes seconds."""
    from nbgpu._fastai import loaded

    return loaded.loaded_dls(*arguments)

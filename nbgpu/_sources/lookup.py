"""Finds fastai's adapter: the one import that points up the layers."""

import sys
from types import ModuleType


def fastai_in_use() -> bool:
    """If the user has not imported fastai, no object can be fastai's."""
    return hasattr(sys.modules.get("fastai.data.core"), "TfmdDL")


def fastai_adapter() -> ModuleType:
    """`nbgpu._fastai`, which refuses with the way out if fastai is not installed."""
    import nbgpu._fastai

    return nbgpu._fastai

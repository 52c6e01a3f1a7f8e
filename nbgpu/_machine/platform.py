"""Which notebook host this is, and whether it may download."""

import os
import sys
from typing import Any


def shell() -> Any:
    """The running IPython shell or None, without importing IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def on_kaggle() -> bool:
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def in_kaggle_batch() -> bool:
    """Kaggle's "Save & Run All", where only the log can be read until the run is over."""
    return os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"


def on_colab() -> bool:
    # Kaggle sets Colab's variables too, and importing google.colab misleads other libraries.
    return not on_kaggle() and type(shell()).__module__.startswith("google.colab")


def offline() -> bool:
    """`NBGPU_OFFLINE=1` forbids every download."""
    return os.environ.get("NBGPU_OFFLINE", "").lower() not in ("", "0", "false", "no")

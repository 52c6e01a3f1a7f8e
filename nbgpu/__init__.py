"""See why your GPU is idle in a notebook, and fix it with one line."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbgpu import audio as audio
    from nbgpu import samples as samples
    from nbgpu._datasets import load
    from nbgpu._errors import NbgpuError, NbgpuWarning
    from nbgpu._explain import Finding
    from nbgpu._fastai.callback import GpuMonitorCallback as GpuMonitorCallback
    from nbgpu._fixes.cache import cache
    from nbgpu._fixes.echo import echo
    from nbgpu._fixes.prefetch import prefetch
    from nbgpu._fixes.preload import preload
    from nbgpu._fixes.speed_up import speed_up
    from nbgpu._fixes.tune import tune
    from nbgpu._jobs.mapping import map_gpus
    from nbgpu._run import Run, compare, load_run, runs, track, watch
    from nbgpu._steps.sizing import find_batch_size
    from nbgpu._steps.together import train_together
    from nbgpu._steps.tuning.tune_step import tune_step

__version__ = "0.1.0"

# GpuMonitorCallback is left out so that `import *` needs no fastai.
__all__ = [
    "Finding",
    "NbgpuError",
    "NbgpuWarning",
    "Run",
    "cache",
    "compare",
    "echo",
    "find_batch_size",
    "load",
    "load_run",
    "map_gpus",
    "prefetch",
    "preload",
    "runs",
    "speed_up",
    "track",
    "train_together",
    "tune",
    "tune_step",
    "watch",
]

# Names are imported on first use, so that `import nbgpu` loads neither torch nor IPython.
_MODULES = ("audio", "samples")
_HOMES = {
    "Finding": "_explain",
    "GpuMonitorCallback": "_fastai.callback",
    "NbgpuError": "_errors",
    "NbgpuWarning": "_errors",
    "Run": "_run",
    "cache": "_fixes.cache",
    "compare": "_run",
    "echo": "_fixes.echo",
    "find_batch_size": "_steps.sizing",
    "load": "_datasets",
    "load_run": "_run",
    "map_gpus": "_jobs.mapping",
    "prefetch": "_fixes.prefetch",
    "preload": "_fixes.preload",
    "runs": "_run",
    "speed_up": "_fixes.speed_up",
    "track": "_run",
    "train_together": "_steps.together",
    "tune": "_fixes.tune",
    "tune_step": "_steps.tuning.tune_step",
    "watch": "_run",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return _import_module(f"nbgpu.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'nbgpu' has no attribute {name!r}")
    return getattr(_import_module(f"nbgpu.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext nbgpu`."""
    _import_module("nbgpu._magics.gpu").register(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Called by `%unload_ext nbgpu` and `%reload_ext nbgpu`."""
    _import_module("nbgpu._magics.gpu").unregister(shell)

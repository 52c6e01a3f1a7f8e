"""`watch`, and `Run`, which joins a recording, its findings and its views."""

from nbgpu._run.comparison import compare
from nbgpu._run.run import Run, load_run
from nbgpu._run.watching import runs, track, watch

__all__ = ["Run", "compare", "load_run", "runs", "track", "watch"]

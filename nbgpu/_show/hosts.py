"""Chooses how to draw on this host."""

import os
from importlib.util import find_spec
from pathlib import Path

import psutil

from nbgpu._errors import NbgpuError
from nbgpu._machine import platform

WAYS = ("widget", "picture", "text")


def choose_way(show: bool | str) -> str | None:
    """One of `WAYS`, or None to draw nothing. `NBGPU_SHOW` stands in for `show=True`."""
    if not show:
        return None
    way = show if isinstance(show, str) else os.environ.get("NBGPU_SHOW") or None
    if way not in (*WAYS, None):
        origin = "show" if isinstance(show, str) else "NBGPU_SHOW"
        raise NbgpuError(f"{origin} cannot be {way!r}. Use 'widget', 'picture' or 'text'.")
    if not hasattr(platform.shell(), "kernel"):
        return "text"
    return way or ("widget" if _widgets_work() else "picture")


def _widgets_work() -> bool:
    """A widget fails in the browser, unseen from here, so it is used only where known to work."""
    if platform.on_kaggle() or platform.on_colab():
        return False
    # VS Code can use a Jupyter server's kernels, and may fail to load anywidget:
    # https://github.com/plotly/plotly.py/issues/5027
    if "__vsc_ipynb_file__" in platform.shell().user_ns:
        return False
    libraries = all(map(find_spec, ("anywidget", "ipywidgets", "plotly")))
    return libraries and "JPY_SESSION_NAME" in os.environ and _server_has_extensions()


def _server_has_extensions() -> bool:
    """The Jupyter server may live in another environment than its kernel."""
    from jupyter_core.paths import jupyter_data_dir

    try:
        server = psutil.Process(int(os.environ.get("JPY_PARENT_PID", "")))
        started, programs = server.create_time(), [*server.cmdline()[:2], server.exe()]
    except (ValueError, psutil.Error):
        return False
    prefixes = [Path(program).parent.parent for program in programs]
    folders = [prefix / "share/jupyter/labextensions" for prefix in prefixes]
    folders.append(Path(jupyter_data_dir(), "labextensions"))
    # An extension installed since the server started may be unknown to the open page.
    return all(
        any((f / name).is_dir() and (f / name).stat().st_ctime < started for f in folders)
        for name in ("anywidget", "@jupyter-widgets")
    )

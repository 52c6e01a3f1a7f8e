"""Keeps forked workers from freeing their parent's CUDA objects.

Freeing an event, a pinned buffer or a tensor that two streams have used calls CUDA, which aborts
a forked process. A worker would do so on collecting garbage that it has inherited, and fastai
leaves every batch as garbage. See https://github.com/pytorch/pytorch/issues/50200.
"""

import functools
import gc
import os
import threading

_forking = threading.local()


@functools.cache
def guard_forks() -> None:
    """From now on, a forked process collects only garbage of its own making."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_disown)


def _pause() -> None:
    """Pauses garbage collection, which other libraries' handlers could set off in the child."""
    _forking.was_collecting = gc.isenabled()
    gc.disable()


def _resume() -> None:
    if _forking.was_collecting:
        gc.enable()


def _disown() -> None:
    gc.freeze()
    _resume()

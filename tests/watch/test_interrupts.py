"""An interrupt at any moment of a watch's start or end leaves nothing behind."""

import os
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from fastai.learner import Callback, Learner

import nbgpu
from nbgpu._record import patches
from nbgpu._record.lines import sampler
from nbgpu._run import saving, watching
from tests.watch.conftest import hookable
from tests.watch.parts import loader_of
from tests.watch.test_frameworks import learner

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
PACKAGE = str(Path(nbgpu.__file__).parent)


def plain():
    with nbgpu.watch(show=False):
        pass


def nested():
    with nbgpu.watch(show=False):
        plain()


def interrupt(call, files, tried):
    """Raises at the first call or line in `files` that has not been tried, if there is one."""
    raised = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(files):
            return None
        place = (frame.f_code, frame.f_lasti, event, len(watching._active))
        if event in ("call", "line") and place not in tried:
            tried.add(place)
            raised.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as error:
        raised.append(error)  # a notebook keeps the traceback too
    finally:
        sys.settrace(previous)
    return raised


def leftovers():
    deadline = time.monotonic() + 5  # a thread that was just starting ends by itself
    while (threads := [t for t in threading.enumerate() if t.name == "nbgpu"]) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.001)
    state = sampler._listeners, watching._active, os.environ.get(saving.VARIABLE)
    return hookable(), Learner.remove_cbs, threads, repr(state)


def interrupts_survived(call, *files):
    call()
    before, tried = leftovers(), set()
    while raised := interrupt(call, files, tried):
        assert leftovers() == before, f"after an interrupt at {raised[0]}"
    return len(tried)


def test_an_interrupt_at_each_line_of_a_watch():
    assert interrupts_survived(plain, PACKAGE, threading.__file__) > 300
    with nbgpu.watch(show=False) as run:
        list(loader_of())
    assert run.steps == 8


def test_an_interrupt_at_each_line_of_nested_watches():
    assert interrupts_survived(nested, *(m.__file__ for m in (watching, patches, sampler))) > 100


def test_an_interrupt_at_each_line_of_fastais_callback(tmp_path):
    learn = learner(tmp_path)
    learn.dls.train.n = learn.dls.valid.n = 10
    with learn.no_logging(), learn.no_bar():
        assert interrupts_survived(lambda: learn.fit(1), f"{PACKAGE}/_fastai/callback.py") > 20


def test_looking_at_a_running_watch_does_not_end_it():
    watch = nbgpu.watch(show=False)
    with ExitStack() as stack:
        run = stack.enter_context(watch)
        assert hasattr(watch, "__exit__")
        list(loader_of())
    assert run.steps == 8
    assert run._read().outcome == "finished"


def test_a_fit_in_an_except_block_is_watched_to_its_end(tmp_path):
    learn = learner(tmp_path, Callback(after_train=lambda cb: cb.learn.remove_cbs([])))
    try:
        raise MemoryError
    except MemoryError:
        learn.fit(2)
    assert learn.gpu_monitor.last_run.steps == 20

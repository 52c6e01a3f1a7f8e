import gc
import random
import select
import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

import nbgpu
from nbgpu._errors import NbgpuWarning
from nbgpu._record import stopwatch
from tests.watch.parts import backward, burn, loader_of


def train(workers):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model.parameters())
    loader = loader_of(on_read=lambda: torch.rand(1), shuffle=True, num_workers=workers)
    for _ in range(3):
        for x, y in loader:
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            burn(0.01)
    return model[1].weight.tolist(), random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("workers", [0, 2])
def test_seeded_training_gives_identical_weights_and_streams(workers):
    unwatched = train(workers)
    with nbgpu.watch():
        assert train(workers) == unwatched


@pytest.mark.parametrize("compiled", ["model", "step", "loop"])
def test_torch_compile_neither_breaks_nor_recompiles(compiled):
    torch.compiler.reset()
    counter, model, loader = CompileCounter(), torch.nn.Linear(4, 2), loader_of()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def compile_if(part, function):
        whole = part == "model"
        return torch.compile(function, backend=counter, fullgraph=whole, disable=part != compiled)

    forward = compile_if("model", model)

    def step(x):
        forward(x).sum().backward()
        optimizer.step()

    step = compile_if("step", step)

    def loop():
        for x, _ in loader:
            step(x)

    loop = compile_if("loop", loop)
    loop()
    loop()
    graphs, frames = counter.frame_count, torch._dynamo.utils.counters["frames"]["total"]
    assert graphs > 0
    with nbgpu.watch(show=False) as run, torch.compiler.set_stance("fail_on_recompile"):
        while run.seconds < 0.3:  # long enough for the sampler's signal to land inside
            loop()
    loop()
    assert run.steps >= 8
    assert counter.frame_count == graphs
    assert torch._dynamo.utils.counters["frames"]["total"] == frames


@pytest.mark.parametrize(("error", "word"), [(ValueError, "failed"), (KeyboardInterrupt, "interr")])
def test_errors_keep_their_traceback_and_the_partial_run(error, word):
    reads = []

    def fail_later():
        reads.append(None)
        if len(reads) > 24:
            raise error("mine")

    with pytest.raises(error, match="mine") as caught, nbgpu.watch(show=False) as run:
        list(loader_of(on_read=fail_later))
    assert caught.traceback[-1].name == "fail_later"
    assert caught.value.__context__ is None
    assert nbgpu.runs == [run]
    assert run.steps == 3
    assert word in repr(run)


def test_a_broken_monitor_warns_once_and_training_goes_on(monkeypatch):
    monkeypatch.setattr(stopwatch, "count_samples", lambda *_: 1 / 0)
    with pytest.warns(NbgpuWarning, match="Training goes on") as caught, nbgpu.watch(show=False):
        assert len(list(loader_of())) == 8
    assert len(caught) == 1


def test_signal_handlers_alarms_and_system_calls_are_left_alone():
    fired = []
    previous = signal.signal(signal.SIGURG, lambda *_: fired.append("urgent"))
    try:
        with nbgpu.watch(show=False):
            burn(0.1)
    finally:
        signal.signal(signal.SIGURG, previous)
    assert fired == []

    import ctypes

    with nbgpu.watch(show=False):
        for _ in range(20):
            burn(0.01)
            assert ctypes.CDLL(None).usleep(5000) == 0
            assert select.select([], [], [], 0.001) == ([], [], [])


def test_stepping_in_pdb_never_enters_the_sampler():
    script = (
        "import nbgpu\n"
        "with nbgpu.watch(show=False):\n"
        "    import pdb; pdb.set_trace()\n" + "    total = sum(range(2_000_000))\n" * 12
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as debugger:
        first = debugger.stdout.readline()
        time.sleep(0.5)  # as long as a person takes at the very least
        rest = debugger.communicate("step\n" * 10 + "continue\n")[0]
    assert (first + rest).count("<module>()") == 11
    assert "nbgpu" not in rest


def test_a_watch_keeps_neither_workers_nor_a_deleted_model_alive():
    def fold():
        model, loader = torch.nn.Linear(4, 2), loader_of(num_workers=1)
        alive = weakref.ref(model)
        batches = iter(loader)
        workers = batches._workers
        model(next(batches)[0])
        backward()
        del model, batches
        gc.collect()
        return alive(), [worker.is_alive() for worker in workers]

    with nbgpu.watch(show=False):
        assert fold() == (None, [False])


PARSING = """
import argparse, ast, gc, inspect, threading, time, nbgpu
from nbgpu._user_code.source import parse

source = inspect.getsource(argparse)
# As a finalizer may, this lets other threads run in the middle of a parse.
gc.callbacks.append(lambda phase, info: time.sleep(0.001))
"""
PARSERS = {
    "the sampler's": """
with nbgpu.watch(show=False):
    for _ in range(10):
        ast.parse(source)
""",
    "a long one": """
trees = []
other = threading.Thread(target=lambda: trees.extend(parse(source + "#" * n) for n in range(5)))
other.start()
for _ in range(10):
    ast.parse(source)
other.join()
assert [len(tree.body) for tree in trees] == 5 * [len(ast.parse(source).body)]
""",
}


@pytest.mark.parametrize("script", PARSERS.values(), ids=PARSERS)
def test_the_users_parse_and_another_threads_do_not_break_each_other(script, tmp_path):
    (file := tmp_path / "train.py").write_text(PARSING + script + "assert gc.isenabled()")
    result = subprocess.run([sys.executable, file], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_importing_loads_nothing_heavy_and_watching_needs_no_notebook_library():
    script = """
import sys, nbgpu
assert not {"torch", "IPython", "numpy"} & set(sys.modules)
sys.modules.update(dict.fromkeys(["IPython", "plotly", "ipywidgets", "fastai"]))
from nbgpu import *
import torch
with watch() as run:
    list(torch.utils.data.DataLoader(range(30), 3))
assert run.steps == 10 and not torch.cuda.is_initialized()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Waiting for data" in result.stdout

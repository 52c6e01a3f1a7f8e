"""The monitor on a real CUDA device."""

import subprocess
import sys
import time

import pytest
import torch
from torch.utils.data import DataLoader

import nbgpu

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def work():
    """Queues about so many seconds of GPU work, and returns at once."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**8)
    start.record()
    torch.cuda._sleep(10**8)
    end.record()
    end.synchronize()
    cycles_per_second = 10**8 / (start.elapsed_time(end) / 1000)
    held = torch.ones(1, device="cuda")  # the monitor follows the card that holds tensors
    yield lambda seconds: torch.cuda._sleep(int(seconds * cycles_per_second))
    del held


def sleeping_loader(seconds, batches=100):
    return DataLoader(range(batches), collate_fn=lambda _: time.sleep(seconds) or torch.ones(1))


def watched(loader, step):
    with nbgpu.watch(show=False) as run:
        for batch in loader:
            step(batch)
        torch.cuda.synchronize()
    return run


def test_a_wait_behind_a_full_queue_is_not_counted(work):
    run = watched(sleeping_loader(0.01), lambda _: work(0.03))
    assert run.data_wait < 0.05
    assert run.gpu_utilization > 0.7
    assert sum(gpu.used for gpu in run.gpus) == 1
    assert run.findings[0].cause == "compute_bound"


def test_a_starved_gpu(work):
    run = watched(sleeping_loader(0.04), lambda _: work(0.01))
    assert run.data_wait == pytest.approx(0.75, abs=0.05)
    assert run.gpu_utilization < 0.5


def test_watching_never_synchronizes(work):
    with nbgpu.watch(show=False):
        for _ in sleeping_loader(0, batches=30):
            work(0.1)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_fetching_during_graph_capture_leaves_the_graph_whole(work):
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with nbgpu.watch(show=False):
        list(sleeping_loader(0, batches=3))
        with torch.cuda.graph(graph):
            for _ in sleeping_loader(0.1, batches=8):
                total += 1
    graph.replay()
    assert total.item() == 8


def test_small_steps(work):
    x = torch.ones(8, device="cuda")
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20))).cuda()
    run = watched(nbgpu.track([x] * 2000), lambda batch: model(batch).sum().backward())
    assert run.findings[0].cause == "small_steps"


def test_host_sync(work):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(100))).cuda()

    def step(batch):
        loss = model(batch).sum()
        work(0.004)
        loss.item()

    run = watched(nbgpu.track([torch.ones(8, device="cuda")] * 500), step)
    (finding,) = [each for each in run.findings if each.cause == "host_sync"]
    assert finding.source == "loss.item()"


def test_transfer(work):
    loader = DataLoader([torch.ones(50_000_000)] * 150, batch_size=None)
    run = watched(loader, lambda batch: batch.to("cuda"))
    assert run.findings[0].cause == "transfer"


def test_watching_starts_no_cuda_and_notices_the_unused_gpu():
    script = """
import torch, nbgpu
model = torch.nn.Linear(512, 512)
with nbgpu.watch(show=False) as run:
    while run.seconds < 1:
        for x in nbgpu.track([torch.ones(512, 512)] * 20):
            model(x)
assert not torch.cuda.is_initialized()
assert run.gpus and run.gpu_utilization is None
assert run.findings[0].cause == "not_on_gpu"
"""
    subprocess.run([sys.executable, "-c", script], check=True)

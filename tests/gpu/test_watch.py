"""Watching on CUDA: what it measures, and that it disturbs nothing."""

import gc
import subprocess
import sys
import time

import pytest
import torch
from torch.utils.data import DataLoader

import nbgpu
from tests import simcuda

pytestmark = pytest.mark.gpu
POWER_CAP, HEAT = 0x04, 0x20


def sleeping_loader(seconds, batches):
    return DataLoader(range(batches), collate_fn=lambda _: time.sleep(seconds) or torch.ones(1))


def watched(loader, step):
    with nbgpu.watch(show=False) as run:
        for batch in loader:
            step(batch)
        torch.cuda.synchronize()
    return run


def test_a_wait_behind_a_full_queue_is_not_counted(work):
    run = watched(sleeping_loader(0.01, 30), lambda _: work(0.06))
    assert run.data_wait < 0.1
    assert run.gpu_utilization > 0.7
    assert sum(gpu.used for gpu in run.gpus) == 1
    assert run.findings[0].cause == "compute_bound"


def test_a_starved_gpu(work):
    run = watched(sleeping_loader(0.04, 30), lambda _: work(0.01))
    assert run.data_wait == pytest.approx(1 - 30 * 0.01 / run.seconds, abs=0.15)
    assert run.gpu_utilization < 0.5


def test_watching_never_waits_for_the_gpu(work):
    with nbgpu.watch(show=False) as run:
        for _ in sleeping_loader(0, 10):
            work(0.2)
    assert not torch.cuda.current_stream().query()
    assert run._read().queued_steps > 0


def test_no_event_is_left_for_the_garbage_collector(work):
    def events():
        return sum(type(each) is torch.cuda.Event for each in gc.get_objects())

    failing = DataLoader([0], collate_fn=lambda batch: 1 / batch[0])
    with nbgpu.watch(show=False):
        for _ in sleeping_loader(0, 10):
            work(0.2)
        with pytest.raises(ZeroDivisionError) as kept_traceback:
            list(failing)
        assert events() > 0
    assert (events(), bool(kept_traceback.tb)) == (0, True)


def test_fetching_during_graph_capture_leaves_the_graph_whole(work):
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with nbgpu.watch(show=False):
        for _ in sleeping_loader(0, 3):
            work(0.05)
        with torch.cuda.graph(graph):
            for _ in sleeping_loader(0.1, 4):
                total += 1
    graph.replay()
    assert total.item() == 4


def test_a_card_that_only_replays_a_graph_is_used(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work(0.05)
    run = watched(sleeping_loader(0, 25), lambda _: graph.replay())
    assert run.gpu_utilization > 0.5


def test_the_card_in_use_is_the_one_that_works_not_any_that_holds_memory(two_cards):
    leftover = torch.ones(1, device=0)
    with torch.cuda.device(1):
        run = watched(sleeping_loader(0.05, 25), lambda batch: batch.to(1) + 1)
    used = [gpu.uuid for gpu in run.gpus if gpu.used]
    assert used == [f"GPU-{torch.cuda.get_device_properties(1).uuid}"]
    assert leftover.is_cuda


def test_someone_elses_load_does_not_make_a_card_used(two_cards, work):
    with torch.cuda.device(1):
        work(2)
    run = watched(sleeping_loader(0.05, 25), lambda batch: batch.to(0) + 1)
    assert sum(gpu.used for gpu in run.gpus) == 1


def test_a_model_on_the_cpu_is_noticed_after_earlier_work_on_cuda():
    leftover = torch.ones(1, device="cuda")
    run = watched(sleeping_loader(0, 25), lambda _: time.sleep(0.05))
    assert (run.findings[0].cause, run.gpu_utilization) == ("not_on_gpu", None)
    assert leftover.is_cuda


@pytest.mark.parametrize(("hot_steps", "cause"), [(4, "compute_bound"), (20, "throttled")])
def test_heat_counts_for_as_long_as_it_lasts_and_the_power_cap_not_at_all(
    simulated, work, hot_steps, cause
):
    def train(steps):
        for _ in sleeping_loader(0, steps):
            work(0.1)
        torch.cuda.synchronize()

    with simcuda.settings(throttle_reasons=POWER_CAP), nbgpu.watch(show=False) as run:
        with simcuda.settings(throttle_reasons=POWER_CAP | HEAT):
            train(hot_steps)
        train(20 - hot_steps)
    assert run.gpus[0].throttle_reasons == ["heat", "power cap"]
    assert run.findings[0].cause == cause
    assert "power cap" not in repr(run)


def test_watching_starts_no_cuda_and_notices_the_unused_gpu():
    script = """
import time, torch, nbgpu
with nbgpu.watch(show=False) as run:
    for _ in nbgpu.track(range(12)):
        time.sleep(0.05)
assert not torch.cuda.is_initialized()
assert run.gpus and run.gpu_utilization is None
assert run.findings[0].cause == "not_on_gpu"
"""
    subprocess.run([sys.executable, "-c", script], check=True)

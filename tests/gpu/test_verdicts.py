"""The cause and the line, in real loops on CUDA. This file counts as the user's code."""

import io
import itertools
import time

import pytest
import torch
from torch import nn

import nbgpu

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("timing_only")]


def findings_of(step, batch=None, seconds=1.5):
    """By cause, largest first, without what other tests add by taking the cores."""
    batch = torch.ones(8, device="cuda") if batch is None else batch
    step(batch)
    with nbgpu.watch(show=False) as run:
        end = time.monotonic() + seconds
        for number, each in enumerate(nbgpu.track(itertools.repeat(batch))):
            step(each)
            if number >= 20 and time.monotonic() > end:
                break
    return {each.cause: each for each in run.findings if each.cause != "oversubscribed"}


class Launcher(nn.Sequential):
    """Keeps the host launching tiny kernels for so many seconds of its own time.

    It is a module so that reading the clock counts as the model's work, and not as overhead.
    """

    def forward(self, seconds):
        x, end = torch.ones(8, device="cuda"), time.thread_time() + seconds
        while time.thread_time() < end:
            super().forward(x)


@pytest.fixture
def launch_for():
    return Launcher(*(nn.Linear(8, 8) for _ in range(20))).cuda()


def test_small_steps(launch_for):
    assert list(findings_of(lambda _: launch_for(0.005))) == ["small_steps"]


def by_item(loss):
    return loss.item()


def by_float(loss):
    return float(loss)


def by_truth(loss):
    if loss:
        return time.time()
    return time.time()


def by_text(loss):
    print(loss, file=io.StringIO())


def by_size(loss):
    return loss.nonzero()


def by_copy(loss):
    return torch.ones(4).cuda()


@pytest.mark.parametrize("wait", [by_item, by_float, by_truth, by_text, by_size, by_copy])
def test_any_way_of_waiting_for_the_gpu_is_a_sync_on_its_own_line(work, launch_for, wait):
    def step(batch):
        launch_for(0.04)
        work(0.06)
        wait(batch[0])

    findings = findings_of(step, seconds=2)
    assert findings["host_sync"].line == wait.__code__.co_firstlineno + 1
    assert set(findings) <= {"host_sync", "small_steps"}


def test_the_gradient_scalers_sync_is_named(work, launch_for):
    model, scaler = nn.Linear(8, 8).cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(batch):
        launch_for(0.04)
        scaler.scale(model(batch).sum()).backward()
        work(0.06)
        scaler.step(optimizer)
        scaler.update()

    finding = findings_of(step, seconds=2)["host_sync"]
    assert (finding.source, "fused=True" in finding.advice) == ("scaler.step(optimizer)", True)


def test_transfer():
    findings = findings_of(lambda batch: batch.to("cuda"), torch.empty(50_000_000))
    assert findings["transfer"].source.startswith("findings = findings_of(")


def test_casts_within_a_model_are_not_copies():
    class Casts(nn.Module):
        def forward(self, x):
            for _ in range(50):
                x = x.to(torch.float16).to(torch.float32)

    assert list(findings_of(Casts())) == ["small_steps"]


def test_a_checkpoint_after_each_epoch(work):
    history = {number: torch.ones(1) for number in range(5000)}
    with nbgpu.watch(show=False) as run:
        for _ in range(4):
            for _ in nbgpu.track(range(10)):
                work(0.01)
            torch.cuda.synchronize()
            torch.save(history, io.BytesIO())
    (finding,) = (each for each in run.findings if each.cause == "loop_overhead")
    assert finding.source == "torch.save(history, io.BytesIO())"


def test_kernels_that_are_tried_in_the_first_step_do_not_hide_an_idle_gpu(work):
    with nbgpu.watch(show=False) as run:
        for step in nbgpu.track(range(20)):
            work(0.01 if step else 2)
            torch.cuda.synchronize()
            time.sleep(0.06)
    assert (run.findings[0].cause, run.findings[0].source) == ("loop_overhead", "time.sleep(0.06)")


def test_a_slow_first_step_is_not_an_under_filled_gpu(work):
    with nbgpu.watch(show=False) as run:
        for step in nbgpu.track(range(20)):
            time.sleep(1 if step == 0 else 0)
            work(0.1)
        torch.cuda.synchronize()
    assert run.findings[0].cause == "compute_bound"
    assert "happens once" in run.findings[0].evidence

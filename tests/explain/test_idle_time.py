"""On a GPU, a cause costs only as much as the GPU stood idle for it."""

from dataclasses import replace

import pytest

from nbgpu._explain import explain
from nbgpu._record.recording import Tally
from nbgpu._run import Run
from nbgpu._run.saving import merge
from tests.explain.recordings import recording, site, t4

LAUNCHING = site("model", 50)
WORKERS = site("item", cpu=150, in_worker=True, libraries=["PIL"])
HALF_IN_PASSES = {"training": Tally(10, 1000, 64_000, step=50)}


def shares(run):
    return {finding.cause: round(finding.share, 2) for finding in explain(run)}


def test_workers_are_not_blamed_for_a_full_gpu_however_uneven_the_steps():
    loader = {"workers": 4, "quick_step": 0.01}
    run = recording(WORKERS, site("model", 60), gpus=[t4(0.97)], loader=loader)
    assert list(shares(replace(run, run_queue_seconds=40))) == ["compute_bound"]


@pytest.mark.parametrize(("others", "cause"), [([WORKERS], "item_compute"), ([], "oversubscribed")])
def test_waiting_for_a_core_is_blamed_on_whatever_had_it(others, cause):
    loader = {"workers": 4 * len(others)}
    run = recording(*others, LAUNCHING, gpus=[t4(0.4)], loader=loader, run_queue_seconds=50)
    assert shares(run) == {cause: 0.5}


@pytest.mark.parametrize(
    ("between", "words"),
    [(site("checkpoint", 50), "checkpoints"), (site("model", 50), "between passes")],
)
def test_work_between_epochs_is_found(between, words):
    (finding,) = explain(recording(LAUNCHING, between, gpus=[t4(0.49)], loader=HALF_IN_PASSES))
    assert (finding.cause, finding.share) == ("loop_overhead", pytest.approx(0.5))
    assert words in finding.message


def test_host_work_is_found_where_launching_is_too_brief_to_be_sampled():
    run = recording(site("host", 50), site("sync", 50), gpus=[t4(0.5)])
    assert shares(run) == {"loop_overhead": 0.5}


@pytest.mark.parametrize(
    "run",
    [
        recording(site("model", 60), gpus=[t4(0.6)], loader={"first_steps": [25, 15, 0.06]}),
        recording(site("model", 60), site("startup", 40), gpus=[t4(0.6)]),
        recording(LAUNCHING, gpus=[t4(0.5)], loader=HALF_IN_PASSES, setup_seconds=50),
    ],
)
def test_what_happens_once_is_not_an_under_filled_gpu(run):
    (finding,) = explain(run)
    assert (finding.cause, "happens once" in finding.evidence) == ("compute_bound", True)


def test_the_gpus_work_during_set_up_does_not_hide_an_idle_loop():
    run = recording(
        LAUNCHING,
        gpus=[t4(0.55)],
        levels=lambda time: {"gpu0.utilization": 1.0 if time <= 50 else 0.1},
        loader=HALF_IN_PASSES,
        setup_seconds=50,
    )
    assert shares(run) == {"small_steps": 0.45}


def test_an_idle_gpu_is_not_healthy_because_each_cause_is_small():
    sites = site("item", 12), site("logging", 14), site("sync", 14), site("model", 60)
    assert shares(recording(*sites, wait=12, gpus=[t4(0.36)])) == {"small_steps": 0.24}
    sites = site("item", 9), site("logging", 13), site("sync", 5), site("model", 73)
    assert shares(recording(*sites, wait=9, gpus=[t4(0.7)])) == {"loop_overhead": 0.13}


@pytest.mark.parametrize(
    ("waiting", "loader", "busy", "cause"),
    [
        ("copy", {"sample_bytes": 3e6}, 0.5, "transfer"),
        ("copy", {"sample_bytes": 16}, 0.5, "host_sync"),
        ("copy", {"sample_bytes": 3e6, "on_device": True}, 0.5, "host_sync"),
        ("copy", {"sample_bytes": 16}, 0.01, "transfer"),  # of data that no loader served
        ("sync", {"sample_bytes": 9e6}, 0.5, "transfer"),  # pinned, and not blocking
    ],
)
def test_copying_is_told_from_waiting_for_the_queue(waiting, loader, busy, cause):
    run = recording(site(waiting, 55), site("model", 45), gpus=[t4(busy)], loader=loader)
    assert explain(run)[0].cause == cause


@pytest.mark.parametrize(
    ("waiting", "advice"),
    [
        (site("sync", 50, source="total += loss.item()"), "loss.detach()"),
        (site("sync", 50, source="scaler.step(optimizer)", libraries=["torch.amp"]), "fused=True"),
        (site("copy", 50, source="mask = mask.cuda()"), "constant tensors"),
    ],
)
def test_the_advice_fits_the_sync(waiting, advice):
    (finding,) = explain(recording(waiting, LAUNCHING, gpus=[t4(0.55)]))
    assert (finding.cause, finding.source) == ("host_sync", waiting.source)
    assert advice in finding.advice


def test_many_syncs_cost_their_round_trips():
    run = recording(site("sync", 90), site("model", 10), gpus=[t4(0.2)])
    assert shares(run) == {"host_sync": 0.8}


def test_several_cards_in_one_process_are_not_called_small_kernels():
    (finding,) = explain(recording(site("model", 100), gpus=[t4(0.66), t4(0.55, index=1)]))
    assert "2 GPUs wait for each other" in finding.message
    assert "DistributedDataParallel" in finding.advice


def test_launching_is_only_blamed_if_it_was_seen():
    (finding,) = explain(recording(gpus=[t4(0.5)]))
    assert (finding.cause, "in Python" in finding.evidence) == ("small_steps", False)


@pytest.mark.parametrize(("busy", "cause"), [(0.99, "compute_bound"), (0.2, "straggler")])
def test_a_rank_that_logs_holds_up_the_rest_only_if_its_gpu_idles(busy, cause):
    first = recording(site("logging", 90), site("model", 10), gpus=[t4(busy)], rank=0, world_size=2)
    second = recording(site("model", 100), gpus=[t4(0.99)], rank=1, world_size=2)
    assert explain(merge([first, second], final=True))[0].cause == cause


def test_a_trial_does_not_count_queued_steps_as_done():
    loader = {"pass_batches": 100, "training": Tally(1, 200, 200, step=100)}
    run = recording(gpus=[t4(0.99)], loader=loader, outcome="trial")
    assert "about 50 s an epoch" in repr(Run._of(run))
    assert "about 53 s an epoch" in repr(Run._of(replace(run, queued_steps=10)))

import pytest

from nbgpu._explain import explain
from nbgpu._record.recording import Tally
from nbgpu._run import Run, compare
from nbgpu._run.saving import merge
from tests.explain.recordings import recording, site, t4

DECODE = site("item", cpu=80, source="image = Image.open(path)", libraries=["PIL"])
SYNC = site("sync", cpu=50, source="total += loss.item()")
COPY = site("copy", cpu=60, source="x = x.to(device)")
LARGE = {"sample_bytes": 3 * 10**6}


@pytest.mark.parametrize(
    ("cause", "words", "run"),
    [
        ("item_compute", "CPU busy", recording(DECODE, wait=80, gpus=[t4(0.15)])),
        ("item_io", "tokenizer", recording(site("item", 0, 80, call="Tokenizer.encode"), wait=80)),
        ("small_steps", "not starved", recording(site("model", 98), wait=2, gpus=[t4(0.15)])),
        ("host_sync", "queue", recording(SYNC, site("model", 50), gpus=[t4(0.55)])),
        ("transfer", "copied", recording(COPY, site("model", 40), gpus=[t4(0.4)], loader=LARGE)),
        ("compute_bound", "limit", recording(SYNC, site("model", 50), gpus=[t4(0.97)])),
        ("compute_bound", "limit", recording(COPY, site("model", 40), gpus=[t4(0.97)])),
        ("unknown", "GPU is kept busy", recording(SYNC, site("model", 50), gpus=[t4(None)])),
        (
            "compute_bound",  # the queue hides the logging
            "limit",
            recording(site("logging", 50), site("model", 50), gpus=[t4(0.96)]),
        ),
        (
            "loop_overhead",
            "checkpoints",
            recording(site("checkpoint", 30, 20), site("model", 50), gpus=[t4(0.45)]),
        ),
        (
            "loop_overhead",
            "progress bar",
            recording(site("logging", 30, call="fit", libraries=["rich"]), site("model", 70)),
        ),
        (
            "debug_mode",
            "CUDA_LAUNCH_BLOCKING",
            recording(site("model", 100), gpus=[t4(0.5)], debug_modes=["blocking launches"]),
        ),
        (
            "debug_mode",
            "Anomaly",
            recording(site("anomaly", 40), debug_modes=["anomaly detection"]),
        ),
        ("throttled", "heat", recording(gpus=[t4(0.99, throttled=0.9, throttle_reasons=["heat"])])),
        (
            "compute_bound",
            "limit",
            recording(gpus=[t4(0.99, throttled=1.0, throttle_reasons=["power cap"])]),
        ),
        ("not_on_gpu", "stands idle", recording(gpus=[t4(0.0, used=False)])),
        ("not_on_gpu", "CPU build", recording(gpus=[t4(0.0, used=False, problem="a CPU build")])),
        ("not_on_gpu", "hides", recording(gpus=[t4(0.0, used=False, visible=False)])),
        ("not_on_gpu", "CPU runtime", recording(machine={"host": "Kaggle"})),
        ("compute_bound", "limit", recording(site("model", 100))),
        ("unknown", "the model's", recording(site("host", blocked=100, source="time.sleep(1)"))),
        ("unknown", "spend their time on", recording()),  # where lines cannot be sampled
        ("unknown", "GPU is kept busy", recording(site("model", 100), on_other_gpu=True)),
        (
            "unknown",
            "holds this run back",
            recording(site("model", 30), loader={"training": Tally(10, 1000, 64_000, step=30)}),
        ),
        ("oversubscribed", "32 torch threads", recording(torch_threads=32)),
        ("memory_pressure", "swapping", recording(levels=lambda t: {"swap": t * 1e8})),
        ("memory_pressure", "Shared memory", recording(levels=lambda t: {"shm": 0.95e9})),
        ("memory_pressure", "waits for memory", recording(levels=lambda t: {"memory_stall": 0.4})),
        (
            "memory_pressure",
            "GPU memory keeps growing",
            recording(gpus=[t4(0.9)], levels=lambda t: {"allocated": t * 1e8}),
        ),
        (
            "compute_bound",
            "limit",
            recording(site("model", 100), levels=lambda t: {"process": min(t, 9) * 1e9}),
        ),
        (
            "oversubscribed",
            "128 workers compete for 4 cores",
            recording(
                site("item", cpu=40, in_worker=True, libraries=["PIL"]),
                wait=90,
                loader={"workers": 128},
            ),
        ),
        (
            "item_io",
            "Google Drive",
            recording(site("item", blocked=80), wait=80, loader={"folder": "/content/drive"}),
        ),
        (
            "validation",
            "taking over",
            recording(loader={"validation": Tally(9, 900, 9000, step=60)}),
        ),
        ("straggler", "waits", recording(site("collective", blocked=50), world_size=2)),
        ("item_compute", "Making batches", recording(wait=80)),  # where lines cannot be sampled
    ],
)
def test_the_top_cause(cause, words, run):
    top = explain(run)[0]
    assert (top.cause, words in top.message) == (cause, True), top
    assert 0 <= top.share <= 1
    assert bool(top.advice) == (cause != "compute_bound")


@pytest.mark.parametrize(("capability", "offered"), [(6.0, []), (7.5, ["reduce-overhead"])])
def test_small_steps_are_offered_what_the_card_supports(capability, offered):
    (finding,) = explain(recording(site("model", 100), gpus=[t4(0.1, capability=capability)]))
    ways = ["find_batch_size", "train_together", "reduce-overhead"]
    assert [way for way in ways if way in finding.advice] == ways[:2] + offered


def test_findings_are_ranked_and_point_at_their_own_lines():
    saving = site("checkpoint", cpu=25, source="torch.save(model, path)")
    findings = explain(recording(DECODE, saving, site("model", 15), wait=60))
    assert [(each.cause, each.share, each.source) for each in findings] == [
        ("item_compute", pytest.approx(0.6), DECODE.source),
        ("loop_overhead", pytest.approx(0.25), saving.source),
    ]


@pytest.mark.parametrize(("seconds", "steps"), [(0.4, 1000), (3, 9)])
def test_a_short_run_is_not_judged(seconds, steps):
    run = recording(loader={"training": Tally(1, steps, steps, step=seconds)})
    run.seconds = seconds
    assert explain(run) == []
    assert "Too short to judge" in repr(Run._of(run))


def test_a_trial_is_judged_when_its_loader_is_too_slow_for_ten_steps():
    tally = Tally(1, 4, 32, wait=4.9, fetch=4.9, step=0.1)
    run = recording(site("item", cpu=4.9), loader={"training": tally}, outcome="trial")
    run.seconds = 5
    assert explain(run)[0].cause == "item_compute"


def test_a_handover_that_waits_for_a_busy_worker_is_not_blamed():
    sites = site("item", cpu=98, in_worker=True), site("handover", blocked=60)
    findings = explain(recording(*sites, wait=95, loader={"workers": 1}))
    assert [finding.cause for finding in findings] == ["item_compute"]


def test_waiting_for_prefetch_is_not_taken_for_collating():
    waiting = recording(site("thread_wait", blocked=60), wait=60, loader={"fixes": ["prefetch"]})
    (finding,) = explain(waiting)
    assert (finding.cause, "made ahead" in finding.message) == ("item_compute", True)


def test_compare_shows_predicted_beside_actual_gain():
    before = Run._of(recording(DECODE, wait=80, name="before"))
    for fix, predicted in ("preload", "5×"), ("prefetch", "–"):  # the verdict offered the first
        after = recording(name="after", loader={"fixes": [fix]})
        after.seconds = 25.0
        table = repr(compare(before, Run._of(after)))
        assert table.startswith("after is 4× as fast as before.")
        assert table.splitlines()[-1].split()[-2:] == [predicted, "4×"]


def test_ranks_that_only_wait_for_the_network_still_get_a_verdict():
    sites = site("model", cpu=50), site("collective", blocked=50)
    ranks = [recording(*sites, rank=rank, world_size=2) for rank in range(2)]
    assert [each.cause for each in explain(merge(ranks, final=True))] == ["compute_bound"]


def test_a_busier_gpu_is_not_better():
    runs = (Run._of(recording(gpus=[t4(busy)])) for busy in (0.15, 0.9))
    assert "no faster than run 1: the GPU is busier" in repr(compare(*runs))

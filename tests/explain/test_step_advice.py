"""What is advised where the step is the limit, for each card and kind of loop."""

from dataclasses import replace

import pytest

from nbgpu._explain import explain
from nbgpu._record.out_of_memory import FREE, OutOfMemory, tensors
from nbgpu._record.recording import LOADERLESS, LoaderNote, Tally
from nbgpu._record.steps import StepNote
from nbgpu._run import Run
from nbgpu._user_code.step import StepCode
from tests.explain.recordings import recording, site, t4

P100, T4, L4 = 6.0, 7.5, 8.9
CALL = "step = nbgpu.tune_step(model, train_dl, loss_fn, optimizer=optimizer"


def run_on(capability, busy=0.97, *, autocast=None, tuned=None, changes=(), **code):
    usual = {"weights": "float32", "is_tunable": code.get("owner") in (None, "fastai")}
    step = StepNote(StepCode(**usual | code), autocast, tuned)
    gpus = [t4(busy, capability=capability)] if capability else []
    settings = {"gpus": gpus, "step": step, "saw_backward": True} | dict(changes)
    return recording(site("model", 100), **settings)


def advice_on(*arguments, **options):
    return explain(run_on(*arguments, **options))[0].advice or ""


@pytest.mark.parametrize(
    ("capability", "busy", "cause"),
    [(T4, 0.1, "small_steps"), (T4, 0.97, "compute_bound"), (None, None, "compute_bound")],
)
def test_tuning_is_offered_with_no_promise(capability, busy, cause):
    (finding,) = explain(run_on(capability, busy))
    assert (finding.cause, finding.fix, finding.speedup) == (cause, None, None)
    assert f"{CALL}) above the loop" in finding.advice


def test_a_healthy_runs_advice_is_something_to_try():
    assert "\nHealthy " in (text := repr(Run._of(run_on(T4))))
    assert ("\nTry " in text, "\nFix " in text) == (True, False)


@pytest.mark.parametrize("busy", [0.1, 0.97])
@pytest.mark.parametrize(
    "options",
    [
        {"is_tunable": False},
        {"tuned": []},
        {"changes": {"rank": 0, "world_size": 2}},
        {"changes": {"loaders": [LoaderNote(LOADERLESS, training=Tally(1, 1000, step=100))]}},
        {"changes": {"gpus": [t4(0.97), t4(0.97, index=1)]}},
    ],
)
def test_tuning_is_not_offered_where_it_is_of_no_use(options, busy):
    assert "tune_step" not in repr(Run._of(run_on(T4, busy, **options)))


@pytest.mark.parametrize(
    ("capability", "options", "words"),
    [
        (T4, {}, "mixed_precision=True it also tries float16"),
        (L4, {}, "mixed_precision=True it also tries bfloat16"),
        (T4, {"tuned": ["fused"]}, "mixed_precision=True"),
        (T4, {"is_tunable": False}, "torch.float16) with a torch.amp.GradScaler"),
        (L4, {"is_tunable": False}, "torch.bfloat16)."),
        (T4, {"owner": "fastai", "is_tunable": False, "model": "lrn"}, "lrn.to_fp16()"),
        (T4, {"owner": "transformers"}, "(fp16=True)"),
        (L4, {"owner": "transformers"}, "(bf16=True)"),
        (T4, {"owner": "lightning"}, 'precision="16-mixed"'),
        (L4, {"owner": "accelerate"}, 'mixed_precision="bf16"'),
    ],
)
def test_mixed_precision_suits_the_card_and_the_loop(capability, options, words):
    advice = advice_on(capability, **options)
    assert (words in advice, "changes training" in advice) == (True, True), advice


@pytest.mark.parametrize("busy", [0.1, 0.97])
@pytest.mark.parametrize(
    ("capability", "options"),
    [
        (P100, {}),
        (None, {}),
        (T4, {"autocast": "float16"}),
        (L4, {"weights": "bfloat16"}),
        (T4, {"weights": None}),
        (T4, {"tuned": ["mixed_precision", "cuda_graphs"]}),
        (T4, {"changes": {"gpus": [t4(0.97, name="GeForce GTX 1660", capability=T4)]}}),
    ],
)
def test_mixed_precision_is_not_advised_if_it_is_on_or_has_no_tensor_cores(
    capability, options, busy
):
    assert "float16" not in advice_on(capability, busy, **options)


def test_a_loops_own_autocast_is_carried_into_the_call():
    assert f"{CALL}, mixed_precision=True)" in advice_on(T4, autocast="float16")


@pytest.mark.parametrize(
    ("capability", "options", "way_out"),
    [
        (T4, {"autocast": "bfloat16"}, "torch.float16) with a torch.amp.GradScaler"),
        (T4, {"autocast": "bfloat16", "owner": "fastai", "model": "learn"}, "learn.to_fp16()"),
        (T4, {"autocast": "bfloat16", "owner": "transformers"}, "fp16=True"),
        (T4, {"autocast": "bfloat16", "owner": "lightning"}, 'precision="16-mixed"'),
        (T4, {"weights": "bfloat16"}, "weights that you train in float32"),
        (T4, {"weights": "bfloat16", "changes": {"saw_backward": False}}, "as torch.float16"),
        (P100, {"autocast": "bfloat16"}, "Use float32"),
    ],
)
def test_emulated_bfloat16_is_never_healthy(capability, options, way_out):
    (finding,) = explain(run_on(capability, **options))
    assert (finding.cause, finding.speedup) == ("emulated_bf16", None)
    assert "torch.cuda.is_bf16_supported() is True" in finding.evidence
    assert way_out in finding.advice


@pytest.mark.parametrize(("capability", "autocast"), [(8.0, "bfloat16"), (T4, "float16")])
def test_half_precision_that_the_card_has_is_healthy(capability, autocast):
    run = run_on(capability, autocast=autocast, weights="bfloat16")
    assert [finding.cause for finding in explain(run)] == ["compute_bound"]


@pytest.mark.parametrize(
    ("part", "capability", "options", "dtypes"),
    [
        (tensors.ACTIVATIONS, T4, {}, ["torch.float16"]),
        (tensors.ACTIVATIONS, L4, {}, ["bfloat16"]),
        (tensors.ACTIVATIONS, P100, {}, []),
        (tensors.ACTIVATIONS, T4, {"autocast": "float16"}, []),
        (tensors.WEIGHTS, T4, {}, ["in float16"]),
        (tensors.WEIGHTS, L4, {}, ["bfloat16"]),
        (tensors.WEIGHTS, T4, {"weights": "float16"}, []),
    ],
)
def test_advice_on_memory_suits_the_card(part, capability, options, dtypes):
    failure = OutOfMemory(parts={part: 10**10, FREE: 10**6})
    advice = advice_on(capability, changes={"out_of_memory": failure}, **options)
    assert [
        each for each in ("torch.float16", "in float16", "bfloat16") if each in advice
    ] == dtypes


def beside(first, **second):
    card = replace(t4(0.0, index=1, used=False, memory_peak=3 * 10**8), **second)
    return replace(first, gpus=[*first.gpus, card])


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (run_on(T4), "compute_bound"),
        (run_on(T4, 0.7), "small_steps"),
        (run_on(T4, autocast="bfloat16"), "emulated_bf16"),
    ],
)
def test_an_idle_second_card_comes_after_the_cause(run, cause):
    top, second = explain(beside(run))
    assert (top.cause, second.cause, top.share >= second.share) == (cause, "not_on_gpu", True)
    assert "nbgpu.map_gpus(function, items)" in second.advice


@pytest.mark.parametrize(
    "run",
    [
        beside(run_on(T4), memory_peak=3 * 10**9),
        beside(run_on(T4), utilization=0.5),
        beside(run_on(T4), visible=False),
        beside(run_on(T4, changes={"rank": 0})),
        beside(run_on(T4, 0.1, changes={"machine": {"cores": 1}})),
        beside(recording(site("item", 80), wait=80, gpus=[t4(0.2)], saw_backward=True)),
    ],
)
def test_a_second_card_that_is_taken_or_would_not_help_is_not_mentioned(run):
    assert "map_gpus" not in repr(Run._of(run))

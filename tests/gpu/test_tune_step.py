import contextlib
import copy
import gc
import random
import time
import types
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

import nbgpu
from nbgpu._batches import same
from nbgpu._errors import NbgpuWarning
from tests.steps.helpers import (
    Reader,
    convnet,
    data,
    images,
    net,
    only,
    plain_step,
    step_from,
    texts,
    train,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::nbgpu._errors.NbgpuWarning")]
GRAPHS = only("cuda_graphs")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """The options are forced, so one short round is enough."""
    monkeypatch.setattr("nbgpu._steps.tuning.search.BLOCK_SECONDS", 0)
    monkeypatch.setattr("nbgpu._steps.tuning.search._MOST_ROUNDS", 1)


def graphed(model, optimizer, loss_fn=cross_entropy, dataset=None, force=GRAPHS, **options):
    loader = DataLoader(data() if dataset is None else dataset, 16)
    return nbgpu.tune_step(model, loader, loss_fn, optimizer=optimizer, force=force, **options)


def twins(model, make=lambda weights: optim.SGD(weights, 0.1, 0.9), count=2):
    models = [copy.deepcopy(model).cuda() for _ in range(count)]
    return [(model, make(model.parameters())) for model in models]


OPTIMIZERS = {
    "SGD": lambda weights: optim.SGD(weights, 0.1, 0.9),
    "Adam": lambda weights: optim.Adam(weights, 0.01),
    "fused AdamW": lambda weights: optim.AdamW(weights, 0.01, fused=True),
}
SCHEDULES = {
    "none": lambda optimizer: {},
    "each step": lambda optimizer: {
        "after_step": optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=36).step
    },
    "each epoch": lambda optimizer: {
        "after_epoch": lambda _, s=optim.lr_scheduler.ExponentialLR(optimizer, 0.5): s.step()  # noqa: B008
    },
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_graphs_give_exactly_the_plain_steps_weights(make, schedule):
    """With dropout, BatchNorm, clipping, and a short last batch that comes to have a graph too."""
    (model, optimizer), (other, its) = twins(net(), make)
    schedules = schedule(optimizer), schedule(its)
    step = graphed(model, optimizer, max_grad_norm=0.5)
    loader = DataLoader(data(), 8, shuffle=True)
    losses = train(step, loader, 4, **schedules[0])
    assert step.was_replayed
    assert same(losses, train(plain_step(other, its, max_grad_norm=0.5), loader, 4, **schedules[1]))
    assert same(model.state_dict(), other.state_dict())
    assert same(optimizer.state_dict(), its.state_dict())


@pytest.mark.parametrize("on_card", [False, True])
def test_graphs_take_a_fifth_of_the_launches(counts, on_card):
    mlp = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
    (model, optimizer), plain = twins(mlp, lambda weights: optim.Adam(weights))
    batch = [part.cuda() if on_card else part for part in data()[:16]]
    launches = []
    for step in plain_step(*plain), graphed(model, optimizer, force=only("cuda_graphs", "fused")):
        train(step, [batch] * 6, epochs=1)
        with counts() as asked:
            step(batch)
        launches.append(asked.launches)
    assert launches[1] == (5 if on_card else 3)
    assert launches[0] >= 5 * launches[1]
    assert asked.syncs == 0
    assert_close(model.state_dict(), plain[0].state_dict())


def test_an_old_loss_does_not_stand_in_the_way():
    (model, optimizer), _ = twins(net())
    old = model(torch.rand(4, 4).cuda()).sum()
    assert graphed(model, optimizer).options == ("cuda_graphs",)
    assert old.grad_fn


def test_the_printed_code_does_the_same():
    first, second, third = twins(net(), count=3)
    step = step_from(
        graphed(*first).code, model=second[0], optimizer=second[1], loss_fn=cross_entropy
    )
    loader = DataLoader(data(), 16, shuffle=True)
    assert same(train(step, loader, 4), train(plain_step(*third), loader, 4))
    assert len(step.__globals__["graphs"]) == 2


def waits(output, target):
    return cross_entropy(output, target) * (1 + float(output.detach().sum() > 1e9))


def draws(output, target):
    return cross_entropy(output, target) * random.random()


def logs(output, target, seen=[]):  # noqa: B006
    seen.append(1)
    return cross_entropy(output, target)


@pytest.mark.parametrize(
    ("loss_fn", "said"),
    [
        (waits, "the capture failed, since the step waits for the GPU"),
        (lambda output, target: output[target > 0].mean(), "the capture failed, since"),
        (draws, "draws random numbers on the CPU"),
        (logs, "the step changes an attribute or variable"),
    ],
)
def test_a_step_that_no_graph_can_repeat_falls_back_and_says_so(loss_fn, said, capsys):
    (model, optimizer), plain = twins(net())
    step = graphed(model, optimizer, loss_fn)
    assert said in capsys.readouterr().out
    assert step.options == ()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.cuda.get_sync_debug_mode() == 0
    losses = []
    for each in step, plain_step(*plain, loss_fn):
        random.seed(0)
        losses.append(train(each, DataLoader(data(), 16)))
    assert same(*losses)


@dataclass(slots=True)
class Settings:
    weight: float
    scale: torch.Tensor
    table: np.ndarray
    series: pd.Series


CHANGES = {
    "a rate": lambda model, optimizer, settings: setattr(model[2], "p", 0.1),
    "the mode": lambda model, optimizer, settings: model.eval(),
    "freezing": lambda model, optimizer, settings: model[0].requires_grad_(False),
    "a setting": lambda model, optimizer, settings: setattr(settings, "weight", 3.0),
    "a tensor on the CPU": lambda model, optimizer, settings: settings.scale.data.mul_(2),
    "an array": lambda model, optimizer, settings: settings.table.fill(2),
    "a series": lambda model, optimizer, settings: settings.series.update(pd.Series([2.0])),
    "new memory": lambda model, *_: setattr(model[0].weight, "data", model[0].weight.data * 0.5),
    "zero_grad": lambda model, optimizer, settings: optimizer.zero_grad(),
    "momentum": lambda model, optimizer, settings: optimizer.param_groups[0].update(momentum=0.1),
    "no state": lambda model, optimizer, settings: optimizer.state.clear(),
    "a checkpoint": lambda model, optimizer, settings: optimizer.load_state_dict(
        copy.deepcopy(optimizer.state_dict())
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_epochs_takes_effect(change):
    results, loader = [], DataLoader(data(128), 16)
    for make, (model, optimizer) in zip((plain_step, graphed), twins(net()), strict=True):
        settings = Settings(1.0, torch.tensor(1.0), np.ones(300), pd.Series([1.0]))

        def loss_fn(output, target, settings=settings):
            factor = settings.weight * settings.table[0] * settings.series[0]
            return cross_entropy(output, target) * factor * settings.scale

        step = make(model, optimizer, loss_fn)
        train(step, loader, epochs=1)
        change(model, optimizer, settings)
        results.append((train(step, loader, epochs=1), model.state_dict(), optimizer.state_dict()))
    assert step.was_replayed
    assert same(*results)


@pytest.mark.parametrize("trouble", ["waits", "anneals", "hooks", "global hooks"])
def test_trouble_during_training_falls_back_with_a_warning(trouble):
    results, loader = [], DataLoader(data(256), 16)
    for make, (model, optimizer) in zip((plain_step, graphed), twins(net()), strict=True):
        settings = types.SimpleNamespace(waits=False, weight=1.0)

        def loss_fn(output, target, settings=settings):
            return (waits if settings.waits else cross_entropy)(output, target) * settings.weight

        def anneal(settings=settings):
            settings.weight *= 0.9 if trouble == "anneals" else 1

        step = make(model, optimizer, loss_fn)
        train(step, loader, epochs=1)
        settings.waits = trouble == "waits"
        if trouble == "hooks":
            model[0].register_forward_hook(lambda module, inputs, output: output * 2)
        hook = contextlib.nullcontext()
        if trouble == "global hooks":
            hook = nn.modules.module.register_module_forward_hook(lambda m, x, output: output * 2)
        warns = pytest.warns(NbgpuWarning, match="goes on without CUDA graphs")
        with hook, warns if make is graphed else contextlib.nullcontext() as caught:
            results.append((train(step, loader, 1, after_step=anneal), model.state_dict()))
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["helpers.py"]
    assert same(*results)
    torch.empty(10**9, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 10**9


def test_trimmed_batches_share_a_few_graphs():
    (model, optimizer), plain = twins(Reader())
    dataset = texts(96, longest=24)
    loader = DataLoader(dataset, 2, shuffle=True)
    force = only("trim_padding", "cuda_graphs")
    step = nbgpu.tune_step(model, loader, cross_entropy, optimizer=optimizer, force=force)
    assert step.options == ("trim_padding", "cuda_graphs")
    assert_close(train(step, loader), train(plain_step(*plain), loader))
    assert step.was_replayed


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (6, 0)])
def test_mixed_precision_suits_the_card(simulated, monkeypatch, capability, capsys):
    (model, optimizer), _ = twins(net())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    step = graphed(model, optimizer, force=only("mixed_precision"))
    said = {7: "torch.float16", 8: "torch.bfloat16", 6: "no hardware for it"}[capability[0]]
    assert said in capsys.readouterr().out
    assert (step.scaler is not None) == (capability[0] == 7)


@pytest.mark.parametrize("make", list(OPTIMIZERS.values())[:2], ids=list(OPTIMIZERS)[:2])
def test_all_options_together_train_as_their_printed_code_does(make):
    options = "mixed_precision", "cuda_graphs", "fused", "channels_last", "cudnn_benchmark"
    (model, optimizer), (other, _), plain = twins(convnet(), make, count=3)
    benchmark = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False
    try:
        step = graphed(model, optimizer, dataset=images(), force=only(*options), max_grad_norm=1.0)
        assert step.options == options
        loader = DataLoader(images(), 8)
        losses = train(step, loader)
        assert not torch.backends.cudnn.benchmark
        its = make(other.parameters())
        printed = step_from(step.code, model=other, optimizer=its, loss_fn=cross_entropy)
        assert_close(train(printed, loader), losses, atol=0.02, rtol=0)
    finally:
        torch.backends.cudnn.benchmark = benchmark
    assert_close(losses, train(plain_step(*plain, max_grad_norm=1.0), loader), atol=0.1, rtol=0)


def test_a_scaled_step_with_fused_kernels_never_waits(counts):
    (model, optimizer), _ = twins(net(), OPTIMIZERS["Adam"])
    step = graphed(model, optimizer, force=only("mixed_precision", "fused"))
    step(data()[:16])
    with counts() as asked:
        step(data()[:16])
    assert step.scaler
    assert asked.syncs == 0


def test_running_out_of_memory_in_a_capture_loses_nothing(capsys):
    class Hungry(nn.Linear):
        def forward(self, x):
            if torch.cuda.is_current_stream_capturing():
                torch.empty(10**12, device="cuda")
            return super().forward(x)

    (model, optimizer), _ = twins(nn.Sequential(Hungry(4, 3), nn.Dropout()))
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict(), torch.cuda.get_rng_state()])
    step = graphed(model, optimizer)
    assert "out of memory" in capsys.readouterr().out
    assert same([model.state_dict(), optimizer.state_dict(), torch.cuda.get_rng_state()], before)
    assert step(data()[:16]).isfinite()


def test_an_interrupt_in_a_capture_leaves_the_card_usable():
    def loss_fn(output, target):
        if torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt
        return cross_entropy(output, target)

    (model, optimizer), plain = twins(net())
    with pytest.raises(KeyboardInterrupt):
        graphed(model, optimizer, loss_fn)
    assert gc.isenabled()
    assert torch.is_autocast_cache_enabled()
    loader = DataLoader(data(), 16)
    assert same(train(graphed(model, optimizer), loader), train(plain_step(*plain), loader))


def test_memory_comes_back_when_the_step_is_dropped():
    def allocated():
        torch._C._cuda_clearCublasWorkspaces()
        return torch.cuda.memory_allocated()

    model = nn.Sequential(nn.Linear(4, 2**17), nn.Linear(2**17, 3)).cuda()
    held = allocated()
    step = graphed(model, None)
    assert allocated() < held + 1e6
    train(step, [data()[:16]] * 4, epochs=1)
    model.zero_grad()
    assert allocated() > held + 1e6
    del step
    assert allocated() < held + 1e6


def test_graphs_on_the_second_card(two_cards):
    (model, optimizer), plain = twins(net(dropout=0))
    step = graphed(model.to("cuda:1"), optimizer)
    loader = DataLoader(data(256), 16)
    losses = train(step, loader)
    assert step.was_replayed
    assert same(losses, train(plain_step(*plain), loader))


def test_a_prefetching_threads_draws_are_not_taken_for_the_steps():
    drawn = []

    def collate(items):
        for _ in range(10):
            time.sleep(0.001)
            drawn.append(random.random())
        return default_collate(items)

    step = graphed(*twins(net())[0])
    train(step, nbgpu.prefetch(DataLoader(data(256), 16, collate_fn=collate)), epochs=1)
    assert step.was_replayed
    assert len(set(drawn[-160:])) == 160


def test_a_compiled_model_is_captured():
    (model, optimizer), plain = twins(net(dropout=0))
    step = graphed(torch.compile(model, backend="eager"), optimizer)
    loader = DataLoader(data(128), 16)
    assert_close(train(step, loader), train(plain_step(*plain), loader))
    assert step.was_replayed


def test_capturing_anew_takes_no_more_memory():
    model = nn.Sequential(nn.Linear(4, 2**17), nn.Dropout(), nn.Linear(2**17, 3)).cuda()
    step, reserved = graphed(model, None), []
    for rate in 0.1, 0.2, 0.3:
        model[1].p = rate
        train(step, [data()[:16]] * 3, epochs=1)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[2] <= reserved[1]


def test_a_capture_leaves_no_workspace_for_another_graph_to_rely_on():
    def pools():
        torch.cuda.empty_cache()
        return {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}

    model = nn.Linear(4, 3).cuda()
    torch._C._cuda_clearCublasWorkspaces()
    before = pools()
    train(graphed(model, None), [data()[:16]] * 3, epochs=1)
    model.zero_grad()
    assert pools() == before


def test_cudnn_is_made_to_choose_its_kernels_again(simulated, monkeypatch):
    cudnn, seen = torch.backends.cudnn, set()
    monkeypatch.setattr(cudnn, "benchmark", False)

    def loss_fn(output, target):
        seen.add((cudnn.benchmark, cudnn.allow_tf32))
        return cross_entropy(output, target)

    graphed(convnet().cuda(), None, loss_fn, images(), only("cudnn_benchmark"))(images()[:8])
    assert seen == {(False, True), (True, False)}
    assert (cudnn.benchmark, cudnn.allow_tf32) == (False, True)


def test_graphs_are_ruled_out_by_the_steps_own_memory_alone(capsys):
    class Hungry(nn.Linear):
        def forward(self, x):
            torch.empty(half, dtype=torch.uint8, device="cuda")
            return super().forward(x)

    half = torch.cuda.mem_get_info()[1] // 2
    assert graphed(Hungry(4, 3).cuda(), None).options == ()
    assert "too much of the GPU's memory" in capsys.readouterr().out
    torch.empty(half, dtype=torch.uint8, device="cuda")
    assert graphed(nn.Linear(4, 3).cuda(), None).options == ("cuda_graphs",)


def test_an_rnns_dropout_rules_graphs_out(capsys):
    model = nn.Linear(4, 3).cuda()
    model.unused = nn.LSTM(2, 2, num_layers=2, dropout=0.1, device="cuda")
    assert graphed(model, None).options == ()
    assert "RNN's dropout" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options", [("cuda_graphs", "foreach"), ("mixed_precision", "cuda_graphs")]
)
def test_a_learner_trains_on_graphs(options):
    learners = pytest.importorskip("tests.steps.test_tuned_learner")
    model = convnet(dropout=0.3)
    plain, tuned = (learners.learner(model, images(), "cuda") for _ in range(2))
    if "mixed_precision" in options:
        plain.to_bf16() if torch.cuda.get_device_capability()[0] >= 8 else plain.to_fp16()
    nbgpu.tune_step(tuned, force=only(*options))
    replayed = []
    note = learners.fastai.Callback(
        after_loss=lambda cb: replayed.append(cb.tuned_step.was_replayed)
    )
    assert_close(learners.fitted(tuned.add_cb(note)), learners.fitted(plain))
    assert replayed.count(True) == 8  # in each fit, all but two of the six whole batches
    assert "forward" not in vars(tuned.model)

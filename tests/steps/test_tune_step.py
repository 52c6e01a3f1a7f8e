import copy
import itertools
import pickle
import random

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._batches import same
from nbgpu._items.rng import Generators
from nbgpu._machine import accelerator
from nbgpu._steps.tuning import recipe
from nbgpu._steps.tuning.search import Search
from tests.steps.helpers import (
    Reader,
    convnet,
    data,
    images,
    limited,
    net,
    only,
    plain_step,
    step_from,
    texts,
    train,
)


@pytest.fixture
def costs(monkeypatch):
    """Puts a function of the options in place of the timings."""

    def install(cost):
        monkeypatch.setattr(Search, "_seconds", lambda _, each, number: cost(each.recipe.options))

    return install


def tuned(model, dataset, optimizer=None, loss_fn=cross_entropy, **options):
    return nbgpu.tune_step(model, DataLoader(dataset, 16), loss_fn, optimizer=optimizer, **options)


def factors(**by_option):
    return lambda options: (
        0.01 * torch.tensor([by_option.get(o, 1.0) for o in options]).prod().item()
    )


@pytest.mark.parametrize(
    ("cost", "chosen"),
    [
        (factors(fused=0.8, foreach=0.9, channels_last=1.2), ("fused",)),
        (factors(fused=0.9, foreach=0.7, channels_last=0.9), ("foreach", "channels_last")),
        (factors(fused=0.98, foreach=1.5, channels_last=0.99), ()),
    ],
)
def test_it_keeps_the_options_that_are_faster(costs, cost, chosen, capsys):
    costs(cost)
    model = convnet()
    optimizer = optim.AdamW(model.parameters())
    step = tuned(model, images(), optimizer)
    assert step.options == chosen
    group = optimizer.param_groups[0]
    assert [bool(group[name]) for name in ("fused", "foreach")] == [
        name in chosen for name in ("fused", "foreach")
    ]
    assert model[0].weight.is_contiguous() == ("channels_last" not in chosen)
    printed = capsys.readouterr().out
    assert all(f"+ {option} " in printed for option in ("fused", "foreach", "channels_last"))
    assert "cuda_graphs, cudnn_benchmark: the model is not on a CUDA GPU" in printed
    assert "mixed_precision" not in printed
    assert "loss = loss_fn(model(batch[0]), batch[1])" in printed


def test_an_option_whose_gain_was_hidden_is_tried_again(costs):
    costs(
        lambda options: 0.01 * ("channels_last" not in options) + 1e-4 * (2 - ("fused" in options))
    )
    model = convnet()
    assert tuned(model, images(), optim.Adam(model.parameters())).options == (
        "fused",
        "channels_last",
    )


def test_a_gain_that_is_only_noise_is_not_kept(costs):
    luck = itertools.cycle([0.8, 1.3, 0.9, 1.2, 0.7])
    costs(lambda options: 0.01 * next(luck) if options else 0.01)
    model = net()
    assert tuned(model, data(), optim.Adam(model.parameters())).options == ()


OPTIMIZERS = {
    "AdamW": lambda weights, **flags: optim.AdamW(weights, 0.01, **flags),
    "SGD": lambda weights, **flags: optim.SGD(weights, 0.1, 0.9, weight_decay=0.01, **flags),
    "Nesterov": lambda weights, **flags: optim.SGD(weights, 0.1, 0.9, nesterov=True, **flags),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("options", [(), ("foreach",), ("fused", "channels_last")])
def test_it_trains_as_the_plain_step_does_and_so_does_its_code(make, options):
    """With a schedule, a short last batch, dropout, BatchNorm and clipping."""
    loader, start = DataLoader(images(), 16, shuffle=True), convnet(dropout=0.3)

    def trained(step_of, **flags):
        model = copy.deepcopy(start)
        optimizer = make(model.parameters(), **flags)
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=6)
        losses = train(step_of(model, optimizer), loader, after_step=schedule.step)
        return losses, model.state_dict()

    steps = []

    def tuned_step(model, optimizer):
        steps.append(tuned(model, images(), optimizer, max_grad_norm=0.5, force=only(*options)))
        return steps[0]

    def printed_step(model, optimizer):
        return step_from(steps[0].code, model=model, optimizer=optimizer, loss_fn=cross_entropy)

    expected = trained(lambda model, optimizer: plain_step(model, optimizer, max_grad_norm=0.5))
    assert_close(trained(tuned_step), expected)
    assert steps[0].options == options
    assert_close(trained(printed_step, **dict.fromkeys(options[:1], True)), expected)


def test_an_optimizer_that_has_trained_goes_on_where_it_was():
    loader, models = DataLoader(images(), 16), [convnet()]
    models.append(copy.deepcopy(models[0]))
    optimizers = [optim.Adam(model.parameters()) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        train(plain_step(model, optimizer), loader)
    checkpoint = copy.deepcopy(optimizers[0].state_dict())
    step = tuned(models[0], images(), optimizers[0], force=only("fused", "channels_last"))
    plain = plain_step(models[1], optimizers[1])
    assert_close(train(step, loader), train(plain, loader))

    checkpoint["param_groups"][0]["fused"] = True  # and its moments are in the old layout
    for optimizer in optimizers:
        optimizer.load_state_dict(copy.deepcopy(checkpoint))
    assert_close(train(step, loader), train(plain, loader))
    assert_close(models[0].state_dict(), models[1].state_dict())


def test_fused_sgd_takes_weights_that_are_unfrozen_later():
    def trained(step_of):
        torch.manual_seed(0)
        model = net()
        model[0].requires_grad_(False)
        step = step_of(model, optim.SGD(model.parameters(), 0.1, 0.9))
        return train(step, DataLoader(data(), 16), after_epoch=lambda _: model.requires_grad_())

    assert_close(
        trained(lambda m, o: tuned(m, data(), o, force=only("fused"))), trained(plain_step)
    )


def test_without_an_optimizer_it_leaves_the_gradients():
    model, batch = net(dropout=0), data()[:16]
    expected = torch.autograd.grad(cross_entropy(model(batch[0]), batch[1]), model.parameters())
    step = tuned(model, data())
    for _ in range(2):
        assert not step(batch).requires_grad
        assert_close([weight.grad for weight in model.parameters()], list(expected))


def state_of(model, optimizer, loader):
    weights = [(w.grad, w.stride(), w.data_ptr()) for w in model.parameters()]
    modes = [module.training for module in model.modules()]
    flags = (
        torch.backends.cudnn.benchmark,
        torch.is_autocast_enabled("cpu"),
        torch.is_grad_enabled(),
    )
    streams = list(Generators([loader.generator]).mark().values())
    return copy.deepcopy(
        [model.state_dict(), optimizer.state_dict(), weights, modes, flags, streams]
    )


@pytest.mark.parametrize("interrupt_at", [None, 1, 2, 4, 7, 14, 20])
@pytest.mark.parametrize("has_trained", [False, True])
def test_trials_leave_no_trace(interrupt_at, has_trained):
    model = convnet(dropout=0.5)
    optimizer = optim.Adam(model.parameters())
    loader = DataLoader(images(), 16, shuffle=True, generator=torch.Generator())
    if has_trained:
        train(plain_step(model, optimizer), loader, epochs=1)
    model.eval()
    calls = itertools.count(1)

    def loss_fn(model, batch):
        random.random()
        loss = cross_entropy(model(batch[0]), batch[1])
        if next(calls) == interrupt_at:
            raise KeyboardInterrupt
        return loss

    before = state_of(model, optimizer, loader)
    if interrupt_at:
        with pytest.raises(KeyboardInterrupt):
            nbgpu.tune_step(
                model,
                loader,
                loss_fn,
                optimizer=optimizer,
                force=only("fused", "channels_last"),
                seconds=1e4,
            )
    else:
        assert not nbgpu.tune_step(
            model, loader, loss_fn, optimizer=optimizer, seconds=1e4, force={"compile": False}
        ).options
    assert same(state_of(model, optimizer, loader), before)


def test_modules_that_only_the_loss_uses_are_restored_too():
    model, head = net(), nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))
    before = copy.deepcopy(head.state_dict())
    optimizer = optim.Adam([*model.parameters(), *head.parameters()])
    tuned(model, data(), optimizer, lambda output, target: cross_entropy(head(output), target))
    assert same(head.state_dict(), before)


def test_a_candidate_that_runs_out_of_memory_or_fails_is_passed_over(capsys):
    class Fussy(optim.Adam):
        def step(self):
            if self.param_groups[0]["fused"]:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().step()

    class Viewing(nn.Flatten):
        def forward(self, x):
            return x.view(len(x), -1)

    model = convnet()
    model[3] = Viewing()
    optimizer, before = Fussy(model.parameters()), copy.deepcopy(model.state_dict())
    step = tuned(model, images(), optimizer, force=only("fused", "channels_last"))
    printed = capsys.readouterr().out
    assert "ran out of memory" in printed
    assert "failed with RuntimeError: view size is not compatible" in printed
    assert step.options == ()
    assert same(model.state_dict(), before)
    assert step(images()[:4]).isfinite()


def test_a_plain_step_that_runs_out_of_memory_is_refused():
    model = limited(net(), 4)
    with pytest.raises(nbgpu.NbgpuError, match=r"runs out of memory.*find_batch_size"):
        tuned(model, data())


def test_wrong_gradients_are_found_out(capsys):
    class Scaling(nn.Module):
        def forward(self, x):
            factor = 1.0 if x.is_contiguous() else 1.05
            return x * factor + (x - x * factor).detach()

    model = convnet()
    model.insert(2, Scaling())
    assert tuned(model, images(), force=only("channels_last")).options == ()
    assert "left out: its gradient differs by" in capsys.readouterr().out


def test_a_wrong_update_is_found_out(capsys):
    class Skewed(optim.SGD):
        def step(self):
            for _ in range(2 if self.param_groups[0]["foreach"] else 1):
                super().step()

    model = net()
    assert tuned(model, data(), Skewed(model.parameters()), force=only("foreach")).options == ()
    assert "left out: its update of the weights differs" in capsys.readouterr().out


def test_nothing_passes_a_check_that_the_plain_step_fails(capsys):
    calls = itertools.count(1)

    def drifting(output, target):
        return cross_entropy(output, target) * next(calls)

    step = tuned(Reader(is_careless=True), texts(), None, drifting, force=only("trim_padding"))
    assert step.options == ()
    assert "loss varies even with the same seed" in capsys.readouterr().out


def test_mixed_precision_is_tried_only_when_asked_for(costs, monkeypatch, capsys):
    monkeypatch.setattr(accelerator, "half_precision", lambda device: torch.bfloat16)
    costs(factors(mixed_precision=0.5))
    model, types = net(), []
    assert tuned(model, data()).options == ()
    step = tuned(model, data(), mixed_precision=True)
    assert step.options == ("mixed_precision",)
    assert "Mixed precision changes the results" in capsys.readouterr().out
    model[0].register_forward_hook(lambda module, inputs, output: types.append(output.dtype))
    step(data()[:8])
    step_from(step.code, model=model, loss_fn=cross_entropy)(data()[:8])
    assert types == [torch.bfloat16] * 2


@pytest.fixture
def compiling(monkeypatch, clock):
    """A compiler that takes 30 s at its first call, and notes the shapes that it is given."""
    shapes = []

    def compile(model, **options):
        def run(x):
            clock.extra += 30 * (not shapes)
            shapes.append(x.shape)
            return model(x)

        return run

    monkeypatch.setattr(recipe.torch, "compile", compile)
    return shapes


@pytest.mark.parametrize(
    ("batches", "gain", "seconds", "said"),
    [
        (10, 0.5, 600, "compile: about 24 s of compiling would not pay back in 10 epochs"),
        (1000, 0.9, 600, "s of compiling would not pay back in 10 epochs\n"),
        (1000, 0.5, 20, "compile: it needs more time; pass seconds=60"),
        (1000, 0.5, 600, "Chose compile"),
    ],
)
def test_compiling_must_pay_back(costs, compiling, batches, gain, seconds, said, capsys):
    costs(factors(compile=gain))
    step = nbgpu.tune_step(net(), [data()[:16]] * batches, cross_entropy, seconds=seconds)
    assert said in capsys.readouterr().out
    assert bool(step.options) == said.startswith("Chose")
    assert bool(compiling) == (batches > 10 and seconds > 20)


def test_a_short_last_batch_is_not_compiled_for(compiling):
    train(tuned(net(), data(), force=only("compile")), DataLoader(data(), 16))
    assert {shape[0] for shape in compiling} == {16}


def test_it_stops_when_time_is_up(capsys):
    model = net()
    tuned(model, data(), optim.Adam(model.parameters()), seconds=0.5)
    assert "foreach: it needs more time" in capsys.readouterr().out


def test_a_watch_counts_the_training_and_not_the_trials():
    model, loader = net(), DataLoader(data(), 16)
    with nbgpu.watch(show=False, try_fixes=False) as run:
        train(tuned(model, data(), optim.Adam(model.parameters())), loader)
    assert (run.steps, run.samples) == (10, 140)


def test_it_works_under_inference_mode():
    model, lazy, dataset = net(), nn.LazyLinear(3), data()
    with torch.inference_mode():
        assert tuned(model, dataset, optim.Adam(model.parameters()), force=only("fused")).options
        assert nbgpu.find_batch_size(lazy, DataLoader(dataset, 16), cross_entropy).batch_size


def test_a_step_says_that_it_cannot_be_pickled():
    with pytest.raises(nbgpu.NbgpuError, match="call tune_step again"):
        pickle.dumps(tuned(net(), data()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optim.Adam}, "built already"),
        ({"optimizer": optim.Adam(net().parameters())}, "none of this model's weights"),
        ({"optimizer": optim.LBFGS(net().parameters())}, "closure"),
        ({"max_grad_norm": 1.0}, "Pass optimizer= too"),
        ({"max_grad_norm": -1}, "max_grad_norm is -1"),
        ({"mixed_precision": "bf16"}, "Pass True"),
        ({"seconds": 0}, "positive number"),
        ({"force": {"graphs": True}}, "any of: trim_padding"),
        ({"force": ["cuda_graphs"]}, "Pass a dict"),
        ({"force": {"fused": True, "foreach": True}}, "only one"),
        ({"loss_fn": None}, "could not get a loss"),
        ({"loss_fn": lambda output, target: output.sum() * torch.nan}, "loss is nan"),
    ],
)
def test_bad_input_is_refused_with_the_way_out(options, message):
    with pytest.raises(nbgpu.NbgpuError, match=message):
        tuned(net(), data(), **options)


X, Y = data()[:8]


@pytest.mark.parametrize(
    ("batch", "loss_fn"),
    [
        ((X, Y, Y), cross_entropy),
        ({"x": X, "fold": Y, "species": Y}, cross_entropy),
        ((X, Y), lambda output, target: {"total": output.sum(), "part": output.mean()}),
        ((X, Y), lambda model, batch: (model(batch[0]).sum(), model(batch[0]).mean())),
    ],
)
def test_a_loss_that_would_be_a_guess_is_refused(batch, loss_fn):
    with pytest.raises(nbgpu.NbgpuError, match="cannot tell how you compute the loss"):
        nbgpu.tune_step(net(), [batch], loss_fn)


@pytest.mark.parametrize("batch", [(X, Y, ["a"] * 8), {"rows": X, "names": ["a"] * 8, "label": Y}])
def test_names_beside_the_input_and_the_target_are_no_obstacle(batch):
    model = net(dropout=0)
    assert_close(nbgpu.tune_step(model, [batch], cross_entropy)(batch), cross_entropy(model(X), Y))


def test_what_a_model_counts_in_its_attributes_is_taken_back():
    class Counting(nn.Linear):
        def forward(self, x):
            self.counts["calls"] += 1
            self.sizes.append(len(x))
            return super().forward(x)

    model = Counting(4, 3)
    model.counts, model.sizes = {"calls": 0}, []
    tuned(model, data())
    assert (model.counts, model.sizes) == ({"calls": 0}, [])


def test_lazy_layers_and_an_outer_autocast_are_refused():
    with pytest.raises(nbgpu.NbgpuError, match="Run one batch"):
        tuned(nn.LazyLinear(3), data())
    with torch.autocast("cpu"), pytest.raises(nbgpu.NbgpuError, match="mixed_precision=True"):
        tuned(net(), data())

import copy
import multiprocessing
import textwrap
import threading

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset

import nbgpu
from nbgpu._batches import same
from nbgpu._items.rng import Generators
from nbgpu._machine import host
from nbgpu._steps import sizing
from tests.steps.helpers import data, limited, net


def find(model, count=70, **options):
    return nbgpu.find_batch_size(model, DataLoader(data(count), 16), cross_entropy, **options)


def sizes(found):
    return [trial.batch_size for trial in found.trials]


def saturating(clock, knee):
    """A step's time is level up to `knee` samples, and then grows with them."""

    def spend(_, inputs):
        clock.extra += 0.1 * max(0, len(inputs[0]) / knee - 1)

    model = net()
    model.register_forward_pre_hook(spend)
    return model


@pytest.mark.parametrize("knee", [4, 128])
def test_it_picks_where_throughput_levels_off(clock, knee):
    found = find(saturating(clock, knee), 5000)
    assert (found.batch_size, found.accumulation_steps) == (knee, 1)
    assert found.trials[-1].samples_per_second == pytest.approx(knee * 10)
    assert max(sizes(found)) == max(32, 4 * knee)
    assert "Batch size changes training" in repr(found)


@pytest.mark.parametrize("fields", ["x y index", "x index y"])
def test_no_step_takes_an_index_for_the_target(fields):
    x, y = data().tensors
    columns, targets = {"x": x, "y": y, "index": torch.arange(100, 170)}, []

    def loss_fn(output, target):
        if torch.is_grad_enabled():  # on CUDA, a class out of range here ends the context
            targets.extend(target.tolist())
        return cross_entropy(output, target)

    loader = DataLoader(torch.utils.data.TensorDataset(*map(columns.get, fields.split())), 16)
    nbgpu.find_batch_size(net(), loader, loss_fn)
    assert set(targets) == set(y.tolist())


def test_it_stops_at_the_size_of_the_data():
    assert sizes(find(net())) == [2, 4, 8, 16, 32, 64, 70]


def test_it_stops_when_time_is_up(clock, monkeypatch):
    monkeypatch.setitem(sizing.SECONDS, "cpu", 5)
    found = find(net(), 5000)
    assert max(sizes(found)) < 100
    assert "too long" in repr(found)


def test_it_stops_short_of_the_hosts_ram(monkeypatch):
    class Hungry(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.ones(len(x), 5_000_000).mean()  # 20 MB a sample

    monkeypatch.setattr(host, "ram", lambda: host.Space(0, 800_000_000))
    found = find(Hungry(4, 3), 100)
    assert max(sizes(found)) in (4, 8)
    assert "RAM" in repr(found)


@pytest.mark.parametrize(
    ("most", "chosen"), [(100, 64), (70, 32), (64, 32), (5, 4), (2, 2), (1, 1)]
)
def test_it_leaves_a_margin_below_what_runs_out_of_memory(most, chosen):
    found = find(limited(nn.Linear(4, 3), most), 500)
    assert found.batch_size == chosen
    assert all((t.samples_per_second is None) == (t.batch_size > most) for t in found.trials)
    assert "out of memory" in repr(found)


@pytest.mark.parametrize(
    "message",
    [
        "GET was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "CUDA error: invalid configuration argument",
        "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true",
    ],
)
def test_a_missing_kernel_is_the_limit_only_once_a_size_has_run(message):
    found = find(limited(net(), 50, RuntimeError(message)))
    assert (found.batch_size, "no kernel" in repr(found)) == (32, True)
    with pytest.raises(RuntimeError, match=message[:20]):
        find(limited(net(), 0, RuntimeError(message)))


def test_no_size_is_past_what_cuda_kernels_take():
    assert sizing._sizes_to_try(DataLoader(range(10**6), 64), 64, None)[-1] == 65_535


def test_it_refuses_when_nothing_fits():
    with pytest.raises(nbgpu.NbgpuError, match="Even one sample"):
        find(limited(net(), 0))


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, ValueError, torch.OutOfMemoryError])
def test_everything_is_as_before(ending):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.calls = net(), 0
            self.words = nn.Embedding(2, 3, sparse=True, max_norm=0.1)
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.total = self.total + 1
            if ending and len(x) == 32:
                raise ending
            return self.net(x) + self.words(torch.tensor(0))

    model = Stateful()
    optimizer = torch.optim.Adam(model.net.parameters())
    model.net(torch.randn(5, 4)).sum().backward()
    optimizer.step()
    model.eval()
    model.net[2].train()
    loader = DataLoader(data(), 16, True, generator=torch.Generator(), num_workers=1)

    def state():
        return [
            (model.state_dict(), optimizer.state_dict(), model.calls),
            [(id(w), w.data_ptr(), id(w.grad), w.grad) for w in model.parameters()],
            [module.training for module in model.modules()],
            [*Generators([loader.generator]).mark().values()],
            (threading.active_count(), len(multiprocessing.active_children())),
        ]

    before = copy.deepcopy(state())
    if ending in (KeyboardInterrupt, ValueError):
        with pytest.raises(ending):
            nbgpu.find_batch_size(model, loader, cross_entropy)
    else:
        nbgpu.find_batch_size(model, loader, cross_entropy)
    assert same(state(), before)


def test_a_model_too_large_to_restore_is_refused(monkeypatch):
    monkeypatch.setattr(host, "ram", lambda: host.Space(0, 20_000))
    model = nn.Sequential(nn.Linear(4, 2000), nn.AdaptiveAvgPool1d(4), nn.Linear(4, 3))
    with pytest.raises(nbgpu.NbgpuError, match="freeze more"):
        find(model)
    model[0].requires_grad_(False)
    assert find(model).trials


def test_lazy_modules_stay_lazy():
    model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    assert find(model).batch_size == 64
    assert all(layer.has_uninitialized_params() for layer in model)
    assert model(torch.randn(2, 4)).shape == (2, 3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_with_gradients_off(mode):
    model = net()
    with mode():
        assert find(model).batch_size == 64


def test_a_watch_does_not_take_it_for_training():
    with nbgpu.watch(show=False) as run:
        find(net())
    assert run.steps == 0


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.net, self.function, self.seen = net(), function, set()
        self.net.register_forward_pre_hook(lambda _, inputs: self.seen.add(len(inputs[0])))

    def forward(self, *args, **kwargs):
        return self.function(self.net, *args, **kwargs)


def own_loss(net, x, y):
    return cross_entropy(net(x), y)


def named(x, y):
    return {"x": x, "y": y}


CONVENTIONS = {
    "two inputs": (lambda x, y: (x, x, y), lambda net, a, b: net(a + b), cross_entropy),
    "extra fields": (lambda x, y: (x, y, "name"), lambda net, x: net(x), cross_entropy),
    "returns its loss": (lambda x, y: (x, y), own_loss, None),
    "takes the tuple": (lambda x, y: (x, y), lambda net, b: own_loss(net, *b), None),
    "keywords": (named, lambda net, x, y: {"loss": own_loss(net, x, y), "other": x}, None),
    "loss and output": (named, lambda net, x, y: (own_loss(net, x, y), x), None),
    "several losses": (named, lambda net, b: dict.fromkeys("ab", own_loss(net, **b)), None),
    "dict and loss": (lambda x, y: {"label": y, "image": x}, lambda net, x: net(x), cross_entropy),
    "loss of batch": (named, lambda net, b: net(b["x"]), lambda o, b: cross_entropy(o, b["y"])),
    "no labels": (lambda x, y: x, lambda net, x: net(x), lambda o, x: (o - x[:, :3]).mean()),
    "written out": (named, lambda net, x: net(x), lambda model, b: own_loss(model, **b)),
    "nested": (lambda x, y: ({"a": [x, x]}, y), lambda net, d: net(sum(d["a"])), cross_entropy),
}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("own", [2, 5])
@pytest.mark.parametrize("name", CONVENTIONS)
def test_the_usual_conventions(name, own):
    item, function, loss_fn = CONVENTIONS[name]
    model, loader = Calls(function), DataLoader([item(x, y) for x, y in data(16)], own)
    found = nbgpu.find_batch_size(model, loader, loss_fn)
    assert model.seen == set(sizes(found)) == {2, 4, 8, 16, own}


def test_a_hugging_face_model():
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    loader = DataLoader([{"input_ids": torch.arange(6), "labels": 1}] * 8, 4)
    for loss_fn in (None, nn.CrossEntropyLoss()):
        found = nbgpu.find_batch_size(BertForSequenceClassification(config), loader, loss_fn)
        assert found.batch_size == 8


def time_major(items):
    return nn.utils.rnn.pad_sequence([x for x, _ in items]), torch.stack([y for _, y in items])


def test_batches_are_made_by_the_users_collate_fn():
    items = [(x.expand(1 + i % 5, 4), y) for i, (x, y) in enumerate(data(18))]
    model = Calls(lambda net, x: net(x.sum(0)))
    loader = DataLoader(items, 5, collate_fn=time_major)
    found = nbgpu.find_batch_size(model, loader, cross_entropy, target=20)
    assert model.seen == set(sizes(found))
    assert [share for _, share in next(found.groups(loader))] == [5 / 18] * 3 + [3 / 18]


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from data()


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Endless(), 16),
        lambda: list(DataLoader(data(), 16)),
        lambda: nbgpu.preload(DataLoader(data(), 16, shuffle=True)),
        lambda: nbgpu.prefetch(DataLoader(data(), 16, shuffle=True)),
        lambda: DataLoader(data(), 16, num_workers=1, persistent_workers=True),
    ],
)
def test_other_loaders(make):
    loader = make()
    model = limited(net(), 40)
    before = Generators([]).mark()
    assert nbgpu.find_batch_size(model, loader, cross_entropy).batch_size == 32
    assert Generators([]).mark() == before
    assert getattr(loader, "_iterator", None) is None


@pytest.mark.parametrize(
    ("target", "expected"),
    [(256, (32, 8)), (100, (25, 4)), (97, (25, 4)), (24, (24, 1)), (1, (1, 1))],
)
def test_accumulation_reaches_the_target(target, expected):
    found = find(limited(nn.Linear(4, 3), 40), 500, target=target)
    assert (found.batch_size, found.accumulation_steps) == expected


def test_a_target_that_fits_needs_no_accumulation(clock):
    assert find(saturating(clock, 32), 500, target=64).accumulation_steps == 1


@pytest.mark.parametrize("count", [64, 70, 83])
def test_the_printed_loop_matches_large_batches(count):
    model = nn.Linear(4, 3)
    large = copy.deepcopy(model)
    found = find(limited(model, 10), target=32)
    assert (found.batch_size, found.accumulation_steps) == (8, 4)
    code = textwrap.dedent("\n".join(repr(found).splitlines()[-6:-1]))
    names = {"found": found, "model": model, "loss_fn": cross_entropy}
    names["optimizer"] = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    optimizer = torch.optim.SGD(large.parameters(), 0.5, momentum=0.9)
    for _ in range(2):
        exec(code, {**names, "train_dl": DataLoader(data(count), found.batch_size)})
        for x, y in DataLoader(data(count), 32):
            cross_entropy(large(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), large.state_dict())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_or_learner": print}, "nn.Module or a Learner"),
        ({"model_or_learner": net().requires_grad_(False)}, "no weights to train"),
        ({"loader": None}, "loader is missing"),
        ({"loader": data()}, "loader of batches"),
        ({"loader": []}, "no batches"),
        ({"loader": iter([1])}, "iterator"),
        ({"loader": ["text"]}, "cannot be counted"),
        ({"loss_fn": None}, "Pass a loss_fn"),
        ({"loss_fn": "mse"}, "Pass a function"),
        ({"target": 0}, "positive integer"),
        ({"target": 2.5}, "positive integer"),
    ],
)
def test_bad_input_is_refused(changes, words):
    good = {"model_or_learner": net(), "loader": DataLoader(data(), 8), "loss_fn": cross_entropy}
    with pytest.raises(nbgpu.NbgpuError, match=words):
        nbgpu.find_batch_size(**{**good, **changes})

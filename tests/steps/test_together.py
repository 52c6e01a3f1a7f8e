import math
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import nbgpu
from nbgpu._batches import same
from nbgpu._errors import NbgpuWarning
from nbgpu._items.rng import Generators
from tests.feed.helpers import seed
from tests.steps.helpers import data, net

DROPOUTS = {"none": 0.0, "some": 0.2, "much": 0.5, "wide": 0.5}


def contender(name):
    """A model, and a step that draws from all three generators and edits its batch."""
    torch.manual_seed(len(name))
    model = net(dropout=DROPOUTS[name], width=32 if name == "wide" else 8)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(batch):
        x, y = batch
        x *= 1 + random.random() + np.random.rand()
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return model, step


@pytest.mark.parametrize(
    ("make", "epochs"),
    [
        (lambda: DataLoader(data(), 16), 3),
        (lambda: DataLoader(data(), 16, num_workers=1), 2),
        (lambda: DataLoader(data(), 16, shuffle=True), 1),
        (lambda: DataLoader(data(), 16, True, generator=torch.Generator().manual_seed(1)), 3),
        (lambda: nbgpu.preload(DataLoader(data(), 16), device="cpu"), 2),
    ],
    ids=["in order", "worker", "shuffled", "own generator", "preloaded"],
)
def test_each_model_ends_as_in_a_plain_loop_of_its_own(make, epochs):
    built = {name: contender(name) for name in DROPOUTS}
    loader = make()
    seed(7)
    histories = nbgpu.train_together({n: s for n, (_, s) in built.items()}, loader, epochs=epochs)
    for name, (together, _) in built.items():
        (alone, step), loader = contender(name), make()
        seed(7)
        assert histories[name] == [step(b).item() for _ in range(epochs) for b in loader]
        assert same(together.state_dict(), alone.state_dict())


def test_a_sweep_needs_no_seed_but_the_one_before_each_model():
    loader = DataLoader(data(), 16)
    seed(0)
    built = [contender("much") for _ in range(3)]
    for _ in range(2):  # one epoch to a call, as when validating in between
        nbgpu.train_together(dict(enumerate(step for _, step in built)), loader)
    seed(0)
    alone, step = contender("much")
    for _ in range(2):
        for batch in loader:
            step(batch)
    assert all(same(model.state_dict(), alone.state_dict()) for model, _ in built)


def test_the_batches_do_not_depend_on_the_company():
    def watched(others):
        seed(0)
        steps = {**others, "look": lambda batch: batch[0][0, 0]}
        return nbgpu.train_together(steps, DataLoader(data(), 16, shuffle=True), epochs=3)["look"]

    alone = watched({})
    assert alone == watched({"other": contender("much")[1]})
    assert alone[:5] != alone[5:10]


def test_a_second_call_draws_afresh():
    steps = {"still": lambda _: 0, "noisy": lambda _: torch.rand(()) + np.random.rand()}
    first, second = (nbgpu.train_together(steps, [1, 2, 3])["noisy"] for _ in range(2))
    assert len({*first, *second}) == 6


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return sum(torch.rand(()) for _ in range(50))


@pytest.mark.filterwarnings("ignore:This loader and the training loop")
def test_a_background_thread_keeps_its_draws_apart_from_the_models():
    steps = {
        "look": lambda batch: batch[0],
        "draw": lambda _: sum(torch.rand(20_000).mean() for _ in range(20)),
    }
    loader = DataLoader(Noisy(torch.zeros(120)), 4)
    seed(0)
    expected = nbgpu.train_together(steps, loader)
    seed(0)
    assert nbgpu.train_together(steps, nbgpu.prefetch(loader, device="cpu")) == expected


def test_edits_to_a_batch_reach_nobody_else():
    class Tagged(torch.Tensor):
        pass

    def make():
        return {"x": torch.ones(2).as_subclass(Tagged), "a": [np.ones(2)], "names": ["p", "q"]}

    def vandal(batch):
        intact = same(batch, make())
        batch["x"].zero_(), batch["a"][0].fill(5), batch["names"].clear(), batch.pop("x")
        return intact

    batches = [make()]
    histories = nbgpu.train_together({"a": vandal, "b": vandal}, batches, epochs=2)
    assert histories == {"a": [1, 1], "b": [1, 1]}
    assert same(batches, [make()])


def test_failures_stop_only_their_own_model():
    steps = {
        "nan": lambda i: torch.tensor(math.nan if i > 1 else 1.0),
        "raises": lambda i: 1 / (3 - i),
        "silent": lambda i: None,
        "recovers": lambda i: math.inf if i < 3 else 1.0,
        "fine": float,
    }
    with pytest.warns(NbgpuWarning) as caught:
        histories = nbgpu.train_together(steps, range(20), epochs=2)
    assert [len(losses) for losses in histories.values()] == [12, 3, 0, 40, 40]
    assert {warning.filename for warning in caught} == {__file__}
    assert "1 / (3 - i)" in str(caught[1].message)
    rows = repr(histories).splitlines()
    assert "diverged" in rows[1]
    assert "ZeroDivisionError" in rows[2]
    assert "Return its loss" in rows[3]
    assert rows[5].split() == ["fine", "40", "0", "19"]


def test_an_error_in_every_step_is_raised():
    with pytest.warns(NbgpuWarning), pytest.raises(ZeroDivisionError):
        nbgpu.train_together({"a": lambda i: 1 / i, "b": lambda i: 2 / i}, [0])


def test_loading_ends_when_no_model_is_left():
    batches = iter(range(100))
    with pytest.warns(NbgpuWarning, match="diverged"):
        nbgpu.train_together({"a": lambda _: math.nan}, batches)
    assert next(batches) == 11


def test_an_interrupt_leaves_no_worker():
    def step(_):
        raise KeyboardInterrupt

    before = multiprocessing.active_children()
    with pytest.raises(KeyboardInterrupt) as kept:
        nbgpu.train_together({"a": step, "b": step}, DataLoader(data(), 4, num_workers=1))
    assert kept.traceback
    assert set(multiprocessing.active_children()) <= set(before)


def test_steps_that_draw_nothing_leave_the_streams_alone():
    before = Generators([]).mark()
    nbgpu.train_together({"a": float}, [1, 2])
    assert Generators([]).mark() == before


def test_a_distributed_sampler_moves_on_from_its_epoch():
    sampler = DistributedSampler(range(8), num_replicas=2, rank=0)
    sampler.set_epoch(5)
    steps = {"epoch": lambda _: sampler.epoch}
    histories = nbgpu.train_together(steps, DataLoader(range(8), 4, sampler=sampler), epochs=3)
    assert histories["epoch"] == [5, 6, 7]


def test_a_watch_counts_each_batch_once():
    with nbgpu.watch(show=False) as run:
        nbgpu.train_together({n: contender(n)[1] for n in DROPOUTS}, DataLoader(data(), 10))
    assert (run.steps, run.samples) == (7, 70)


@pytest.mark.parametrize(
    ("steps", "loader", "epochs", "words"),
    [
        ({}, [1], 1, "no models"),
        ([float], [1], 1, "is a list. Pass a dict"),
        ({"a": 3}, [1], 1, "cannot be called"),
        ({"a": float}, [1], 0, "positive integer"),
        ({"a": float}, [1], 1.5, "positive integer"),
        ({"a": float}, iter([1]), 2, "iterator"),
        ({"a": float}, [], 1, "no batches"),
        ({"a": float}, data(), 1, "loader of batches"),
    ],
)
def test_bad_input_is_refused(steps, loader, epochs, words):
    with pytest.raises(nbgpu.NbgpuError, match=words):
        nbgpu.train_together(steps, loader, epochs=epochs)

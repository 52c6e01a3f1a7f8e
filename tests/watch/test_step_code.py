"""What a watch reads of the step from the loop. This file counts as the user's code."""

import ast
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nbgpu._explain.step_advice import tuning
from nbgpu._user_code.loss import written_loss
from tests.watch.parts import backward, loader_of, recorded

pytestmark = pytest.mark.usefixtures("monitor_never_breaks")


class Net(nn.Linear):
    def forward(self, x, labels=None):
        output = super().forward(x)
        return output if labels is None else SimpleNamespace(loss=F.cross_entropy(output, labels))


def offer_for(loop):
    net, criterion, train_dl = Net(4, 2), nn.CrossEntropyLoss(), loader_of()
    opt = torch.optim.SGD(net.parameters(), 0.1)
    with recorded() as result:
        loop(net, train_dl, criterion, opt)
    return tuning(result[0])


def plain(m, dl, c, o):
    for x, y in dl:
        loss = c(m(x), y)
        o.zero_grad()
        loss.backward()
        o.step()


def in_a_helper(m, dl, c, o):
    def one_step(batch):
        F.cross_entropy(m(batch[0]), batch[1]).backward()
        o.step()

    for step, batch in enumerate(dl):  # noqa: B007
        one_step(batch)


def returns_its_loss(m, dl, c, o):
    scaler = torch.amp.GradScaler(enabled=False)
    for batch in ({"x": x, "labels": y} for x, y in dl):
        batch = {key: value.to("cpu") for key, value in batch.items()}
        loss = m(**batch).loss
        if m.training:
            scaler.scale(loss).backward()
            scaler.step(o)


def moves_and_clips(m, dl, c, o):
    for _, batch in enumerate(dl):
        x, y = batch[0].to("cpu"), batch[1].to("cpu")
        output = m(x)
        F.cross_entropy(output, y).backward()
        nn.utils.clip_grad_norm_(m.parameters(), max_norm=0.5)
        o.step()


def scales_its_input(m, dl, c, o):
    for x, y in dl:
        x = x.to("cpu") / 255
        loss = m(x, labels=y).loss
        loss.backward()
        o.step()


def changes_its_target(m, dl, c, o):
    for x, y in dl:
        y = y * 0
        c(m(x), y).backward()
        o.step()


def adds_a_penalty(m, dl, c, o):
    for x, y in dl:
        loss = c(m(x), y)
        loss += m.weight.abs().sum()
        loss.backward()
        o.step()


@pytest.mark.parametrize(
    ("loop", "call"),
    [
        (plain, " step = nbgpu.tune_step(net, train_dl, criterion, optimizer=opt)"),
        (in_a_helper, "fast_step = nbgpu.tune_step(net, train_dl, lambda model, batch: ..., "),
        (returns_its_loss, "nbgpu.tune_step(net, train_dl, optimizer=opt)"),
        (moves_and_clips, "(net, train_dl, F.cross_entropy, optimizer=opt, max_grad_norm=0.5)"),
        (adds_a_penalty, "(net, train_dl, lambda model, batch: ..., optimizer=opt)"),
        (scales_its_input, "lambda model, batch: ..."),
        (changes_its_target, "lambda model, batch: ..."),
    ],
)
def test_the_offer_has_the_users_outermost_names(loop, call):
    assert call in offer_for(loop)


USUAL = "c(m(batch[0]), batch[1])"


@pytest.mark.parametrize(
    ("body", "is_usual"),
    [
        ("x = x.to(d, non_blocking=True); y = y.cuda(); out = m(x); loss = c(out, y)", True),
        ("x, y = (t.to(d) for t in both); total += 1; loss = c(m(x), y)", True),
        ("ce = c(m(x), y); loss = ce + 0.1 * l1", False),
        ("loss = (c(m(x), y) * w).mean()", False),
        ("loss = c(m(x), x)", False),
        ("x, idx, y = both; loss = c(m(x), y)", False),
        ("loss = c(m(x.to(d, dtype=torch.float)), y)", False),
        ("x.div_(255); loss = c(m(x), y)", False),
        ("x[:, 0] = 0; loss = c(m(x), y)", False),
        ("x /= 255; loss = c(m(x), y)", False),
        ("if mixup: x = mix(x)\n loss = c(m(x), y)", False),
    ],
)
def test_the_loss_is_followed_back_to_the_batch(body, is_usual):
    loop = ast.parse(f"for both in dl:\n x, y = both\n {body}\n loss.backward()").body[0]
    assert (written_loss(loop, {}) == USUAL) == is_usual


def accumulates(m, dl, c, o):
    for number, (x, y) in enumerate(dl):
        c(m(x), y).backward()
        if number % 2:
            o.step()


def clips_values(m, dl, c, o):
    for x, y in dl:
        c(m(x), y).backward()
        nn.utils.clip_grad_value_(m.parameters(), 1)
        o.step()


def has_a_teacher(m, dl, c, o):
    teacher = Net(4, 2)
    for x, _ in dl:
        c(m(x), teacher(x).softmax(1)).backward()
        o.step()


def has_two_optimizers(m, dl, c, o):
    other = torch.optim.SGD([m.bias], 0.1)
    for x, y in dl:
        c(m(x), y).backward()
        o.step()
        other.step()


def only_scores(m, dl, c, o):
    for x, y in dl:
        loss = c(m(x), y)
        if not m.training:
            loss.backward()
            o.step()


def is_distributed(m, dl, c, o):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        plain(nn.parallel.DistributedDataParallel(m), dl, c, o)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "loop",
    [accumulates, clips_values, has_a_teacher, has_two_optimizers, only_scores, is_distributed],
)
def test_a_loop_that_a_tuned_step_cannot_stand_in_for_gets_no_offer(loop):
    assert offer_for(loop) is None


@pytest.mark.parametrize("accumulation", [False, True])
def test_a_learner_is_offered_its_own_form(accumulation):
    from fastai.basics import DataLoaders, Learner
    from fastai.callback.training import GradientAccumulation

    callbacks = [GradientAccumulation(16)] * accumulation
    digits = Learner(
        DataLoaders(loader_of(), loader_of()), Net(4, 2), F.cross_entropy, cbs=callbacks
    )
    with recorded() as result, digits.no_bar(), digits.no_logging():
        digits.fit(1)
    assert result[0].step.precision == "float32"
    assert ("nbgpu.tune_step(digits)" in (tuning(result[0]) or "")) != accumulation


def test_the_weights_of_a_model_that_only_predicts_are_seen():
    net = Net(4, 2).to(torch.bfloat16)
    with recorded() as result, torch.inference_mode():
        for x, _ in loader_of():
            net(x.to(net.weight.dtype))
    step = result[0].step
    assert (step.precision, step.source.partition(" = ")[0]) == ("bfloat16", "net")


def test_only_a_passes_first_steps_pay_for_the_hook_on_autocast():
    original = torch.autocast.__enter__
    with recorded():
        hooked = [backward() or torch.autocast.__enter__ is not original for _ in loader_of(80)]
    assert hooked == [True] * 4 + [False] * 6


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_autocast_can_still_be_scripted():
    def square(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    with recorded():
        assert torch.jit.script(square)(torch.ones(2, 2)).sum() == 8

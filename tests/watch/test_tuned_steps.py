"""Steps whose backward pass, and perhaps whose update, torch's hooks do not see."""

import itertools
from contextlib import suppress

import pytest
import torch

from nbgpu import _marks
from nbgpu._one_off import one_off
from nbgpu._record.recorder import TrialOver
from tests.watch.parts import Clock, backward, loader_of, recorded

KINDS = ["whole graph", "eager update", "no optimizer", "eager", "some eager"]


def stand_in(kind, clock):
    """A tuned step that takes a second, and the list that counts its calls."""
    optimizer, calls = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1), []

    def step():
        calls.append(None)
        clock.sleep(1)
        replayed = kind != "eager" and not (kind == "some eager" and len(calls) % 3 == 0)
        if not replayed:
            backward()
        if kind not in ("whole graph", "no optimizer"):
            optimizer.step()
        _marks.tuned_step_ran(("fused",), replayed, optimizer if kind == "whole graph" else None)

    return step, calls


@pytest.mark.parametrize("kind", KINDS)
def test_their_passes_are_training_and_the_others_validation(kind):
    step, _ = stand_in(kind, clock := Clock())
    train_dl, valid_dl = loader_of(160), loader_of(40)
    with recorded(clock=clock) as result:
        for _ in range(2):
            for _ in train_dl:
                step()
            for _ in valid_dl:
                clock.sleep(0.5)
    (run,) = result
    assert (run.training.batches, run.training.step, run.validation.batches) == (40, 40, 10)
    assert (len(run.loaders), run.saw_backward, run.step.tuned) == (2, True, ["fused"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_loop_with_no_loader_counts_them_and_ends_after_a_whole_one(kind):
    step, calls = stand_in(kind, clock := Clock())
    with recorded(clock=clock, limit=29.5) as result, suppress(TrialOver):
        for _ in itertools.repeat(None, 100):
            step()
    (run,) = result
    assert len(calls) == 30
    assert (run.is_loaderless, run.step.tuned) == (True, ["fused"])
    assert run.training.batches == 30


def test_the_steps_that_are_measured_while_tuning_do_not_count():
    step, _ = stand_in("whole graph", clock := Clock())
    with recorded(clock=clock) as result, one_off():
        for _ in range(20):
            step()
    assert (result[0].loaders, result[0].saw_backward) == ([], False)

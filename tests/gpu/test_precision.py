"""The precision that steps run in, and replayed steps. This file counts as the user's code."""

import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

import nbgpu
from nbgpu import _marks
from nbgpu._explain.costs import Costs
from nbgpu._explain.precision_rules import emulated_bf16
from nbgpu._record.lines import stages
from nbgpu._record.lines.places import locate
from nbgpu._user_code.source import capture
from tests.gpu.test_loaderless import graphed_step
from tests.watch.parts import loader_of

pytestmark = pytest.mark.gpu


def emulation_in(run):
    (finding,) = emulated_bf16(Costs(run._read()))
    return finding


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_a_loops_autocast_is_seen_and_that_of_its_validation_is_not(simulated, dtype):
    model = nn.Linear(4, 2).cuda()
    with nbgpu.watch(show=False) as run:
        for x, y in loader_of():
            with torch.autocast("cuda", dtype, enabled=bool(dtype)):
                loss = F.cross_entropy(model(x.cuda()), y.cuda())
            loss.backward()
        for x, _ in loader_of(16):
            with torch.autocast("cuda"), torch.no_grad():
                model(x.cuda())
    assert f"torch.{run._read().step.precision}" == str(dtype or torch.float32)
    if dtype == torch.bfloat16:
        assert emulation_in(run).source.startswith('with torch.autocast("cuda", dtype,')


def test_autocast_is_seen_in_a_loop_that_outlives_its_loader():
    weight = torch.ones(1, requires_grad=True)
    with nbgpu.watch(show=False) as run:
        for _ in itertools.islice(itertools.cycle(loader_of()), 200):
            with torch.autocast("cuda"):
                loss = weight.sum()
            loss.backward()
    assert (run._read().is_loaderless, run._read().step.autocast) == (True, "float16")


def test_a_learners_bfloat16_is_found_on_its_line(simulated):
    import fastai.callback.fp16  # noqa: F401
    from fastai.basics import DataLoaders, Learner

    loaders = DataLoaders(nbgpu.preload(loader_of()), nbgpu.preload(loader_of(8)))
    digits = Learner(loaders, nn.Linear(4, 2).cuda(), F.cross_entropy).to_bf16()
    with nbgpu.watch(show=False) as run, digits.no_bar(), digits.no_logging():
        digits.fit(1)
    finding = emulation_in(run)
    assert finding.source.startswith("digits = Learner(")
    assert "digits.to_fp16()" in finding.advice


def test_a_compiled_autocast_is_not_compiled_again():
    torch.compiler.reset()
    counter, weight = CompileCounter(), torch.ones(4, 4)

    @torch.compile(backend=counter)
    def forward(x):
        with torch.autocast("cuda"):
            x = x @ weight
            torch._dynamo.graph_break()
            return x @ weight

    forward(weight)
    with nbgpu.watch(show=False) as run, torch.compiler.set_stance("fail_on_recompile"):
        for _ in DataLoader(range(4)):
            forward(weight)
    forward(weight)
    assert (counter.frame_count, run._read().step.autocast) == (2, "float16")


def test_replayed_steps_are_training_and_their_time_is_the_models():
    graph, _model = graphed_step()

    def train_on_batch():  # a name that is otherwise taken for making batches
        graph.replay()
        _marks.tuned_step_ran(("cuda_graphs",), True, None)

    with nbgpu.watch(show=False) as run:
        for _ in loader_of(32):
            train_on_batch()
        for _ in loader_of(80):
            pass
    assert (run.steps, run._read().validation.batches) == (4, 10)
    stacks = []
    sys.setprofile(lambda frame, event, _: event == "c_call" and stacks.append(capture(frame)))
    try:
        train_on_batch()
    finally:
        sys.setprofile(None)
    place = locate(next(stack for stack in stacks if stack[0][0].co_name == "replay"))
    assert (place.stage, place.callers) == (stages.MODEL, ())

import copy

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.training import GradientClip
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from torch import nn

import nbgpu
from nbgpu._batches import same
from tests.feed.helpers import seed
from tests.steps.helpers import data, limited, net


def learner(model, bs=16, count=70, shuffle=False, **options):
    items = list(data(count))
    loaders = (TfmdDL(items, bs, shuffle=s, num_workers=0) for s in (shuffle, False))
    learn = Learner(DataLoaders(*loaders, device="cpu"), model, CrossEntropyLossFlat(), **options)
    learn.create_mbar, learn.logger = False, lambda _: None
    return learn


@pytest.mark.parametrize("fix", [lambda dls: dls, nbgpu.preload, nbgpu.prefetch])
def test_training_goes_on_as_if_nothing_was_measured(fix):
    def trained(measure):
        seed(0)
        learn = learner(net(), shuffle=True)
        learn.dls = fix(learn.dls)
        learn.fit(1)
        if measure:
            assert nbgpu.find_batch_size(learn).batch_size == 64
        learn.fit(1)
        return learn.model.state_dict()

    assert same(trained(True), trained(False))


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_callbacks_run_only_if_the_loss_needs_them():
    class Pair(nn.Linear):
        def forward(self, x):
            return super().forward(x), None

    class First(Callback):
        def after_pred(self):
            calls.append(len(self.pred[0]))
            self.learn.pred = self.pred[0]

    calls = []
    nbgpu.find_batch_size(learner(net(), cbs=[First, MixedPrecision]))
    assert not calls
    learn = learner(Pair(4, 3), cbs=First)
    assert nbgpu.find_batch_size(learn).batch_size in calls
    assert learn.opt is None
    assert not hasattr(learn, "pred")


@pytest.mark.parametrize("count", [64, 70, 83])
def test_accumulation_matches_large_batches(count):
    model = nn.Linear(4, 3)
    options = {"count": count, "opt_func": SGD, "lr": 0.5}
    large = learner(copy.deepcopy(model), 32, cbs=GradientClip(0.2), **options)
    small = learner(model, cbs=GradientClip(0.2), **options)
    found = nbgpu.find_batch_size(learner(limited(nn.Linear(4, 3), 10)), target=32)
    assert (found.batch_size, found.accumulation_steps) == (8, 4)
    assert "found.callback()" in repr(found)
    small.dls.train.bs = found.batch_size
    small.fit(2, cbs=found.callback())
    large.fit(2)
    torch.testing.assert_close(model.state_dict(), large.model.state_dict())


def test_train_together_takes_the_training_loader():
    histories = nbgpu.train_together({"rows": lambda b: len(b[0])}, learner(net()).dls)
    assert histories["rows"] == [16, 16, 16, 16, 6]

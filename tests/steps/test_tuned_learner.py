import copy
import pickle
import textwrap

import pytest
import torch
from fastai import basics as fastai
from fastai.callback import schedule, training  # noqa: F401  (the first adds fit_one_cycle)
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import nbgpu
from nbgpu._batches import same
from tests.steps.helpers import Reader, convnet, images, only, texts


def halves(model):
    weights = list(model.parameters())
    return [weights[:1], weights[1:]]


def learner(model, dataset, device="cpu", **options):
    loaders = DataLoader(dataset, 12, shuffle=True), DataLoader(dataset, 12)
    dls = fastai.DataLoaders(*loaders, device=torch.device(device))
    return fastai.Learner(
        dls, copy.deepcopy(model), nn.CrossEntropyLoss(), splitter=halves, **options
    )


def fitted(learn, epochs=2):
    """Frozen and then whole, at rates that differ by layer and follow a schedule."""
    torch.manual_seed(1)
    with learn.no_logging(), learn.no_bar():
        learn.freeze()
        learn.fit_one_cycle(epochs, 0.01)
        learn.unfreeze()
        learn.fit_one_cycle(epochs, slice(1e-3, 1e-2), wd=0.1)
    return learn.model.state_dict(), torch.tensor(learn.recorder.values)


@pytest.mark.parametrize(
    ("make", "dataset", "options"),
    [
        (lambda: convnet(0.3), images, ("foreach", "channels_last")),
        (Reader, texts, ("trim_padding", "foreach")),
    ],
)
@pytest.mark.parametrize("accumulates", [False, True])
def test_a_tuned_learner_trains_as_a_plain_one(make, dataset, options, accumulates):
    def callbacks():
        return [training.GradientAccumulation(24), training.GradientClip(0.5)] * accumulates

    model = make()
    plain, tuned = (learner(model, dataset(), cbs=callbacks()) for _ in range(2))
    assert nbgpu.tune_step(tuned, force=only(*options)) is tuned
    assert tuned.tuned_step.options == options
    assert tuned.opt is None
    assert same(tuned.model.state_dict(), model.state_dict())
    assert_close(fitted(tuned), fitted(plain))
    assert_close(tuned.opt.state_dict()["state"], plain.opt.state_dict()["state"])


def test_the_options_are_in_use_in_training_only(monkeypatch):
    learn, widths = learner(Reader(), texts()), {True: set(), False: set()}
    nbgpu.tune_step(learn, force=only("trim_padding", "foreach"))
    monkeypatch.setattr(fastai.Optimizer, "step", lambda _: pytest.fail("fastai's own loop ran"))
    learn.model.register_forward_pre_hook(lambda m, x: widths[m.training].add(x[0].shape[1]))
    fitted(learn, epochs=1)
    assert max(widths[True]) == 12
    assert widths[False] == {32}


def test_its_printed_code_does_the_same(capsys):
    model = Reader()
    tuned, by_hand = learner(model, texts()), learner(model, texts())
    nbgpu.tune_step(tuned, force=only("trim_padding", "foreach"))
    code = capsys.readouterr().out.partition("you would write:")[2]
    exec(textwrap.dedent(code), {**vars(fastai), "learn": by_hand})
    assert isinstance(by_hand.trim_padding, fastai.Callback)
    assert_close(fitted(by_hand), fitted(tuned))


def test_trials_run_no_callback_and_leave_the_optimizer_alone():
    events = []
    learn = learner(convnet(0.3), images())
    fitted(learn, epochs=1)
    learn.add_cb(fastai.Callback(before_batch=events.append, before_fit=events.append))
    before = copy.deepcopy([learn.model.state_dict(), learn.opt.state_dict()["state"]])
    nbgpu.tune_step(learn, force=only("foreach"))
    assert same([learn.model.state_dict(), learn.opt.state_dict()["state"]], before)
    assert events == []


def test_callbacks_that_the_loss_needs_are_run():
    class Paired(nn.Sequential):
        def forward(self, x):
            return super().forward(x), x

    class First(fastai.Callback):
        def after_pred(self):
            self.learn.pred = self.pred[0]

    learn = learner(Paired(*convnet()), images(), cbs=First())
    assert nbgpu.tune_step(learn, force=only("foreach")).tuned_step.options == ("foreach",)


def test_tuning_again_replaces_the_callback_and_an_export_needs_no_nbgpu(tmp_path):
    learn = learner(convnet(), images(), path=tmp_path)
    callbacks = len(learn.cbs)
    for _ in range(2):
        nbgpu.tune_step(learn, force=only("foreach"))
    assert len(learn.cbs) == callbacks + 1
    learn.dls = fastai.DataLoaders.from_dsets(*[fastai.Datasets(range(4))] * 2, bs=2)
    learn.export(pickle_module=pickle)
    assert b"nbgpu" not in (tmp_path / "export.pkl").read_bytes()


def test_other_optimizers_keep_their_own_step(capsys):
    learn = learner(convnet(), images(), opt_func=fastai.RAdam)
    assert nbgpu.tune_step(learn, force=only("foreach")).tuned_step.options == ()
    assert "only for fastai's default Adam" in capsys.readouterr().out
    with pytest.raises(nbgpu.NbgpuError, match="its own optimizer"):
        nbgpu.tune_step(learn, optimizer=torch.optim.Adam(learn.model.parameters()))

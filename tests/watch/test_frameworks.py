import time
from functools import partial

import pytest
import torch
from fastai.callback.schedule import fine_tune, lr_find  # noqa: F401  # they patch Learner
from fastai.data.all import CategoryBlock, DataBlock, IndexSplitter, TransformBlock
from fastai.learner import Callback, CancelFitException, Learner, load_learner

import nbgpu
from nbgpu._record.recorder import Recorder
from nbgpu._user_code.loops import running_loops
from tests.watch.parts import Clock, Rows, loader_of


def features(number):
    time.sleep(0.001)
    return torch.full((4,), number % 2 * 1.0)


def parity(number):
    return number % 2


def learner(tmp_path, *callbacks, workers=0, show=False, batch_tfms=None):
    block = DataBlock(
        (TransformBlock(features), CategoryBlock),
        get_y=parity,
        splitter=IndexSplitter(range(20)),
        batch_tfms=batch_tfms,
    )
    dls = block.dataloaders(list(range(120)), bs=10, num_workers=workers)
    monitor = nbgpu.GpuMonitorCallback(show=show)
    return Learner(dls, torch.nn.Linear(4, 2), cbs=[monitor, *callbacks], path=tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
def test_fastai_wait_is_exact_and_includes_batch_transforms(tmp_path, workers, monkeypatch):
    clock = Clock()
    monkeypatch.setattr("nbgpu._run.watching.Recorder", partial(Recorder, clock=clock))

    def slow_transform(batch):
        clock.sleep(2)
        return batch

    slow_step = Callback(after_batch=lambda _: clock.sleep(3))
    learn = learner(tmp_path, slow_step, workers=workers, batch_tfms=slow_transform)
    learn.fit(2)
    run = learn.gpu_monitor.last_run
    assert (run.steps, run.samples) == (20, 200)
    # The transform is called for the inputs and for the labels of 24 batches.
    assert (run.seconds, run.data_wait) == pytest.approx((24 * (4 + 3), 4 / 7))
    assert [span.validation for span in run._read().spans] == [False, True] * 2


@pytest.mark.filterwarnings("ignore:load_learner")
def test_the_callback_through_a_learners_life(tmp_path):
    learn, remove_cbs = learner(tmp_path), Learner.remove_cbs
    learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    assert learn.gpu_monitor.last_run is None
    learn.fine_tune(2)
    assert [run.steps for run in nbgpu.runs] == [10, 20]
    last = learn.gpu_monitor.last_run
    learn.get_preds()
    learn.validate()
    prediction = learn.predict(3)[0]
    learn.export("model.pkl")
    assert learn.gpu_monitor.last_run is last is nbgpu.runs[-1]
    assert len(nbgpu.runs) == 2

    loaded = load_learner(tmp_path / "model.pkl")
    assert loaded.predict(3)[0] == prediction
    assert loaded.gpu_monitor.last_run is None
    loaded.dls = learn.dls
    loaded.fit(1)
    assert loaded.gpu_monitor.last_run.steps == 10
    assert Learner.remove_cbs is remove_cbs


@pytest.mark.parametrize("event", ["before_fit", "after_step", "after_epoch", "after_fit"])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_callback_cleans_up_whatever_fails(tmp_path, event, error):
    def fail(_):
        raise error("mine")

    learn, remove_cbs = learner(tmp_path), Learner.remove_cbs
    with pytest.raises(error, match="mine"):
        learn.fit(2, cbs=Callback(**{event: fail}))
    assert Learner.remove_cbs is remove_cbs
    steps = {"before_fit": [], "after_step": [1], "after_epoch": [10], "after_fit": [20]}[event]
    assert [run.steps for run in nbgpu.runs] == steps
    learn.fit(1)
    assert learn.gpu_monitor.last_run.steps == 10


def test_early_stopping_and_predictions_within_a_fit(tmp_path):
    def predict_then_stop(callback):
        if callback.training is False and not callback.learn.lock.locked():
            callback.learn.get_preds(inner=True)
            raise CancelFitException

    learn = learner(tmp_path, Callback(after_epoch=predict_then_stop))
    learn.fit(5)
    assert learn.gpu_monitor.last_run.steps == 10
    assert learn.gpu_monitor.last_run._read().outcome == "finished"


def test_the_callback_inside_a_watch_draws_nothing_more(tmp_path, capsys):
    learn = learner(tmp_path, show=True)
    with nbgpu.watch() as run:
        learn.fit(1)
    assert capsys.readouterr().out.count("(10 steps in") == 1  # live lines have no bracket
    assert nbgpu.runs == [run]
    assert run.steps == learn.gpu_monitor.last_run.steps == 10


def test_fastais_fix_reaches_a_learner_that_already_exists(tmp_path):
    learn = learner(tmp_path)
    learn.fit(5)
    assert learn.gpu_monitor.last_run.findings[0].source == "time.sleep(0.001)"
    assert "learn.dls = nbgpu.preload(learn.dls)" in learn.gpu_monitor.last_run.findings[0].fix


@pytest.mark.filterwarnings("ignore")
@pytest.mark.filterwarnings("ignore:load_learner")
def test_the_callback_logs_counts_fastais_epochs_and_exports_without_its_logger(tmp_path):
    rows, loops = [], []
    learn = learner(tmp_path).remove_cb(nbgpu.GpuMonitorCallback)
    learn.add_cb(nbgpu.GpuMonitorCallback(show=False, log=lambda row: rows.append(row)))
    learn.fit(2, cbs=Callback(after_batch=lambda _: loops.append(running_loops()[-1])))
    assert rows[-1]["steps"] == 20
    assert loops[-1][1:4] == ("epoch", 1, 2)
    learn.export("model.pkl")
    assert load_learner(tmp_path / "model.pkl").gpu_monitor._log is None


def test_lightning():
    import lightning

    loops = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 2)

        def training_step(self, batch, _):
            loops.append(running_loops())
            return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    with nbgpu.watch(show=False) as run:
        trainer.fit(Module(), loader_of(60, num_workers=1), loader_of(24))
    assert (run.steps, run.samples) == (16, 120)
    assert run._read().validation.batches == 2 + 2 * 3  # the sanity check, and two epochs
    code = run._read().step.code
    assert (code.owner, code.is_tunable) == ("lightning", False)
    assert [loop[1:4] for loop in loops[-1]] == [("epoch", 1, 2)]


@pytest.mark.filterwarnings("ignore")
def test_hugging_faces_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    loops = []

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x)
            loops.append(running_loops())
            return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    rows = [{"x": x, "labels": y} for x, y in Rows(60)]
    arguments = TrainingArguments(
        tmp_path,
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(Model(4, 2), arguments, train_dataset=rows, eval_dataset=rows[:24])
    with nbgpu.watch(show=False) as run:
        trainer.train()
    assert (run.steps, run.samples) == (16, 120)
    assert run._read().validation.samples >= 48
    code = run._read().step.code
    assert (code.owner, code.weights, code.is_tunable) == ("transformers", "float32", False)
    assert loops[-1][0][1:4] == ("epoch", 1, 2)

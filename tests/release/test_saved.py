"""The release's saved runs, exported learners and saved models open, and give the same figures."""

import importlib
import pickle

import pytest
import torch
from fastai.learner import load_learner

import nbgpu
from tests.feed.helpers import assert_same
from tests.release import FIXTURES, loading, need_the_same_bytecode, pickles, stored

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


def assert_output(name, output):
    expected = torch.tensor(stored("outputs.json")[name])
    torch.testing.assert_close(output.as_subclass(torch.Tensor), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_run_keeps_its_figures_and_its_verdict(name, tmp_path):
    run = nbgpu.load_run(FIXTURES / f"run-{name}.json")
    figures = stored("summaries.json")[name]
    assert {figure: run.summary()[figure] for figure in figures} == pytest.approx(figures)
    findings = stored(f"run-{name}.json")["findings"]
    assert [(f.cause, f.fix) for f in run.findings] == [(f["cause"], f["fix"]) for f in findings]
    assert findings[0]["fix"] in repr(run)
    assert findings[0]["message"] in run.save(tmp_path / "run.html").read_text()
    assert run.plot().data


def test_a_run_keeps_its_cards():
    used, idle = nbgpu.load_run(FIXTURES / "run-cuda.json").gpus
    assert (used.name, used.used, used.utilization, idle.used) == ("Tesla T4", True, 0.3, False)
    assert (used.throttled, used.throttle_reasons) == (0.5, ["power"])


def test_an_old_run_is_compared_with_a_new_one():
    with nbgpu.watch("today", show=False) as today:
        list(nbgpu.track(torch.zeros(3, 2)))
    table = repr(nbgpu.compare(nbgpu.load_run(FIXTURES / "run-cuda.json"), today))
    assert "cuda" in table
    assert "today" in table


def test_a_learner_with_the_callback_predicts_and_is_watched_again():
    learn = load_learner(FIXTURES / "learner-watched.pkl")
    assert_output("watched", learn.model(torch.ones(1, 4)))
    assert type(learn.gpu_monitor) is nbgpu.GpuMonitorCallback
    rows = learn.dls.test_dl(list(torch.eye(4)), with_labels=True)
    learn.dls.loaders = [rows, rows]
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    assert learn.gpu_monitor.last_run.samples == 4


def test_a_learner_on_loaded_data_predicts(tmp_path):
    need_the_same_bytecode()
    learn = load_learner(FIXTURES / "learner-loaded.pkl")
    pets = loading.write_folder(tmp_path)
    assert list(learn.dls.vocab) == ["cat", "dog"]
    assert_output("loaded", learn.predict(pets / "dog/3.png")[2])
    split = nbgpu.load(pets, device="cpu").train
    predictions, labels = learn.get_preds(dl=learn.dls.test_dl(split, with_labels=True))
    assert_output("loaded", predictions[3])
    assert labels.tolist() == [0, 0, 1, 1]


def test_a_model_with_log_mel_gives_the_same_output():
    model = torch.load(FIXTURES / "log-mel.pt", weights_only=False)
    assert type(model[0]) is nbgpu.audio.LogMel
    assert_output("log-mel", model(torch.arange(64.0)[None] ** 2 % 17 / 17))


@pytest.mark.parametrize("name", pickles.FIXED)
def test_a_pickled_dataset_or_loader_serves_the_same(name):
    pickled, served = torch.load(FIXTURES / "fixed.pt", weights_only=False)[name]
    opened = pickle.loads(pickled)
    assert_same(pickles.served(opened), served)
    assert_same(pickles.served(pickle.loads(pickle.dumps(opened))), served)


@pytest.mark.parametrize(
    "path",
    [
        "_feed.storage.compact:OnDevice",
        "_sources.deferring:Deferred",
        "_sources.pausing:InFunction",
        "_sources.pausing:InTransform",
        "_sources.pausing:Finished",
        "_sources.resumable:Pause",
        "_sources.pipelines:Call",
        "_errors:NbgpuWarning",
    ],
)
def test_a_path_that_was_stored_can_be_imported(path):
    module, _, name = path.partition(":")
    assert getattr(importlib.import_module(f"nbgpu.{module}"), name).__name__ == name

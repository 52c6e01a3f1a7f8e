"""The job that nbgpu was made for: fastai on a folder of Fashion-MNIST PNGs."""

import gc
import os

import pytest
import torch

import nbgpu
from benchmarks.common import write_fashion_pngs

pytestmark = pytest.mark.gpu
TRAINING_IMAGES = int(os.environ.get("NBGPU_TEST_IMAGES", 3000))  # of 60,000


@pytest.fixture
def folder(fashion_mnist, tmp_path):
    write_fashion_pngs(tmp_path, TRAINING_IMAGES)
    return tmp_path


def test_watch_verdict_speed_up_train_compare(folder):
    vision = pytest.importorskip("fastai.vision.all")

    def from_folder():
        vision.set_seed(0)
        return vision.ImageDataLoaders.from_folder(folder, img_cls=vision.PILImageBW, bs=128)

    def fit(dls):
        vision.set_seed(0)
        layers = torch.nn.Linear(784, 30), torch.nn.ReLU(), torch.nn.Linear(30, 10)
        model = torch.nn.Sequential(torch.nn.Flatten(), *layers)
        monitor = nbgpu.GpuMonitorCallback(show=False)
        learn = vision.Learner(dls, model, metrics=vision.accuracy, cbs=monitor)
        with learn.no_bar(), learn.no_logging():
            learn.fit(2, 3e-3)
        assert next(model.parameters()).is_cuda
        return monitor.last_run, learn.recorder.values[-1][-1]

    dls = from_folder()
    before, accuracy_before = fit(dls)
    print(before)
    assert before.findings[0].cause == "item_compute"
    assert "dls = nbgpu.preload(dls)" in before.findings[0].fix
    assert before.gpu_utilization < 0.2

    dls = from_folder()
    gc.collect()  # or the first learner's memory may be freed midway
    held = torch.cuda.memory_allocated()
    dls = nbgpu.speed_up(dls)
    assert torch.cuda.memory_allocated() - held >= 784 * (len(dls.train_ds) + len(dls.valid_ds))
    after, accuracy_after = fit(dls)
    assert accuracy_after == pytest.approx(accuracy_before, abs=0.002)
    assert accuracy_after > 0.6

    comparison = repr(nbgpu.compare(before, after))
    print(f"Accuracy {accuracy_before:.4f}, then {accuracy_after:.4f}\n{comparison}")
    assert [row.split()[:2] for row in comparison.splitlines()[-2:]] == [["run", "1"], ["run", "2"]]
    assert after.samples == before.samples

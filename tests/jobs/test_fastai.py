import pytest

from tests.jobs.helpers import value_of
from tests.kernel import kernel_with_nbgpu

pytest.importorskip("fastai")

CELL = """
import os; os.environ["CUDA_VISIBLE_DEVICES"] = ""
import nbgpu, torch
from fastai.basics import *
from fastai.callback.progress import *
from fastai.callback.schedule import *

rows = [(x, x.sum(0, keepdim=True)) for x in torch.rand(32, 2)]

def train(rate):
    dls = DataLoaders.from_dsets(rows[8:], rows[:8], bs=8, num_workers=2)
    learn = Learner(dls, nn.Linear(2, 1), loss_func=MSELossFlat())
    learn.fit_one_cycle(2, rate)
    return learn, [row[1] for row in learn.recorder.values]

[(learn, losses)] = nbgpu.map_gpus(train, [0.1])
"""


def test_a_learner_has_the_methods_that_the_notebooks_imports_added(tmp_path):
    with kernel_with_nbgpu(tmp_path) as kernel:
        lines = [line.split()[2:] for line in kernel.run(CELL).printed.splitlines()]
        assert ["epoch", "train_loss", "valid_loss", "time"] in lines
        losses = value_of(kernel, "losses")
        assert [line[2] for line in lines if line[:1] in (["0"], ["1"])] == [
            f"{loss:.6f}" for loss in losses
        ]
        assert len(losses) == 2
        assert value_of(kernel, "type(learn) is Learner")

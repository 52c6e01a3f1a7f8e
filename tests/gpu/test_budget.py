"""Every fix leaves the model the memory that it has been seen to need."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbgpu
from nbgpu._explain.keeping import gpu_budget
from nbgpu._stores.budget import budget_on
from tests.cache.helpers import row
from tests.feed.helpers import Items

pytestmark = pytest.mark.gpu
MB = 10**6
CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def small_card():
    """200 MB in one piece beyond what earlier tests have left, and no model seen yet."""
    torch.cuda.init()
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    gaps = [block["size"] for block in blocks if block["state"] == "inactive"]
    plugs = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in gaps]
    torch.cuda.reset_peak_memory_stats(CUDA)
    limit = torch.cuda.memory_reserved() + 200 * MB
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    budget_on(CUDA)  # it notices that the peak has been reset
    yield plugs
    torch.cuda.set_per_process_memory_fraction(1.0)


def step(megabytes):
    """Activations come and go, and torch keeps their blocks."""
    torch.empty(megabytes * MB, dtype=torch.uint8, device="cuda")


def loader_of(megabytes):
    return DataLoader(TensorDataset(torch.zeros(megabytes * 10, MB // 10, dtype=torch.uint8)), 2)


def test_preload_refuses_the_memory_of_the_models_activations_and_says_how_to_get_it():
    step(150)
    with pytest.raises(nbgpu.NbgpuError, match=r"16\d MB left for the model.*reset_peak_memory"):
        nbgpu.preload(loader_of(80))
    torch.cuda.reset_peak_memory_stats()
    assert nbgpu.preload(loader_of(80)).dataset.tensors[0].is_cuda


def test_load_refuses_it_too(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((80, 1000, 1000), np.uint8))
    step(150)
    with pytest.raises(nbgpu.NbgpuError, match="left for the model"):
        nbgpu.load(tmp_path / "x.npy")


@pytest.mark.parametrize(
    "fix",
    [
        lambda loader: nbgpu.cache(loader, gpu="auto"),
        lambda loader: nbgpu.cache(loader, gpu="1GB"),
        nbgpu.speed_up,
    ],
    ids=["auto", "too-much", "speed_up"],
)
def test_the_next_step_still_fits(fix, monkeypatch):
    monkeypatch.setattr("nbgpu._fixes.speed_up._TUNING_SECONDS", 0.1)
    step(150)
    batches = iter(fix(loader_of(80)))
    (x,) = next(batches)
    step(150)
    assert x.is_cuda


def test_the_cache_takes_what_is_spare():
    step(150)
    spare = budget_on(CUDA).room
    cached = nbgpu.cache(loader_of(80), gpu="auto")
    for _ in cached:
        pass
    assert 300 <= row(cached, "GPU")[1] == spare // (MB // 10)


def test_echos_buffer_shrinks_to_what_is_spare():
    def buffered():
        batches = iter(nbgpu.echo(loader_of(80), passes=2, device="cuda"))
        before = torch.cuda.memory_allocated()
        next(batches)
        return torch.cuda.memory_allocated() - before

    assert buffered() > 5 * MB
    torch.cuda.empty_cache()
    step(198)
    assert buffered() < 3 * MB


@pytest.mark.parametrize("fix", [nbgpu.preload, lambda loader: nbgpu.cache(loader, gpu="auto")])
def test_the_last_folds_data_is_not_taken_for_the_model(fix):
    fold = fix(loader_of(120))
    step(30)
    del fold
    assert budget_on(CUDA).model_needs == pytest.approx(30 * MB, abs=3 * MB)
    assert nbgpu.preload(loader_of(120)).dataset.tensors[0].is_cuda


def test_nor_is_released_data_from_load(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((100, 1000, 1000), np.uint8))
    nbgpu.load(tmp_path / "x.npy").release()
    assert budget_on(CUDA).model_needs < MB


def test_data_loaded_since_the_peak_does_not_hide_the_models_need():
    step(120)
    train = nbgpu.preload(loader_of(50))
    with pytest.raises(nbgpu.NbgpuError, match=r"13\d MB left for the model"):
        nbgpu.preload(loader_of(50))
    assert len(train) == 250


def test_the_trials_of_find_batch_size_are_not_taken_for_the_model():
    class Hungry(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1))

        def forward(self, x):
            step(20 * len(x))
            return (x * self.weight).sum()

    step(70)
    found = nbgpu.find_batch_size(Hungry().cuda(), DataLoader(torch.ones(8, 1), 2))
    assert found.trials[-1].memory > 150 * MB
    assert budget_on(CUDA).model_needs == pytest.approx(70 * MB, abs=3 * MB)


def test_the_verdict_has_the_budget_that_the_fix_will_have():
    weights = torch.ones(1, device="cuda")
    with nbgpu.watch(show=False) as run:
        for x in DataLoader(Items(float, 12)):
            step(150)
            weights += x.cuda()
    assert gpu_budget(run._read()) == budget_on(CUDA)
    assert budget_on(CUDA).model_needs == pytest.approx(150 * MB, abs=3 * MB)


def test_small_data_fits_beside_a_model_that_nearly_fills_the_card():
    step(188)
    assert nbgpu.preload(loader_of(2)).dataset.tensors[0].is_cuda


def test_running_out_of_memory_is_not_taken_for_the_models_need():
    activations = []
    with pytest.raises(torch.OutOfMemoryError):
        activations.extend(torch.empty(3 * MB, device="cuda") for _ in range(100))
    activations.clear()
    assert nbgpu.preload(loader_of(80)).dataset.tensors[0].is_cuda

import pytest
import torch

from nbgpu._augment import tensors


@pytest.fixture(params=["the CPU's kernels", "the GPU's kernels"])
def kernels(request, monkeypatch):
    if "GPU" in request.param:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        monkeypatch.setattr(tensors, "scratch_floats", lambda _: 200_000)

import numpy as np
import pytest
import torch

import nbgpu

pytestmark = pytest.mark.gpu


def test_loaded_images_live_on_the_gpu_until_released(tmp_path, monkeypatch):
    monkeypatch.setenv("NBGPU_CACHE", str(tmp_path / "cache"))
    images = np.random.default_rng(0).integers(0, 256, (1000, 28, 28), np.uint8)
    np.savez(tmp_path / "a.npz", x=images, y=np.arange(1000))
    before = torch.cuda.memory_allocated()
    data = nbgpu.load(tmp_path / "a.npz", valid=0.2)
    assert images.nbytes <= torch.cuda.memory_allocated() - before < 1.2 * images.nbytes
    x, labels = next(iter(data.loaders(64)[0]))
    assert (x.device.type, labels.device.type) == ("cuda", "cuda")
    torch.testing.assert_close(x[:, 0].cpu(), torch.from_numpy(images)[labels.cpu()] / 255)
    del x, labels
    data.release()
    assert torch.cuda.memory_allocated() - before < 0.1 * images.nbytes

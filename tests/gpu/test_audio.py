import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import nbgpu
from nbgpu.audio import Clips, LogMel
from nbgpu.audio._decoding import AudioFile, Header

pytestmark = pytest.mark.gpu

RATE = 8000


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """Arrays stand in for audio files, so that these tests need no soundfile."""

    def read(file, first, count, header):
        return np.load(file.path)[first : first + count]

    monkeypatch.setattr("nbgpu.audio._recordings.library", lambda name: None)
    monkeypatch.setattr(AudioFile, "header", lambda f: Header(len(np.load(f.path)), RATE, 2))
    monkeypatch.setattr(AudioFile, "read", read)
    rng = np.random.default_rng(0)
    for number, frames in enumerate([500, 8000, 30_001, 400_000, 900_000]):
        codes = rng.integers(-(2**15), 2**15, (frames, 2))
        np.save(tmp_path / f"{number}.npy", codes.astype(np.float32) / 2**15)
    return sorted(tmp_path.glob("*.npy"))


def two_epochs(loader):
    torch.manual_seed(0)
    return [batch for _ in range(2) for batch in loader]


@pytest.mark.parametrize("start", ["random", "all"])
@pytest.mark.parametrize("transform", [None, lambda clip: clip + torch.randn(clip.shape)])
def test_clips_cut_on_the_gpu_equal_those_from_the_files(paths, start, transform):
    options = {"channels": 2, "pad": "repeat", "return_start": True, "transform": transform}
    loader = DataLoader(Clips(paths, range(5), seconds=1, start=start, **options), 3, shuffle=True)
    served = two_epochs(nbgpu.preload(loader))
    assert all(field.is_cuda for batch in served for field in batch)
    torch.testing.assert_close(served, two_epochs(loader), atol=0, rtol=0, check_device=False)


def test_cutting_and_spectrograms_never_wait_for_the_gpu(paths):
    clips = Clips(paths, range(5), seconds=1, return_start=True)
    batches = iter(nbgpu.preload(DataLoader(clips, 1), batch_transform=LogMel(RATE)))
    next(batches)  # copies the filters over
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(batches)) == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_recordings_take_two_bytes_a_sample_until_released(paths):
    before, samples = torch.cuda.memory_allocated(), 8000 + 8000 + 30_001 + 400_000 + 900_000
    resident = nbgpu.preload(Clips(paths, seconds=1))
    assert 2 * samples <= torch.cuda.memory_allocated() - before < 3 * samples
    resident.release()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("preset", ["torchaudio", "librosa"])
def test_spectrograms_equal_the_hosts_under_autocast(preset):
    waves = torch.randn(4, 1, RATE) * torch.tensor([1, 0.1, 1e-3, 0]).view(4, 1, 1)
    mel = LogMel(RATE, preset=preset, n_mels=32)
    with torch.autocast("cuda"):
        served = mel(waves.cuda())
    assert served.is_cuda
    torch.testing.assert_close(served.cpu(), mel(waves), atol=0.01, rtol=0)


@pytest.mark.parametrize("fix", [nbgpu.preload, nbgpu.cache])
def test_the_default_device_may_be_the_gpu(paths, fix):
    def spectrograms():
        clips = Clips(paths, [["a"], ["b"], [], ["a", "b"], ["a"]], seconds=1, weights=range(5))
        loader = DataLoader(fix(clips), 3, generator=torch.Generator(torch.get_default_device()))
        return [LogMel(RATE, n_mels=32)(batch) for batch in two_epochs(loader)]

    with torch.device("cuda"):
        served = spectrograms()
    torch.testing.assert_close(served, spectrograms(), check_device=False)


def test_clips_with_a_transform_keep_their_workers(paths):
    clips = Clips(paths, range(5), seconds=1, transform=torch.neg)
    loader = nbgpu.preload(DataLoader(clips, 4, num_workers=2))
    assert (loader.num_workers, [x.is_cuda for x, _ in loader]) == (2, [True, True])
    dl = nbgpu.preload(pytest.importorskip("fastai.data.core").TfmdDL(clips, 4, num_workers=2))
    assert (dl.fake_l.num_workers, [x.is_cuda for x, _ in dl]) == (2, [True, True])

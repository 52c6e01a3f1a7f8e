import re

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import nbgpu
from nbgpu.audio import Clips
from tests.audio.helpers import assert_close, epochs, song, whole, write
from tests.audio.test_preload import HALF_A_STEP, birds, preload


def hits(cached):
    return tuple(map(int, re.search(r"(\d+) hits in (\d+) reads", repr(cached)).groups()))


@pytest.mark.parametrize("start", ["random", "all"])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_seed_gives_the_batches_that_the_files_give(flock, start, channels):
    clips = birds(flock, start=start, pad="repeat", channels=channels, transform=torch.Tensor.neg_)
    expected = epochs(DataLoader(clips, 4, shuffle=True))
    cached = nbgpu.cache(clips)
    assert isinstance(cached, Clips)
    assert_close(epochs(DataLoader(cached, 4, shuffle=True)), expected, HALF_A_STEP)
    assert_close(epochs(preload(cached).loader(4, shuffle=True)), expected, HALF_A_STEP)


def test_each_recording_is_decoded_once_until_released(wavs, decoded_frames):
    cached = nbgpu.cache(Clips(wavs, seconds=1))
    first, second, _ = epochs(DataLoader(cached, 8), 3)
    assert not torch.equal(first, second)
    assert decoded_frames == [3 * 8000] * 8
    assert hits(cached) == (16, 24)
    assert nbgpu.cache(cached) is cached
    cached.release()
    cached[0]
    assert len(decoded_frames) == 9


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_fill_one_cache(wavs, context):
    cached = nbgpu.cache(Clips(wavs, seconds=1))
    list(DataLoader(cached, 2, num_workers=1, multiprocessing_context=context))
    list(cached)
    assert hits(cached) == (8, 16)


def test_a_loader_of_a_subset(wavs, decoded_frames):
    loader = DataLoader(Subset(Clips(wavs, range(8), seconds=1), [5, 1, 2]), 2, shuffle=True)
    served = epochs(nbgpu.cache(loader))
    assert len(decoded_frames) == 3
    assert_close(served, epochs(loader))


def test_a_recording_with_no_room_costs_only_its_clip(wavs, decoded_frames):
    cached = nbgpu.cache(Clips(wavs, seconds=1), ram=4.5 * 48_000)
    epochs(cached)
    assert decoded_frames == [3 * 8000] * 4 + [8000] * 8
    assert hits(cached) == (4, 16)


def test_a_folder_serves_other_clips_of_the_same_recordings(wavs, tmp_path, decoded_frames):
    list(nbgpu.cache(Clips(wavs, seconds=1), folder=tmp_path, ram=0))
    other = Clips(wavs[::-2], seconds=2, start="all")
    served = list(nbgpu.cache(other, folder=tmp_path))
    assert len(decoded_frames) == 8
    assert_close(served, list(other))
    slower = Clips(wavs, seconds=1, start=1, sample_rate=4000)
    assert_close(list(nbgpu.cache(slower, folder=tmp_path)), list(slower), HALF_A_STEP)


@pytest.mark.parametrize("keep", ["files", "bytes"])
def test_a_changed_file_is_decoded_again(tmp_path, keep):
    def cached():
        return nbgpu.cache(Clips([path], seconds=1, keep=keep), folder=tmp_path / "cache")

    path = write(tmp_path / "a.wav", song(1, 8000), 8000)
    earlier = cached()
    old = earlier[0]
    new, _ = whole(write(path, song(1, 8000, seed=1), 8000))
    assert_close(earlier[0], new if keep == "files" else old)
    assert_close(cached()[0], new)


@pytest.mark.parametrize("gpu", ["1GB", "auto"])
def test_the_gpu_tier_points_to_preload(wavs, gpu):
    with pytest.raises(nbgpu.NbgpuError, match="preload"):
        nbgpu.cache(DataLoader(Clips(wavs, seconds=1)), gpu=gpu)


def test_fastai_loaders(wavs, decoded_frames):
    from fastai.data.core import DataLoaders

    train, valid = (Clips(wavs[n : n + 4], range(4), seconds=1) for n in (0, 4))
    dls = DataLoaders.from_dsets(train, valid, bs=4, num_workers=0, shuffle=False)
    cached = nbgpu.cache(dls)
    decoded_frames.clear()
    served = epochs(cached.train)
    assert decoded_frames == [3 * 8000] * 4
    assert_close(served, epochs(dls.train))
    cached.release()
    cached.train.one_batch()
    assert decoded_frames[-4:] == [3 * 8000] * 4

import copy
import shutil

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader, Subset

import nbgpu
from nbgpu._machine.host import Space
from nbgpu.audio import Clips, LogMel
from tests.audio.helpers import assert_close, epochs, song, whole, write

HALF_A_STEP = 2**-15  # of 16 bits, for a recording that peaks below 2


def preload(source, **options):
    return nbgpu.preload(source, device="cpu", **options)


def birds(flock, **options):
    labels = [["owl"], ["jay", "owl"], [], ["tit"], ["jay"], ["owl"]]
    given = {"seconds": 1, "sample_rate": 16_000, "weights": range(6), "return_start": True}
    return Clips(flock, labels, **given | options)


@pytest.mark.parametrize("pad", ["zero", "repeat"])
@pytest.mark.parametrize("start", ["random", "all", [7, 0.5, 0.1, 3.2, 0, 1]])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_seed_gives_the_batches_that_the_files_give(flock, start, pad, channels):
    loader = DataLoader(birds(flock, start=start, pad=pad, channels=channels), 4, shuffle=True)
    assert_close(epochs(preload(loader)), epochs(loader), HALF_A_STEP)


@pytest.mark.parametrize("pad", ["zero", "repeat"])
def test_windows_that_overlap_repeat_and_overrun_one_file(wavs, pad):
    starts = [2.5, 0, 0.5, 2.5, 2, 2.9, 0.5, 1.6]
    clips = Clips(wavs[:1] * 8, seconds=1, start=starts, pad=pad)
    resident = preload(clips)
    assert_close(list(resident), list(clips))
    assert_close(resident[2:4], torch.stack([clips[2], clips[3]]))
    assert resident.tensors[0].numel() == (1.5 + 1.4 + 1 + 1) * 8000


def test_recordings_take_two_bytes_a_sample_and_are_not_read_again(wavs, tmp_path):
    copies = [shutil.copy(path, tmp_path) for path in wavs]
    resident = preload(Clips(copies, list("abababab"), seconds=1, return_start=True))
    shutil.rmtree(tmp_path)
    assert resident.tensors[0].nbytes == 8 * 3 * 8000 * 2
    assert (resident.classes, resident.sample_rate) == (["a", "b"], 8000)
    first, second = epochs(resident.loader(8))
    assert (first[2] != second[2]).all()
    for path, clip, start in zip(wavs, second[0], second[2], strict=True):
        assert_close(clip, nbgpu.audio.read_clip(path, start, 1))
    resident.release()
    with pytest.raises(nbgpu.NbgpuError, match="released"):
        resident[0]


@pytest.mark.parametrize("fix", [preload, nbgpu.cache])
@pytest.mark.parametrize("loudness", [0, 1e-6, 1, 300])
def test_loud_and_faint_recordings_keep_their_detail(tmp_path, fix, loudness):
    path = write(tmp_path / "a.wav", song(1, 8000) * loudness, 8000, subtype="FLOAT")
    assert_close(fix(Clips([path], seconds=1))[0], whole(path)[0], loudness * HALF_A_STEP)
    assert_close(fix(Clips([path], seconds=1, exact=True))[0], whole(path)[0])


@pytest.mark.parametrize("fix", [preload, nbgpu.cache])
def test_every_16_bit_value_comes_back(tmp_path, fix):
    path = write(tmp_path / "a.wav", np.arange(-(2**15), 2**15, dtype=np.int16)[:, None], 2**16)
    assert_close(fix(Clips([path], seconds=1))[0], whole(path)[0])


def test_a_subset_holds_only_its_own_recordings(wavs):
    loader = DataLoader(Subset(Subset(Clips(wavs, range(8), seconds=1), [7, 5, 3, 1]), [3, 0]), 2)
    resident = preload(loader)
    assert resident.dataset.tensors[0].numel() == 2 * 3 * 8000
    assert_close(epochs(resident), epochs(loader))
    assert not list(preload(Subset(Clips(wavs, seconds=1), [])).loader(2))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_random_transform_and_a_collate_function_still_run(wavs, workers):
    clips = Clips(wavs, range(8), seconds=1, transform=lambda x: x.mul_(torch.rand(())).numpy())
    for loader in (
        DataLoader(clips, 3, num_workers=workers),
        DataLoader(Clips(wavs, seconds=1), 3, collate_fn=torch.cat, num_workers=workers),
    ):
        assert_close(epochs(preload(loader)), epochs(loader))


def test_spectrograms_as_a_batch_transform(wavs):
    loader, mel = DataLoader(Clips(wavs, range(8), seconds=1), 4), LogMel(8000)
    assert_close(epochs(preload(loader, batch_transform=mel)), [*map(mel, epochs(loader))])


def test_a_copy_takes_its_own_transform(wavs):
    resident = preload(Clips(wavs, seconds=1, start=0))
    other = copy.copy(resident)
    other.transform = torch.neg
    with pytest.warns(UserWarning, match="transform has changed"):
        assert_close(other[0], -resident[0])


def test_freeze_keeps_one_draw(wavs):
    resident = preload(Clips(wavs, seconds=1))
    assert not torch.equal(resident[0], resident[0])
    frozen = preload(resident, freeze=True)
    assert_close(frozen[0], frozen[0])


def test_a_subclass_keeps_its_own_items(wavs):
    class Backwards(Clips):
        def __getitem__(self, index):
            return super().__getitem__(index).flip(1)

    clips = Backwards(wavs, seconds=1, start=1)
    assert_close(list(preload(clips)), list(clips))
    assert_close(list(nbgpu.cache(clips)), list(clips))


def test_fastai_trains_on_fresh_clips(wavs):
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner

    train, valid = (Clips(wavs, [0, 1] * 4, seconds=1, start=start) for start in ("random", "all"))
    dls = preload(DataLoaders.from_dsets(train, valid, bs=8, num_workers=0, shuffle=False))
    first, second = epochs(dls.train)
    assert not torch.equal(first[0], second[0])
    assert_close(torch.cat([x for x, _ in dls.valid]), torch.stack([x for x, _ in valid]))
    model = torch.nn.Sequential(LogMel(8000, n_mels=8), torch.nn.Flatten(), torch.nn.Linear(328, 2))
    before = model[2].weight.clone()
    Learner(dls, model, loss_func=torch.nn.CrossEntropyLoss()).fit(1)
    assert not torch.equal(model[2].weight, before)


def test_workers_that_decode_keep_the_order(flock, monkeypatch):
    monkeypatch.setattr("nbgpu.audio._resident._FRAMES_PER_SECOND", 1)
    monkeypatch.setattr("nbgpu.audio._resident._RUN_FRAMES", 1)
    clips = birds(flock, start="all")
    assert_close(list(preload(clips)), list(clips), HALF_A_STEP)


def test_what_does_not_fit_is_refused_before_decoding(wavs, monkeypatch, decoded_frames):
    monkeypatch.setattr("nbgpu._stores.budget.device_memory", lambda _: Space(0, 100_000))
    with pytest.raises(nbgpu.NbgpuError, match=r"needs 384 kB.*sample_rate="):
        preload(Clips(wavs, seconds=1))
    assert not decoded_frames


def test_a_damaged_recording_is_named(wavs, tmp_path):
    cut = write(tmp_path / "cut.flac", song(9, 8000), 8000)
    cut.write_bytes(cut.read_bytes()[:20_000])
    nan = write(tmp_path / "nan.wav", np.full((99, 1), np.nan), 8000, subtype="FLOAT")
    for path in (cut, nan):
        with pytest.raises(nbgpu.NbgpuError, match=path.name):
            preload(Clips([*wavs, path], seconds=1))


def test_a_verdict_sizes_clips_by_their_recordings(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(800_000), 8000)
    with nbgpu.watch(show=False) as run:
        list(DataLoader(Clips([tmp_path / "long.wav"], seconds=1)))
    assert run._read().loaders[0].stored_bytes == 1_600_000

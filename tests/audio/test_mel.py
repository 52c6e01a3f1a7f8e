import copy
import pickle

import librosa
import numpy as np
import pytest
import torch

from nbgpu import NbgpuError
from nbgpu.audio import LogMel, read_clip
from tests.audio.helpers import assert_close, song

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel", "ignore:Empty filters")

SETTINGS = [
    {},
    {"n_fft": 1024, "hop_length": 512, "n_mels": 256, "top_db": 60},
    {"n_fft": 1024, "win_length": 800, "f_min": 50, "f_max": 9000, "n_mels": 64, "top_db": None},
    {"n_fft": 501, "n_mels": 40, "f_min": 1200},
]


@pytest.fixture
def music(real_data):
    return read_clip(real_data / "long-audio" / "Kevin_MacLeod_-_Vibe_Ace.ogg", 10, 3)[0]


@pytest.fixture
def waves():
    loudness = torch.tensor([1, 1e-3, 0]).view(3, 1, 1)
    return torch.from_numpy(song(1, 8000, 2).T) * loudness


def assert_same_decibels(ours, theirs):
    assert_close(ours, theirs, 0.1)  # float32's rounding shows in the faintest bands
    assert (ours - theirs).abs().mean() < 1e-3


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_torchaudio_preset(music, settings):
    from torchaudio.transforms import AmplitudeToDB, MelSpectrogram

    theirs = dict(settings)
    to_decibels = AmplitudeToDB(top_db=theirs.pop("top_db", None))
    expected = to_decibels(MelSpectrogram(22_050, **theirs)(music))
    assert_same_decibels(LogMel(22_050, **settings)(music), expected)


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_librosa_preset(music, settings):
    theirs = {name.replace("f_m", "fm"): value for name, value in settings.items()}
    top_db = theirs.pop("top_db", 80)
    power = librosa.feature.melspectrogram(y=music.numpy(), sr=22_050, **theirs)
    expected = torch.from_numpy(librosa.power_to_db(power, top_db=top_db))
    assert_same_decibels(LogMel(22_050, preset="librosa", **settings)(music), expected)


@pytest.mark.parametrize("preset", ["torchaudio", "librosa"])
def test_a_batch_equals_its_clips_one_by_one_however_loud_the_others(waves, preset):
    mel = LogMel(8000, preset=preset, n_mels=32, top_db=40)
    for batch in (waves, waves[:, 0]):
        assert_close(mel(batch), torch.stack([mel(clip) for clip in batch]), 1e-3)
    assert mel(waves).shape[:3] == (3, 2, 32)


def test_it_replaces_the_first_field_of_a_batch(waves):
    mel, labels = LogMel(8000), torch.arange(3)
    assert_close(mel([waves, labels]), [mel(waves), labels])
    assert_close(mel({"x": waves.double().numpy(), "y": labels}), {"x": mel(waves), "y": labels})


def test_it_is_saved_without_its_copies_on_devices(waves):
    used, unused = LogMel(22_050), LogMel(22_050)
    used._window(torch.device("meta"))  # as a forward pass there does
    assert b"meta" not in pickle.dumps(used)
    assert_close(pickle.loads(pickle.dumps(used))(waves), unused(waves))


def test_as_a_layer_it_stays_in_float32_and_passes_gradients(waves):
    mel = LogMel(8000)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(copy.deepcopy(mel).half()(waves), result := mel(waves.requires_grad_()))
    assert_close(result, mel(waves))
    result.sum().backward()
    assert waves.grad.isfinite().all()
    assert waves.grad[0].any()


@pytest.mark.parametrize(
    ("settings", "given", "cause"),
    [
        ({"preset": "kaldi"}, None, "'torchaudio' or 'librosa'"),
        ({"hop_length": 0}, None, "hop_length is 0"),
        ({"win_length": 999}, None, "at most n_fft"),
        ({"f_min": 5000}, None, "less than f_max"),
        ({"top_db": -80}, None, "top_db is -80"),
        ({}, np.zeros(999, np.int16), "floats"),
        ({}, ["a.wav"], "floats"),
        ({}, torch.zeros(999, 2), "time on the last axis"),
    ],
)
def test_bad_input_is_refused(settings, given, cause):
    with pytest.raises(NbgpuError, match=cause):
        LogMel(8000, **settings)(given)

import subprocess
import sys

import numpy as np
import pytest
import torch

from nbgpu import NbgpuError
from nbgpu.audio import Clips, read_clip
from tests.audio.helpers import assert_close, song, whole, write

CONSTANT = {"bitrate_mode": "CONSTANT", "compression_level": 0.99}
FORMATS = {
    "a.wav": (22_050, 2, {}),
    "adpcm.wav": (8_000, 1, {"subtype": "IMA_ADPCM"}),
    "unseekable.wav": (8_000, 1, {"subtype": "GSM610"}),
    "a.flac": (32_000, 2, {}),
    "a.ogg": (32_000, 1, {}),
    "stereo.ogg": (44_100, 2, {}),
    "opus.ogg": (48_000, 1, {"subtype": "OPUS"}),
    "variable.mp3": (22_050, 1, {}),
    "thin.mp3": (48_000, 2, CONSTANT),
    "thinnest.mp3": (24_000, 2, CONSTANT),
}


def assert_slices_of_the_whole(path, count=12, frames=2000):
    samples, rate = whole(path)
    length, rng = samples.shape[1], np.random.default_rng(0)
    from_the_end = length - rng.integers(1, min(length, 30_000) + 1, count)
    atol = 1e-6 if path.suffix == ".mp3" else 0  # its decoder's rounding depends on where it began
    for first in [0, 1, *rng.integers(0, length, count), *from_the_end, length - 1, length]:
        clip = read_clip(path, first / rate, frames / rate)
        assert clip.is_contiguous()
        assert_close(clip, samples[:, first : first + frames], atol)


@pytest.mark.parametrize("name", FORMATS)
def test_a_clip_is_a_slice_of_the_full_decode(tmp_path, name):
    rate, channels, options = FORMATS[name]
    path = write(tmp_path / name, song(7, rate, channels), rate, **options)
    assert_slices_of_the_whole(path)
    assert read_clip(path, 100, 1).shape == (channels, 0)
    assert_close(read_clip(path, 0, 1e9), whole(path)[0], 1e-6)


@pytest.mark.parametrize("pattern", ["long-audio/*.ogg", "esc10/*/1-*.ogg", "wav-variants/*.wav"])
def test_real_recordings_to_their_last_frame(real_data, pattern):
    paths = sorted(real_data.glob(pattern))
    assert paths
    for path in paths:
        assert_slices_of_the_whole(path, count=8)


def test_an_ogg_whose_last_page_is_seconds_long(tmp_path):
    samples = song(20, 32_000)
    samples[3 * 32_000 : -500] = 0  # silence packs densely
    path = write(tmp_path / "a.ogg", samples, 32_000)
    for start in range(8, 20):
        assert_close(read_clip(path, start, 20), whole(path)[0][:, start * 32_000 :])


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3"])
def test_only_the_clip_is_decoded(tmp_path, name, decoded_frames):
    path = write(tmp_path / name, song(20, 32_000), 32_000)
    read_clip(path, 12, 1)
    assert 32_000 <= sum(decoded_frames) < 48_000


def test_times_are_rounded_to_the_nearest_frame(wavs):
    assert_close(read_clip(str(wavs[0]), 10.6 / 8000, 4.6 / 8000), whole(wavs[0])[0][:, 11:16])
    assert read_clip(wavs[0], np.float32(1), torch.tensor(0)).shape == (1, 0)


@pytest.mark.parametrize("kept", [slice(None, 12_000), slice(1000, None)])
def test_an_mp3_is_as_long_as_its_samples_and_not_its_header(tmp_path, kept):
    path = write(tmp_path / "a.mp3", song(8, 32_000), 32_000)
    content = path.read_bytes()
    start = content.index(content[:2], kept.start or 0)  # a frame: the header frame may go
    path.write_bytes(content[start : kept.stop])
    samples, _ = whole(path)
    assert_slices_of_the_whole(path)
    clips = Clips([path], seconds=0.5, start="all")
    assert len(clips) == -(-samples.shape[1] // 16_000)
    assert_close(torch.cat(list(clips), 1)[:, : samples.shape[1]], samples, 1e-6)


def test_a_damaged_ogg_page_is_not_skipped_in_silence(tmp_path):
    path = write(tmp_path / "a.ogg", song(10, 32_000), 32_000)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 50] = bytes(50)
    path.write_bytes(content)
    with pytest.raises(NbgpuError, match=r"a\.ogg.*damaged"):
        read_clip(path, 3, 4)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("gone.ogg", None, "No such file"),
        ("", None, "directory"),
        ("empty.wav", b"", "empty"),
        ("text.ogg", b"not audio" * 99, "not recognised"),
        ("text.mp3", b"not audio" * 99, "cannot be read"),
        ("a.raw", bytes(99), "cannot be read"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(NbgpuError, match=cause) as refusal:
        read_clip(tmp_path / name, 0, 1)
    assert str(tmp_path / name) in str(refusal.value)


@pytest.mark.parametrize("times", [(-1, 1), (0, -1), (np.nan, 1), (0, np.inf), ("1", 1), (0, None)])
def test_bad_times_are_refused(wavs, times):
    with pytest.raises(NbgpuError, match="number of seconds"):
        read_clip(wavs[0], *times)


def test_audio_is_lazy_and_names_its_extra():
    script = """
import sys, nbgpu
assert "torch" not in sys.modules
sys.modules["soundfile"] = sys.modules["torchaudio"] = None
nbgpu.audio.LogMel(16000)
nbgpu.audio.read_clip("a.wav", 0, 1)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "NbgpuError" in result.stderr
    assert "pip install soundfile soxr" in result.stderr.splitlines()[-1]

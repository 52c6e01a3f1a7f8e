import os
import pickle
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import soxr
import torch
from torch.utils.data import DataLoader

from nbgpu import NbgpuError
from nbgpu.audio import Clips, read_clip
from nbgpu.audio._in_memory import MemoryFile
from tests.audio.helpers import assert_close, epochs, song, whole, write


def converted(path, rate):
    samples, own_rate = whole(path)
    return torch.from_numpy(soxr.resample(samples.mean(0).numpy(), own_rate, rate))[None]


def test_a_random_clip_is_where_it_says(wavs):
    clips = Clips(wavs, range(8), seconds=0.5, return_start=True)
    for path, (clip, label, start) in zip(wavs, clips, strict=True):
        assert_close(clip, read_clip(path, start, 0.5))
        assert path == wavs[label]


def test_random_starts_reach_both_ends_evenly(wavs):
    clips = Clips(wavs[:1], seconds=3 - 2 / 8000, return_start=True)
    torch.manual_seed(0)
    counts = np.bincount([round(clips[0][1] * 8000) for _ in range(300)])
    assert len(counts) == 3
    assert counts.min() > 75


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_starts_are_fresh_in_every_epoch_and_worker_and_follow_the_seed(wavs, workers, persistent):
    def starts(seed):
        clips = Clips(wavs, seconds=0.1, return_start=True)
        loader = DataLoader(clips, 2, num_workers=workers, persistent_workers=persistent)
        return torch.cat([start for _, start in epochs(loader, 2, seed)]).tolist()

    first = starts(0)
    assert len(set(first)) == 16
    assert starts(0) == first
    assert not set(starts(1)) & set(first)


@pytest.mark.parametrize("keep", ["files", "bytes"])
@pytest.mark.parametrize("rate", [16_000, 11_025, 32_001])
def test_all_windows_join_up_to_the_whole_recording_resampled(flock, rate, keep):
    clips = Clips(flock, range(6), seconds=1, start="all", sample_rate=rate, keep=keep)
    items = list(clips)
    assert clips.paths == [str(flock[label]) for _, label in items]
    for number, path in enumerate(flock):
        expected = converted(path, rate)
        padding = -expected.shape[1] % rate
        joined = torch.cat([clip for clip, label in items if label == number], 1)
        assert_close(joined, torch.nn.functional.pad(expected, (0, padding)), 3e-5)


def test_given_starts_draw_nothing_and_may_share_a_file(wavs):
    table = pd.DataFrame({"path": [wavs[0], wavs[1], wavs[0]], "at": [2, 0.25, 1]}, [7, 0, 3])
    clips, state = Clips(table.path, seconds=1, start=table["at"]), torch.get_rng_state()
    for clip, path, start in zip(clips, table.path, table["at"], strict=True):
        assert_close(clip, read_clip(path, start, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert_close(Clips(wavs, seconds=1, start=0.5)[np.int64(-1)], read_clip(wavs[-1], 0.5, 1))


@pytest.mark.parametrize(("start", "seconds"), [("random", 7), (2.7, 1)])
def test_padding(wavs, start, seconds):
    there = read_clip(wavs[0], 0 if start == "random" else start, seconds)[0].numpy()
    zero, repeat = (
        Clips(wavs, seconds=seconds, start=start, pad=pad)[0][0] for pad in ("zero", "repeat")
    )
    assert np.array_equal(zero, np.pad(there, (0, seconds * 8000 - len(there))))
    assert np.array_equal(repeat, np.resize(there, seconds * 8000))


def test_channels(tmp_path):
    paths = [write(tmp_path / f"{n}.wav", song(1, 8000, n), 8000) for n in (1, 2, 5)]
    mono, stereo, many = (whole(path)[0] for path in paths)
    assert_close(Clips(paths, seconds=1)[2], many.mean(0, keepdim=True), 1e-7)
    assert_close(list(Clips(paths[:2], seconds=1, channels=2)), [mono.repeat(2, 1), stereo])
    with pytest.raises(NbgpuError, match=r"5\.wav has 5 channels"):
        Clips(paths, seconds=1, channels=2)


def test_fields_come_in_order_and_are_safe_to_edit(wavs):
    options = {"seconds": 1, "start": 2, "weights": np.arange(8) / 8, "return_start": True}
    clips = Clips(wavs, np.eye(8), transform=lambda clip: clip.mul_(2), **options)
    for field in clips[3][:3]:
        field.zero_()
    expected = 2 * read_clip(wavs[3], 2, 1), torch.eye(8)[3], torch.tensor(3 / 8), 2.0
    assert_close(clips[3], expected)


def test_bytes_in_ram_need_no_files_in_any_kind_of_worker(flock, tmp_path):
    copies = [shutil.copy(path, tmp_path) for path in flock]
    options = {"seconds": 1, "start": "all", "sample_rate": 16_000}
    clips = Clips(copies, keep="bytes", **options)
    shutil.rmtree(tmp_path)
    expected = list(DataLoader(Clips(flock, **options), 4))
    for context in ("fork", "spawn"):
        loader = DataLoader(clips, 4, num_workers=1, multiprocessing_context=context)
        assert_close(list(loader), expected)
    assert_close(pickle.loads(pickle.dumps(clips))[0], expected[0][0])


def test_an_interrupt_while_bytes_are_decoded_arrives(flock, monkeypatch):
    clips, readinto = Clips(flock[:1], seconds=1, keep="bytes"), MemoryFile.readinto

    def interrupted(file, buffer):
        os.kill(os.getpid(), signal.SIGINT)
        return readinto(file, buffer)

    monkeypatch.setattr(MemoryFile, "readinto", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            clips[0]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_printing_tells_what_each_way_takes(wavs):
    lines = repr(Clips(wavs, seconds=1, start=0, sample_rate=4000)).splitlines()
    assert lines[0] == "8 clips of 1 s at 4,000 Hz from 8 recordings (24 s)"
    sizes = [line.split()[:3] for line in lines[2:]]
    ways = [['keep="bytes"', "384"], ["cache(clips)", "192"], ["preload(clips)", "64"]]
    assert sizes == [[*way, "kB"] for way in ways]


def test_every_bad_file_is_named_at_once(wavs, tmp_path):
    (tmp_path / "junk.ogg").write_bytes(b"junk" * 99)
    write(tmp_path / "silent.wav", np.zeros((0, 1)), 8000)
    names = ["junk.ogg", "silent.wav", *(f"gone{n}.wav" for n in range(11))]
    with pytest.raises(NbgpuError, match=r"(?s)junk\.ogg.*silent\.wav.*no audio.*gone0.*3 more"):
        Clips([*wavs, *(tmp_path / name for name in names)], seconds=1)


@pytest.mark.parametrize(("seconds", "rate"), [(1, 8000), (3, 16_000)])
def test_a_file_that_changes_is_not_padded_or_misread(tmp_path, seconds, rate):
    clips = Clips([write(tmp_path / "a.wav", song(3, 8000), 8000)], seconds=2)
    write(tmp_path / "a.wav", song(seconds, rate), rate)
    with pytest.raises(NbgpuError, match=r"a\.wav.*changed"):
        clips[0]


def test_relative_paths_survive_a_change_of_folder(wavs, monkeypatch, tmp_path):
    monkeypatch.chdir(wavs[0].parent)
    clips = Clips(["0.wav"], seconds=3)
    monkeypatch.chdir(tmp_path)
    assert_close(clips[0], whole(wavs[0])[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"paths": []}, "empty"),
        ({"paths": "a.wav"}, "Pass a list"),
        ({"paths": [np.nan]}, "not a path"),
        ({"sample_rate": None}, r"8,000 Hz \(.*phone.wav\).*sample_rate="),
        ({"sample_rate": 0}, "whole number"),
        ({"seconds": 1e-9}, "less than one frame"),
        ({"start": "centre"}, "'random' or 'all'"),
        ({"start": 0.3}, r"short\.wav, which lasts 0.30 s"),
        ({"start": [0, 0]}, "6 paths"),
        ({"start": [0, 0, 0, 0, 0, np.nan]}, "start is nan"),
        ({"labels": [1]}, "6 paths"),
        ({"weights": [1, 1, 1, 1, 1, None]}, "weight is None"),
        ({"pad": "wrap"}, "'zero' or 'repeat'"),
        ({"keep": "ram"}, "'files' or 'bytes'"),
        ({"transform": [abs]}, "one function"),
    ],
)
def test_bad_arguments_are_refused(flock, options, cause):
    with pytest.raises(NbgpuError, match=cause):
        Clips(**{"paths": flock, "seconds": 1, "sample_rate": 8000} | options)

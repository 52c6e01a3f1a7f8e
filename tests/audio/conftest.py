import pytest

from tests.audio.helpers import song, write

# name: seconds, rate, channels
FLOCK = {
    "long.ogg": (7.3, 16_000, 1),
    "stereo.flac": (3.1, 44_100, 2),
    "short.wav": (0.3, 16_000, 1),
    "low.mp3": (4.2, 22_050, 1),
    "exact.wav": (1.0, 16_000, 1),
    "phone.wav": (2.5, 8_000, 1),
}


@pytest.fixture(scope="session")
def flock(tmp_path_factory):
    """Recordings of mixed formats, rates, channels and lengths."""
    folder = tmp_path_factory.mktemp("flock")
    return [
        write(folder / name, song(*shape, seed=seed), shape[1])
        for seed, (name, shape) in enumerate(FLOCK.items())
    ]


@pytest.fixture(scope="session")
def wavs(tmp_path_factory):
    """Eight 16-bit files of 3 s at 8 kHz."""
    folder = tmp_path_factory.mktemp("wavs")
    return [write(folder / f"{n}.wav", song(3, 8000, seed=n), 8000) for n in range(8)]


@pytest.fixture
def decoded_frames(monkeypatch):
    """How many frames each call to the real decoder has given."""
    import soundfile

    counts, read = [], soundfile.SoundFile.read

    def counting(*args, **kwargs):
        samples = read(*args, **kwargs)
        counts.append(len(samples))
        return samples

    monkeypatch.setattr(soundfile.SoundFile, "read", counting)
    return counts

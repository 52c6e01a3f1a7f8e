import numpy as np
import soundfile
import torch


def song(seconds, rate, channels=1, seed=0):
    """A sweep in bursts of noise, so that no two stretches are alike."""
    rng = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate))[:, None] / rate
    sweep = np.sin(2 * np.pi * time * (rng.uniform(200, 400, channels) + 60 * time))
    noise = rng.uniform(-1, 1, sweep.shape) * (np.sin(9 * time) > 0.5)
    return (0.4 * sweep + 0.3 * noise).astype(np.float32)


def write(path, samples, rate, **options):
    with soundfile.SoundFile(path, "w", rate, samples.shape[1], **options) as file:
        for start in range(0, len(samples), 8192):  # one long write overflows Vorbis's stack
            file.write(samples[start : start + 8192])
    return path


def whole(path):
    """The full decode, as `(channels, frames)`, and the rate."""
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return torch.from_numpy(samples.T), rate


def epochs(loader, count=2, seed=0):
    torch.manual_seed(seed)
    return [batch for _ in range(count) for batch in loader]


def assert_close(ours, theirs, atol=0.0):
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)

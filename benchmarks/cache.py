"""Workload 2, spectrograms made per item: later epochs with `cache`, for the loader alone.

python -m benchmarks.cache [FOLDER]

FOLDER holds recordings; by default `long-audio` in NBGPU_TEST_DATA. They are cut into 30 s files.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import librosa
import numpy as np
import pandas as pd
import soundfile
import torch
from torch.utils.data import DataLoader, Dataset

import nbgpu
from benchmarks.common import Targets, side_by_side
from nbgpu._batches import same

RATE, SECONDS, FILES = 22_050, 30, 8
ITEMS = {0: 64, 2: 512}  # by workers, whose start would be most of a shorter cached epoch


class Spectrograms(Dataset):
    def __init__(self, table):
        self.table = table
        self.bank = torch.from_numpy(librosa.filters.mel(sr=RATE, n_fft=1024, n_mels=256))

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        path, label = self.table["path"].iloc[index], self.table["label"].iloc[index]
        wave = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
        power = torch.stft(wave, 1024, 512, window=torch.hann_window(1024), return_complex=True)
        decibels = 10 * (self.bank @ power.abs().square()).clamp(1e-10).log10()
        return torch.nn.functional.interpolate(decibels[None, None], (256, 256))[0], label


def write_tracks(source, folder, length):
    recordings = [
        p for p in sorted(source.rglob("*")) if p.suffix in (".ogg", ".wav", ".flac", ".mp3")
    ]
    if not recordings:
        sys.exit(f"No recordings in {source}: name a folder, or set NBGPU_TEST_DATA.")
    sound = np.concatenate([librosa.load(path, sr=RATE)[0] for path in recordings[:FILES]])
    tracks = np.resize(sound, (FILES, RATE * SECONDS))
    for number, track in enumerate(tracks):
        with soundfile.SoundFile(folder / f"{number}.ogg", "w", RATE, 1) as file:
            for second in track.reshape(SECONDS, -1):  # the Vorbis encoder's stack is small
                file.write(second)
    paths = [str(folder / f"{index % FILES}.ogg") for index in range(length)]
    return pd.DataFrame({"path": paths, "label": np.arange(length) % 10})


def epoch(loader):
    for _ in loader:
        pass


def main():
    default = Path(os.environ.get("NBGPU_TEST_DATA", ".")) / "long-audio"
    source = Path(sys.argv[1]) if len(sys.argv) > 1 else default
    with tempfile.TemporaryDirectory() as scratch, Targets() as targets:
        table = write_tracks(source, Path(scratch), max(ITEMS.values()))
        for workers, length in ITEMS.items():
            plain = DataLoader(Spectrograms(table[:length]), 32, shuffle=True, num_workers=workers)
            folder = Path(scratch) / f"cache-{workers}"
            loaders = {"RAM": nbgpu.cache(plain), "disk": nbgpu.cache(plain, ram=0, folder=folder)}
            first = {}
            for name, loader in loaders.items():
                started = time.perf_counter()
                epoch(loader)
                first[name] = time.perf_counter() - started
            contenders = {"plain": plain, **loaders}
            times = side_by_side({k: lambda v=v: epoch(v) for k, v in contenders.items()}, rounds=2)
            print(f"{workers} workers: {times['plain'] / length * 1e3:.1f} ms an item uncached")
            batches = {}
            for name, loader in contenders.items():
                torch.manual_seed(0)
                batches[name] = list(loader)
            for name in loaders:
                print(f"       {name}: the first epoch takes {first[name] / times['plain']:.2f}×")
                assert same(batches[name], batches["plain"]), "the spectrograms differ"
                gain = times["plain"] / times[name]
                targets.check(f"{name}, later epochs, times faster", gain, at_least=20)


if __name__ == "__main__":
    main()

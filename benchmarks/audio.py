"""Workload 5: random 5 s clips of long recordings, kept in each way there is.

    python -m benchmarks.audio [FOLDER]

FOLDER is searched for wav, flac, ogg and mp3 files; the default is $NBGPU_TEST_DATA/long-audio.
Loaders run alone in one process, and files come from the page cache.
"""

import os
import sys
import tempfile
import time
from functools import partial
from itertools import cycle
from pathlib import Path

import librosa
import numpy as np
import soundfile
import torch
from torch.utils.data import DataLoader, Dataset

import nbgpu
from benchmarks.common import Targets, side_by_side
from nbgpu._units import format_bytes
from nbgpu.audio import Clips, read_clip

SECONDS, BATCH, MAX_FILES = 5, 16, 64
WHOLE = "whole file decoded for each clip"


class WholeFiles(Dataset):
    """The usual first draft."""

    def __init__(self, paths, rate):
        self.paths, self.rate = paths, rate

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        samples, _ = librosa.load(self.paths[index], sr=self.rate)
        frames = SECONDS * self.rate
        first = int(torch.randint(max(0, len(samples) - frames) + 1, ()))
        return librosa.util.fix_length(samples[first : first + frames], size=frames)[None], index


def one_clip(targets, infos):
    oggs = [info for info in infos if info.format == "OGG"] or infos
    info = min(oggs, key=lambda info: abs(info.duration - 120))
    starts = np.random.default_rng(0).uniform(0, max(0, info.duration - SECONDS), 200).tolist()
    # Out of step, or the second would find the first's bytes in the processor's cache.
    ours, theirs = cycle(starts), cycle(reversed(starts))

    def clip():
        read_clip(info.name, next(ours), SECONDS)

    def with_librosa():
        librosa.load(info.name, sr=None, offset=next(theirs), duration=SECONDS)

    def whole():
        soundfile.read(info.name, dtype="float32")

    near = side_by_side({"clip": clip, "librosa": with_librosa}, rounds=5 * len(starts))
    far = side_by_side({"clip": clip, "whole": whole}, rounds=25)
    print(
        f"\n{SECONDS} s of a {info.duration:.0f} s {info.format}: read_clip "
        f"{near['clip'] * 1e3:.2f} ms, librosa.load with an offset {near['librosa'] * 1e3:.2f} ms, "
        f"the whole file {far['whole'] * 1e3:.0f} ms"
    )
    targets.check("a whole decode over read_clip", far["whole"] / far["clip"], at_least=12)
    targets.check("read_clip over librosa.load", near["clip"] / near["librosa"], at_most=1)


def every_way(targets, infos, folder):
    rates = [info.samplerate for info in infos]
    rate, files = max(set(rates), key=rates.count), [info.name for info in infos]
    decoded = 2 * rate * sum(info.duration for info in infos)

    def clips(repeats, **options):
        paths = files * -(-repeats * BATCH // len(files))
        return Clips(
            paths, range(len(paths)), **{"seconds": SECONDS, "sample_rate": rate} | options
        )

    def fill_cache(**options):
        cached = nbgpu.cache(clips(8), **options)
        for index in range(len(files)):
            cached[index]
        return cached

    ways = {
        WHOLE: partial(WholeFiles, files, rate),
        'keep="files"': partial(clips, 4),
        'keep="bytes"': partial(clips, 4, keep="bytes"),
        "cache, room for half": partial(fill_cache, ram=int(decoded / 2)),
        "cache, on disk": partial(fill_cache, ram=0, folder=folder),
        "cache, in RAM": fill_cache,
        "preload, exact=True": lambda: nbgpu.preload(clips(32, exact=True)),
        "preload": lambda: nbgpu.preload(clips(32)),
        "preload, half the rate": lambda: nbgpu.preload(clips(32, sample_rate=rate // 2)),
    }
    datasets, once = {}, {}
    for name, make in ways.items():
        started = time.perf_counter()
        datasets[name] = make()
        once[name] = time.perf_counter() - started
    seconds = side_by_side({name: partial(epoch, data) for name, data in datasets.items()})
    speeds = {name: len(datasets[name]) / seconds[name] for name in ways}
    on_disk = format_bytes(sum(Path(file).stat().st_size for file in files))
    print(f"\n{len(files)} files, {on_disk}, served at {rate:,} Hz in batches of {BATCH}")
    print(f"{'':<34}{'holds':>18}{'once':>9}{'clips/s':>10}{'gain':>8}")
    for name, speed in speeds.items():
        print(
            f"{name:<34}{held(datasets[name]):>18}{once[name]:>7.2f} s{speed:>10,.0f}"
            f"{speed / speeds[WHOLE]:>7.0f}×"
        )
    targets.check("resident over whole files", speeds["preload"] / speeds[WHOLE], at_least=38)


def epoch(dataset):
    make = getattr(dataset, "loader", partial(DataLoader, dataset))
    for _ in make(BATCH, shuffle=True):
        pass


def held(dataset):
    if tensors := getattr(dataset, "tensors", None):
        return f"{format_bytes(sum(t.nbytes for t in tensors))} on {tensors[0].device}"
    if cache := getattr(dataset, "_cache", None):
        if cache.tiers.disk is not None:
            return f"{format_bytes(cache.tiers.disk.nbytes)} on disk"
        return f"{format_bytes(cache.tiers.ram.nbytes)} in RAM"
    if isinstance(dataset, Clips) and (contents := dataset._recordings.contents):
        return f"{format_bytes(contents._bytes.nbytes)} in RAM"
    return "nothing"


def main():
    default = Path(os.environ.get("NBGPU_TEST_DATA", "")) / "long-audio"
    root = Path(sys.argv[1]) if sys.argv[1:] else default
    paths = sorted(
        p for p in root.rglob("*") if p.suffix.lower() in (".flac", ".mp3", ".ogg", ".wav")
    )
    if not paths:
        sys.exit(f"There is no audio in {root}. Name a folder of it, or set NBGPU_TEST_DATA.")
    infos = [soundfile.info(str(path)) for path in paths[:: -(-len(paths) // MAX_FILES)]]
    librosa.load(infos[0].name, duration=1)  # its first call compiles
    with Targets() as targets, tempfile.TemporaryDirectory() as folder:
        one_clip(targets, infos)
        every_way(targets, infos, folder)


if __name__ == "__main__":
    main()

"""One use of each kind of disk cache, and the files that they read."""

import os
import wave
from pathlib import Path

import numpy as np
import PIL
import torch
import torchvision
from fastai.data.all import DataLoader as FastaiLoader
from torchvision.transforms import PILToTensor

from nbgpu.audio import Clips
from tests.feed.helpers import seed
from tests.release import sources

LIBRARIES = (np, PIL, torch, torchvision)  # the keys hold their versions
WORKING_FOLDER = Path("/proc/self/cwd")  # clips are keyed by absolute paths; this one never varies
MODIFIED_NS = 1_700_000_000 * 10**9


def write_files(*, blank=False):
    """Writes the data to the working folder. Blank files have the same sizes and times."""
    content = bytes(0 if blank else 7 * place % 251 for place in range(1200))
    Path("pixels.bin").write_bytes(content)
    with wave.open("sound.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(content)
    for name in ("pixels.bin", "sound.wav"):
        os.utime(name, ns=(MODIFIED_NS, MODIFIED_NS))


def fastai_loader(after_item=None):
    """fastai's basic loader: a `Pipeline` would put fastai's changing insides into the keys."""
    return FastaiLoader(sources.Pictures(PILToTensor()), bs=2, after_item=after_item)


def read_all(source):
    """A seeded pass over a function, a dataset or a loader."""
    seed(0)
    if isinstance(source, FastaiLoader):
        return list(source)
    read = source if callable(source) else source.__getitem__
    return [read(index) for index in range(sources.COUNT)]


SOURCES = {
    "function": lambda: sources.values_of_many_types,
    "method": lambda: sources.Scaled(3).read,
    "plain": lambda: sources.Pictures(PILToTensor()),
    "deferred": lambda: sources.Pictures(sources.flipping()),
    "paused-in-a-pipeline": lambda: sources.Doubled(sources.flipping()),
    "paused-in-a-function": lambda: sources.Jittered(PILToTensor()),
    "naming-nbgpu": sources.Spectrograms,
    "clips": lambda: Clips([WORKING_FOLDER / "sound.wav"] * sources.COUNT, seconds=0.01),
    "fastai-plain": fastai_loader,
    "fastai-paused": lambda: fastai_loader(sources.jitter_item),
}

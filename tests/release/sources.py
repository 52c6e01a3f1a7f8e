"""The user's code whose results the release cached. Its bytecode is in the keys: do not edit it.

Everything reads from the working folder, so that no key or record holds a path of one machine.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms

from nbgpu.audio import LogMel, read_clip

COUNT = 4


def picture(index):
    content = Path("pixels.bin").read_bytes()[12 * index : 12 * (index + 1)]
    return Image.frombytes("RGB", (2, 2), content)


def values_of_many_types(index):
    image = picture(index)
    pixels = np.array(image)
    return {
        "image": image,
        "arrays": (pixels.astype(np.int16), np.float32(pixels[0, 0, 0])),
        "transposed": torch.from_numpy(pixels).flatten(1).T,
        "plain": [index, 0.5, "text", image.tobytes(), None, Path("pixels.bin")],
    }


def jitter(pixels):
    return pixels + torch.randint(100, pixels.shape)


class Pictures(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.transform(picture(index)), index


class Doubled(Pictures):
    """Uses its pipeline's result, so the random steps cannot simply be put off to the end."""

    def __getitem__(self, index):
        return 2 * self.transform(picture(index)), index


class Jittered(Pictures):
    """Draws in a function that it calls, and for its first item not at all."""

    def __getitem__(self, index):
        pixels = self.transform(picture(index))
        if index:
            pixels = jitter(pixels)
        return pixels, index


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def read(self, index):
        return self.factor * np.array(picture(index), np.int64)


class Spectrograms(Dataset):
    """Names a function and a class of nbgpu's own, so that their homes are in its keys."""

    def __init__(self):
        # The window is in the key, and one of two frames is exact on any processor.
        self.log_mel = LogMel(8000, n_fft=8, win_length=2, hop_length=40, n_mels=1)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.log_mel(read_clip("sound.wav", index / 100, 0.01))


def flipping():
    return transforms.Compose([transforms.PILToTensor(), transforms.RandomHorizontalFlip()])


def jitter_item(item):
    pixels, label = item
    return jitter(pixels), label

import os
import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset


class Log:
    """Counts calls in every process. Only `log.append(...)` is used by the code under test."""

    def __init__(self, folder):
        self.path = Path(folder) / "calls.log"
        self.clear()

    def append(self, entry):
        with self.path.open("a") as file:
            file.write(f"{entry}\n")

    def clear(self):
        self.path.write_text("")

    def entries(self):
        return self.path.read_text().splitlines()


def write_images(folder, count, size=(20, 24)):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    paths = [str(folder / f"{index}.png") for index in range(count)]
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(path)
    return paths


def row(cached, tier):
    """The hits and items that the table shows for a tier."""
    hits, items = re.search(rf"^{tier} +([\d,]+) +([\d,]+)", repr(cached), re.M).groups()
    return int(hits.replace(",", "")), int(items.replace(",", ""))


def shared_bytes():
    """What all caches hold in RAM, as the kernel counts it."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        if os.path.lexists(link) and "memfd:nbgpu" in str(link.readlink()):
            total += link.stat().st_blocks * 512
    return total


class Numbers(Dataset):
    """Items of 72 bytes, unless they are made wider."""

    width = 16

    def __init__(self, length, width=16):
        self.length, self.width = length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        return torch.full((self.width,), float(index)), int(index), f"item {int(index)}"

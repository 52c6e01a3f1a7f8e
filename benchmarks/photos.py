"""Workload 4's dataset, over the photos in the folder on the command line or in NBGPU_TEST_DATA."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset


class Photos(Dataset):
    def __init__(self, length, size):
        folder = sys.argv[1] if sys.argv[1:] else os.environ.get("NBGPU_TEST_DATA", "") + "/flowers"
        self.paths = sorted(Path(folder).rglob("*.jp*g"))
        if not self.paths:
            sys.exit("Name a folder of JPEG photos, or set NBGPU_TEST_DATA.")
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        path = self.paths[index % len(self.paths)]
        image = Image.open(path).convert("RGB").resize((self.size, self.size))
        return {"image": torch.from_numpy(np.array(image)), "meta": path.name, "target": index}


def seconds_per_batch(loader):
    for _ in range(2):  # the first pass warms the page cache
        started = time.perf_counter()
        for _ in loader:
            pass
    return (time.perf_counter() - started) / len(loader)

"""`load` on workload 1's 70,000 PNGs, against one epoch of fastai's `from_folder`."""

import os
import tempfile
from pathlib import Path

from fastai.vision.all import ImageDataLoaders, Learner, PILImageBW
from torch import nn

import nbgpu
from benchmarks.common import Targets, fashion_pngs, side_by_side


def one_epoch(dls):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 30), nn.ReLU(), nn.Linear(30, 10))
    learn = Learner(dls, model)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)


def main():
    folder = fashion_pngs()
    for path in folder.rglob("*.png"):  # warm the page cache
        path.read_bytes()
    slow = ImageDataLoaders.from_folder(folder, bs=256, img_cls=PILImageBW)
    with Targets() as targets, tempfile.TemporaryDirectory() as scratch:

        def first_load():
            os.environ["NBGPU_CACHE"] = tempfile.mkdtemp(dir=Path(scratch))
            nbgpu.load(folder)

        seconds = side_by_side({"from_folder epoch": lambda: one_epoch(slow)}, rounds=1)
        seconds |= side_by_side(
            {"load": first_load, "cached": lambda: nbgpu.load(folder)}, rounds=3
        )
        fast = nbgpu.load(folder).dls(256)
        seconds |= side_by_side({"load's epoch": lambda: one_epoch(fast)}, rounds=3)
        for name, value in seconds.items():
            print(f"{name}: {value:.2f} s")
        epoch = seconds["from_folder epoch"]
        targets.check("first load / slow epoch", seconds["load"] / epoch, at_most=0.2)
        # About a second, where the slow epoch takes 33.
        targets.check("cached load / slow epoch", seconds["cached"] / epoch, at_most=0.035)


if __name__ == "__main__":
    main()

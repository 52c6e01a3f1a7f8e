"""`load`'s peak memory and time on Fashion-MNIST and on ten times as much, in each format.

Run as `python -m benchmarks.load_scaling [png] [npy] [csv]`. Linux only.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import nbgpu
from benchmarks.common import FASHION_MNIST, Targets, fashion_pngs


def png(target, copies):
    """Each class's folder is linked in several times, which needs no more disk."""
    for folder in fashion_pngs().glob("*/*"):
        (parent := target / folder.parent.name / folder.name).mkdir(parents=True)
        for copy in range(copies):
            (parent / str(copy)).symlink_to(folder)


def npy(target, copies):
    images, labels = fashion()
    np.save(target / "x.npy", np.tile(images[:, 0], (copies, 1, 1)))
    np.save(target / "y.npy", np.tile(labels, copies))


def csv(target, copies):
    images, labels = fashion()
    numerals = np.array([str(n) for n in range(256)], object)
    table = np.column_stack([labels, images.reshape(len(images), -1)])
    rows = "".join(",".join(numerals[row]) + "\n" for row in table)
    with (target / "train.csv").open("w") as file:
        file.write(",".join(["label", *(f"pixel{n}" for n in range(784))]) + "\n")
        file.writelines([rows] * copies)


def fashion():
    data = nbgpu.load(FASHION_MNIST, device="cpu")
    return [np.concatenate(p) for p in zip(data.train.tensors, data.valid.tensors, strict=True)]


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(path):
    """Seconds, the growth of peak memory, and the bytes stored."""
    load = nbgpu.load
    before, started = resident("VmRSS"), time.perf_counter()
    data = load(path, device="cpu", valid=0.2)
    seconds = time.perf_counter() - started
    splits = [split for split in (data.train, data.valid, data.test) if split is not None]
    return seconds, resident("VmHWM") - before, sum(t.nbytes for s in splits for t in s.tensors)


def in_new_process(path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, path).result()


def check(targets, write):
    runs = {"read": [], "cached": []}
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
            os.environ["NBGPU_CACHE"] = cache
            write(Path(folder), copies)
            runs["read"].append(in_new_process(folder))
            # The best of three, since a cached load can be too short to time once.
            runs["cached"].append(min(in_new_process(folder) for _ in range(3)))
    for kind, ((time_1, peak_1, stored_1), (time_10, peak_10, stored_10)) in runs.items():
        name = f"{write.__name__}, {kind}"
        print(
            f"{name}: {stored_1 / 1e6:.0f} MB in {time_1:.1f} s, peak {peak_1 / 1e6:.0f} MB; "
            f"{stored_10 / 1e6:.0f} MB in {time_10:.1f} s, peak {peak_10 / 1e6:.0f} MB"
        )
        growth = (peak_10 - peak_1) / (stored_10 - stored_1)  # the constant cancels
        targets.check(f"{name}: peak bytes for each byte stored", growth, at_most=1.2)
        targets.check(f"{name}: time at ten times the size", time_10 / time_1, at_most=13)


if __name__ == "__main__":
    formats = {write.__name__: write for write in (png, npy, csv)}
    with Targets() as targets:
        for name in sys.argv[1:] or formats:
            check(targets, formats[name])

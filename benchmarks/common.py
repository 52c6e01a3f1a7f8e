"""What the benchmarks share: side-by-side timing, targets, and workload 1's folder."""

import gzip
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from nbgpu._machine.host import usable_cores

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SCRATCH = Path(tempfile.gettempdir()) / "nbgpu-benchmarks"


def side_by_side(contenders, rounds=5):
    """Median seconds of each `{name: function}`, interleaved so that drift hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            started = time.perf_counter()
            function()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in times.items()}


class Targets:
    """Prints each figure beside its target; the process fails if one is missed."""

    def __enter__(self):
        self.missed = 0
        gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
        print(
            f"{usable_cores()} cores, {gpu}, "
            f"Python {platform.python_version()}, torch {torch.__version__}"
        )
        return self

    def check(self, label, value, *, at_most=None, at_least=None):
        met = value <= at_most if at_least is None else value >= at_least
        target = f"at most {at_most}" if at_least is None else f"at least {at_least}"
        print(f"{'ok    ' if met else 'MISSED'} {label}: {value:.3g} ({target})")
        self.missed += not met

    def __exit__(self, kind, *_):
        if kind is None and self.missed:
            sys.exit(1)


def fashion_pngs():
    """Fashion-MNIST as 70,000 PNGs in `{train,valid}/<class>/`, written once."""
    root = SCRATCH / "fashion-pngs"
    if root.exists():
        return root
    partial = root.with_suffix(".partial")
    write_fashion_pngs(partial)
    return partial.rename(root)


def write_fashion_pngs(root, training=60_000):
    """The first so many training images, and a sixth as many for validation."""
    for split, prefix, count in (("train", "train", training), ("valid", "t10k", training // 6)):
        images = _idx(f"{prefix}-images-idx3-ubyte.gz", header=16).reshape(-1, 28, 28)
        labels = _idx(f"{prefix}-labels-idx1-ubyte.gz", header=8)
        for index, (image, label) in enumerate(zip(images[:count], labels[:count], strict=True)):
            folder = root / split / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index}.png")


def _idx(name, header):
    data = gzip.decompress((FASHION_MNIST / name).read_bytes())
    return np.frombuffer(data, np.uint8, offset=header)

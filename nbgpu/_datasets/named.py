"""The datasets that `load` knows by name."""

import re
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from tarfile import TarError
from typing import NamedTuple

import numpy as np

from nbgpu._datasets import disk_cache
from nbgpu._datasets.contents import Contents, Request, Split
from nbgpu._errors import NbgpuError
from nbgpu._machine import host

STALL_SECONDS = 30


class Named(NamedTuple):
    """A named dataset: its description, its size in memory and its source."""

    about: str
    nbytes: int
    downloader: str | None  # its class in torchvision.datasets


DATASETS = {
    "mnist": Named("70,000 handwritten digits, 28×28", 70_000 * (784 + 8), "MNIST"),
    "fashion-mnist": Named("70,000 clothes, 28×28", 70_000 * (784 + 8), "FashionMNIST"),
    "kmnist": Named("70,000 Japanese characters, 28×28", 70_000 * (784 + 8), "KMNIST"),
    "cifar10": Named("60,000 photos in 10 classes, 32×32", 60_000 * (3072 + 8), "CIFAR10"),
    "cifar100": Named("60,000 photos in 100 classes, 32×32", 60_000 * (3072 + 8), "CIFAR100"),
    "digits": Named("1,797 handwritten digits, 8×8", 1797 * (64 + 8), None),
}


def find(text: str) -> str | None:
    """The name meant by `MNIST`, `fashion_mnist` or `CIFAR-10`; None for a path."""
    if text in DATASETS:
        return text
    if Path(text).exists():
        return None
    plain = text.lower().translate(str.maketrans("", "", "-_ "))
    return next((name for name in DATASETS if name.replace("-", "") == plain), None)


def is_local(name: str) -> bool:
    """Whether it loads without a download."""
    return DATASETS[name].downloader is None or _entry(name).exists()


def read(name: str, request: Request) -> Contents:
    """Read a named dataset from the cache, downloading it the first time."""
    if request.label is not None or request.features:
        raise NbgpuError(f"{name} comes with its labels. Leave label= and features= out.")
    request.ensure_room(DATASETS[name].nbytes)
    contents = _digits() if name == "digits" else disk_cache.read(_entry(name), request)
    if contents is None:
        contents = _download(name)
        disk_cache.write(_entry(name), contents)
    if Path(request.source).exists():
        contents.notes.append(
            f"Loaded the named dataset {name}. For the folder of that name here, pass './{name}'."
        )
    return contents


def _entry(name: str) -> Path:
    return disk_cache.cache_root() / "named" / f"{name}.safetensors"


def _digits() -> Contents:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    return Contents({"train": Split(images, digits.target.astype(np.int64))}, list("0123456789"))


def _download(name: str) -> Contents:
    from torchvision import datasets

    downloader, splits = getattr(datasets, DATASETS[name].downloader or ""), {}
    # A fresh folder: torchvision takes a half-unpacked file of an earlier try for a whole one.
    with downloading(name), tempfile.TemporaryDirectory(prefix="nbgpu-") as folder:
        for split in ("train", "valid"):
            dataset = downloader(folder, train=split == "train", download=split == "train")
            images, labels = np.asarray(dataset.data), np.asarray(dataset.targets, np.int64)
            images = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
            splits[split] = Split(np.ascontiguousarray(images), labels)
    return Contents(splits, list("0123456789" if name == "mnist" else dataset.classes))


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Guard a download: refuse while offline, give up on a stalled server, explain a failure."""
    if host.offline():
        raise NbgpuError(
            f"NBGPU_OFFLINE forbids downloading {name}. Unset it, or load the path of a copy."
        )
    patience = socket.getdefaulttimeout()
    socket.setdefaulttimeout(patience or STALL_SECONDS)  # torchvision would wait for ever
    try:
        yield
    except (OSError, RuntimeError, HTTPException, EOFError, TarError) as error:
        # torchvision reports every mirror that it tried, the last one last.
        reason = str(error).strip().rpartition("\n")[2]
        reason = re.sub(r"<urlopen error |\[Errno -?\d+\] |[>.]$", "", reason)
        raise NbgpuError(
            f"{name} could not be downloaded: {reason}. "
            + (
                "Try later, as its server may be down"
                if "HTTP" in reason
                else "Turn on Internet and try again"
            )
            + ", or load the path of a copy."
        ) from error
    finally:
        socket.setdefaulttimeout(patience)

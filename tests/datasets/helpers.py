import re
import warnings

import numpy as np
import pytest
from PIL import Image

import nbgpu
from nbgpu._errors import NbgpuWarning


def load(path, **options):
    """On the CPU, and without a warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", NbgpuWarning)
        return nbgpu.load(path, device="cpu", **options)


def load_warned(path, about, **options):
    with pytest.warns(NbgpuWarning, match=re.escape(about)):
        return nbgpu.load(path, device="cpu", **options)


def refusal(path, **options):
    with pytest.raises(nbgpu.NbgpuError) as caught:
        load(path, **options)
    return str(caught.value)


def served(split):
    """The whole split as one batch."""
    return next(iter(split.loader(len(split))))


def write(root, files):
    """`{name: contents}`, where a number is a 4×4 image of that grey."""
    for name, contents in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, int):
            Image.fromarray(np.full((4, 4), contents, np.uint8)).save(path)
        else:
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return root


def greys(data):
    """`{split: [(grey, class name)]}` for images made by `write`."""
    found = {}
    for name in ("train", "valid", "test"):
        if (split := getattr(data, name)) is not None:
            x, *labels = split.tensors
            names = [data.classes[n] for n in labels[0]] if labels else [None] * len(x)
            found[name] = list(zip(x[:, 0, 0, 0].tolist(), names, strict=True))
    return found

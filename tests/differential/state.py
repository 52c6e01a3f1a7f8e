"""A record of the user's objects, to show that applying a fix leaves them alone."""

import itertools
import random
import types

import numpy as np
import pandas as pd
import torch

_LIBRARIES = ("torch", "torchvision", "albumentations", "types")
# Albumentations notes each call's draws on the step. A global log counts every reading, ours too.
_SCRATCH = {"params", "STATS"}


def snapshot(module, loader):
    """Maps the path of everything that the module and the loader hold to a comparable value."""
    found = {
        "random": random.getstate(),
        "np.random": [np.asarray(part).tobytes() for part in np.random.get_state()],
        "torch.random": torch.get_rng_state().numpy().tobytes(),
    }
    seen = {}  # holds the objects too, so that no id is used twice

    def visit(path, value):
        if (content := _content(value)) is not None:
            found[path] = content
            return
        found[path] = id(value)
        if id(value) not in seen:
            seen[id(value)] = value
            for name, part in _parts(value, module.__name__).items():
                visit(f"{path}.{name}", part)

    for name, value in _public(vars(module)).items():
        visit(name, value)
    visit("loader", loader)
    for place, fastai_loader in enumerate(getattr(loader, "loaders", [loader])):
        visit(f"loader[{place}].rng", vars(fastai_loader).get("rng"))
    return found


def altered(before, after):
    return sorted(path for path in before | after if before.get(path) != after.get(path))


def _content(value):
    """The state of something that holds no other objects of interest."""
    match value:
        case int() | float() | str() | None | itertools.count():
            return repr(value)
        case np.ndarray() | pd.DataFrame() | torch.Tensor():
            return id(value), tuple(value.shape), np.asarray(value).tobytes()
        case np.random.Generator():
            return value.bit_generator.state
        case random.Random():
            return value.getstate()
        case torch.Generator():
            return value.get_state().numpy().tobytes()
        case list() if len(value) > 20:  # records
            return id(value), repr(value)
    return None


def _parts(value, home):
    match value:
        case dict():
            return value
        case list() | tuple():
            return dict(enumerate(value))
        case types.FunctionType():
            cells = (value.__closure__ or ()) if value.__module__ == home else ()
            return {place: cell.cell_contents for place, cell in enumerate(cells)}
        case type():
            return _public(vars(value)) if value.__module__ == home else {}
    if type(value).__module__.split(".")[0] in (home, *_LIBRARIES):
        return _public(getattr(value, "__dict__", {})) | {"__class__": type(value)}
    return {}


def _public(names):
    return {k: v for k, v in names.items() if not k.startswith("__") and k not in _SCRATCH}

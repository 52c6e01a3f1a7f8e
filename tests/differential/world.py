"""Runs a case's program, with fixes or without, and notes what it serves."""

import gc
import random
import sys
import tempfile
import time
import types
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import nbgpu
from tests.differential import paths, pictures, program, snippets, state
from tests.differential.cases import EPOCHS, TAKE_BATCH_AUGMENT
from tests.differential.samples import samples_of

PASSES = 2


@dataclass
class Served:
    epochs: list = field(default_factory=list)  # of batches, which are lists of samples
    worker_settings: list = field(default_factory=list)  # for each epoch
    paths: set = field(default_factory=set)  # the quick ones that its epochs took
    altered: list = field(default_factory=list)  # the user's objects that fixing changed


def import_libraries():
    """Imports what the programs use, and hides it from the collections that each case makes."""
    with warnings.catch_warnings(action="ignore"):
        exec(snippets.PRELUDE, {"__file__": __file__})
    gc.freeze()


def real_fix(name, source, case, folder):
    options = {}
    if name in TAKE_BATCH_AUGMENT and case.batch_augment is not ...:
        options["batch_augment"] = case.batch_augment
    match name:
        case "preload" if case.shrink:
            return nbgpu.preload(source, shrink=pictures.SHRUNK_SIDE, **options)
        case "cache(folder)":
            return nbgpu.cache(source, folder=folder)
        case "cache(gpu)":
            return nbgpu.cache(source, gpu="1MB", **options)
        case "echo":
            return nbgpu.echo(source, passes=PASSES)
        case "tune":
            return nbgpu.tune(source, seconds=0.4 if case.slow else 0.02)
    return getattr(nbgpu, name)(source, **options)


def run(case, fix=None):
    """Trains for a few epochs. `fix` is like `real_fix`; without it the loader is the plain one."""
    served = Served()
    with _imported(case if fix else replace(case, shrink=False)) as module:
        loader = _loader(case, module, fix, served)
        for epoch in range(EPOCHS):
            for place, change in enumerate(case.changes):
                if change.epoch == epoch and change.kind == "reopen":
                    loader = _loader(case, module, fix, served)
                elif change.epoch == epoch and not change.midway:
                    _change(case, module, place, loader)
            if case.sampler == "distributed":
                loader.sampler.set_epoch(epoch)
            if case.hidden == "clock":
                time.sleep(0.1)
            served.worker_settings.append(_worker_settings(loader))
            with paths.noted(served.paths):
                served.epochs.append(_epoch(case, module, loader, epoch))
    return served


def census(case):
    """Every item by its id, as it is at first and after each change."""
    case = replace(
        case,
        sampler="in order",
        drop_last=False,
        workers=0,
        persistent=False,
        slow=False,
        shrink=False,
        batch_size=64,
    )
    with _imported(case) as module:
        if case.worker_init.startswith("sets"):
            module.Data.offset = 50
        loader = _loader(case, module, None, Served())

        def read():
            return {s["id"]: s for batch in loader for s in samples_of(batch, case)}

        versions = [read()]
        for place, change in enumerate(case.changes):
            if change.kind in ("num_workers", "extra iter", "reopen"):
                versions.append(versions[-1])
            else:
                _change(case, module, place, loader)
                versions.append(read())
        return versions


@contextmanager
def _imported(case):
    """The case's module, from a file of its own, since the fixes read source code."""
    with tempfile.TemporaryDirectory(prefix="case") as folder:
        path, text = Path(folder, "training.py"), program.source(case)
        path.write_text(text)
        module = sys.modules["training"] = types.ModuleType("training")
        module.__file__ = str(path)
        random.seed(case.number)
        np.random.seed(case.number)
        torch.default_generator.manual_seed(case.number)
        try:
            exec(compile(text, str(path), "exec"), vars(module))
            yield module
        finally:
            del sys.modules["training"]


def _loader(case, module, fix, served):
    def fixed(names, source):
        for name in names:
            before = state.snapshot(module, users)
            source = fix(name, source, case, module.ROOT / "cache")
            served.altered += state.altered(before, state.snapshot(module, users))
        return source

    names = case.fixes if fix else ()
    if names and case.on_dataset:
        users = module.dataset
        data, names = fixed(names[:1], users), names[1:]
        own = case.on_dataset == "loader()" and hasattr(data, "loader")
        loader = module.make_loader(data, (lambda d, **kw: d.loader(**kw)) if own else DataLoader)
    else:
        loader = users = module.make_loader(module.dataset, DataLoader)
    loader = fixed(names, loader)
    return loader.train if case.fastai == "DataLoaders" else loader


def _change(case, module, place, loader):
    target = loader.dataset if case.through_loader else module.base
    getattr(module, f"change_{place}")(target, loader)


def _epoch(case, module, loader, epoch):
    batches = []
    for batch in loader:
        batches.append(samples_of(batch, case))
        if case.loop_draws:
            torch.rand(1)  # as dropout does
        for place, change in enumerate(case.changes):
            if change.midway and change.epoch == epoch and len(batches) == 1:
                _change(case, module, place, loader)
    return batches


def _worker_settings(loader):
    settings = getattr(loader, "fake_l", loader)  # where fastai keeps them
    return getattr(settings, "num_workers", None), getattr(settings, "persistent_workers", None)

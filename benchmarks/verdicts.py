"""Is the verdict right, and does its fix gain what it predicts?

    NBGPU_TEST_DATA=folder python -m benchmarks.verdicts [loops] [unseen_loops] [names]

Each loop in the two TOML files runs in a fresh process. Where the verdict has a fix, its code
is run as written and the loop is timed again, with one-off loading aside, as `compare` does.
"""

import gc
import os
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import nbgpu
from benchmarks.common import Targets, fashion_pngs
from benchmarks.planted import (
    chosen_cases,
    has_planted_line,
    in_fresh_process,
    notebook_for,
    top_finding,
)
from nbgpu._machine.host import usable_cores
from nbgpu._show.comparison import NOISE
from nbgpu._stores.preload.store import PreloadedData

PRELUDE = """\
import gc, io, select, subprocess, time
import numpy as np, pandas as pd, soundfile as sf, torch
import torch.nn.functional as F, torchvision.transforms as T
from PIL import Image, ImageFilter
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
import nbgpu

def photos(): return sorted(data.glob("flowers/*/*/*.jpg"))
def recordings(folder): return sorted((data / folder).rglob("*.ogg"))
def mlp(inputs, hidden, outputs=10):
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    return nn.Sequential(nn.Flatten(), *layers)
def cnn(channels, width=8):
    layers = nn.Conv2d(channels, width, 3, 2), nn.ReLU(), nn.Conv2d(width, width, 3, 2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), mlp(width, 16))
def batches(count, features, size=64):
    ready = [(torch.rand(size, features), torch.randint(10, (size,))) for _ in range(count)]
    return DataLoader(ready, batch_size=None)

class Arrays(Dataset):
    def __init__(self, rows, features): self.x = np.random.rand(rows, features).astype("float32")
    def __len__(self): return len(self.x)
    def __getitem__(self, i): return self.x[i], i % 10

def step(model, x, y):
    if not hasattr(model, "optimizer"):
        model.optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    loss = F.cross_entropy(model(x), y)
    model.optimizer.zero_grad()
    loss.backward()
    model.optimizer.step()
    return loss
def fit(model, batches, epochs=3):
    for epoch in range(epochs):
        for x, y in batches:
            step(model, x, y)
step(mlp(1, 1), torch.zeros(1, 1), torch.tensor([0]))
"""


class Result(NamedTuple):
    run: nbgpu.Run
    top: nbgpu.Finding
    trial_seconds: float
    gain: float | None = None  # measured after running the fix
    kept_bytes: int = 0


def judge(case):
    names = {
        "data": Path(os.environ["NBGPU_TEST_DATA"]),
        "cores": usable_cores(),
        "png_folder": lambda: _some_pngs(Path(pngs)),
    }
    with tempfile.TemporaryDirectory() as pngs, notebook_for(case, PRELUDE, **names) as notebook:
        # Or the first steps' warm-up, which the later runs skip, would pass for the fix's gain.
        notebook.watch_loop(seconds=0.3, try_fixes=False)
        began = time.perf_counter()
        before = notebook.watch_loop()
        result = Result(before, top_finding(before), time.perf_counter() - began - before.seconds)
        if not result.top.fix:
            return result
        notebook.run("fix", result.top.fix)
        if "cache" in result.top.fix:  # the prediction is of a filled one
            notebook.watch_loop(try_fixes=False)
        gain = before.seconds / _seconds_with_the_fix(notebook)
        return result._replace(gain=gain, kept_bytes=_preloaded_bytes())


def _seconds_with_the_fix(notebook):
    """The median of three runs, but with the first one's starts: the later ones check less."""
    runs = [notebook.watch_loop(try_fixes=False)._read() for _ in range(3)]
    starts = [(run.training + run.validation).startup - run.one_off_seconds for run in runs]
    rest = [run.seconds - (run.training + run.validation).startup for run in runs]
    return starts[0] + statistics.median(rest)


def _preloaded_bytes():
    gc.collect()
    stored = [each.storage for each in gc.get_objects() if type(each) is PreloadedData]
    blocks = [block for each in stored for block in getattr(each, "_blocks", ())]
    return sum(map(len, blocks)) + sum(t.nbytes for each in stored for t in each.tensors)


def _stated_bytes(finding):
    stated = re.search(
        r"keeps it in RAM: (?:about|an estimated) ([\d.]+) (\w?)B", finding.advice or ""
    )
    return stated and float(stated[1]) * {"": 1, "k": 1e3, "M": 1e6, "G": 1e9}[stated[2]]


def _some_pngs(root):
    for path in sorted(fashion_pngs().glob("*/*/*0.png")):
        copy = root / path.relative_to(fashion_pngs())
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    return root


def check(targets, cases):
    causes, lines, gains, errors, needless = [], [], [], [], 0
    sizes, trials = [], []
    for name, case in cases.items():
        run, top, trial_seconds, gain, kept_bytes = in_fresh_process(judge, case)
        trials.append(trial_seconds)
        causes.append(top.cause == case["cause"] and case.get("says", "") in top.message)
        right = causes[-1]
        if has_planted_line(case):
            lines.append("# planted" in (top.source or ""))
            right &= lines[-1]
        if case["cause"] == "compute_bound":
            needless += any(f.fix or (f.advice and f is not top) for f in run.findings)
        words = ""
        if gain:
            gains.append(gain)
            words = " ".join([*sorted(set(re.findall(r"nbgpu\.(\w+)", top.fix))), f"{gain:.1f}x"])
        if top.speedup and gain:
            errors.append(abs(top.speedup / gain - 1))
            words += f", {'predicted' if top._is_tried else 'estimated'} {top.speedup:.1f}x"
        if kept_bytes and (stated := _stated_bytes(top)):
            sizes.append(abs(stated / kept_bytes - 1))
            words += f", size off by {sizes[-1]:.0%}"
        print(
            f"{name:<42}{top.cause:<16}{top.share:>4.0%}  {trial_seconds:.1f} s  {words}",
            flush=True,
        )
        if not right:
            print(f"WRONG: expected {case['cause']}\n{run}\n")
    targets.check(f"top cause right, of {len(causes)}", statistics.mean(causes), at_least=0.9)
    if lines:
        targets.check(f"line right, of {len(lines)}", statistics.mean(lines), at_least=0.9)
    targets.check("healthy loops given a fix", needless, at_most=0)
    if gains:
        gained = statistics.mean(gain > NOISE for gain in gains)
        targets.check(f"fixes that gain, of {len(gains)}", gained, at_least=1)
    if errors:
        label = f"median error of {len(errors)} predictions"
        targets.check(label, statistics.median(errors), at_most=0.15)
    if sizes:
        targets.check(f"largest error of {len(sizes)} sizes", max(sizes), at_most=0.25)
    targets.check("longest time in trying fixes, s", max(trials), at_most=10)


def main():
    os.environ["TQDM_DISABLE"] = "1"
    with Targets() as targets:
        for file, cases in chosen_cases("loops", "unseen_loops"):
            print(f"\n{file}")
            check(targets, cases)


if __name__ == "__main__":
    main()

"""Is the verdict right, and does its fix gain what it predicts?

    NBGPU_TEST_DATA=folder python -m benchmarks.verdicts [loops] [unseen_loops] [names]

Each loop in the two TOML files runs in a fresh process. Where the verdict has a fix, its code
is run as written and the loop is timed again, three times, since it is then short.
"""

import os
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import Targets, fashion_pngs
from benchmarks.planted import (
    chosen_cases,
    has_planted_line,
    in_fresh_process,
    notebook_for,
    top_finding,
)
from nbgpu._machine.host import usable_cores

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


def judge(case):
    """The loop's top finding, and the gain measured after running its fix."""
    names = {
        "data": Path(os.environ["NBGPU_TEST_DATA"]),
        "cores": usable_cores(),
        "png_folder": lambda: _some_pngs(Path(pngs)),
    }
    with tempfile.TemporaryDirectory() as pngs, notebook_for(case, PRELUDE, **names) as notebook:
        before = notebook.watch_loop()
        top = top_finding(before)
        if not top.fix:
            return before, top, None
        notebook.run("fix", top.fix)
        after = statistics.median(notebook.watch_loop().seconds for _ in range(3))
        return before, top, before.seconds / after


def _some_pngs(root):
    for path in sorted(fashion_pngs().glob("*/*/*0.png")):
        copy = root / path.relative_to(fashion_pngs())
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    return root


def check(targets, cases):
    causes, lines, gains, errors, needless = [], [], [], [], 0
    for name, case in cases.items():
        run, top, gain = in_fresh_process(judge, case)
        causes.append(top.cause == case["cause"] and case.get("says", "") in top.message)
        right = causes[-1]
        if has_planted_line(case):
            lines.append("# planted" in (top.source or ""))
            right &= lines[-1]
        if case["cause"] == "compute_bound":
            needless += any(finding.fix or finding.advice for finding in run.findings)
        words = ""
        if gain:
            gains.append(gain)
            words = f"measured {gain:.1f}x"
        if top.speedup:
            errors.append(abs(top.speedup / gain - 1))
            words += f", predicted {top.speedup:.1f}x"
        print(f"{name:<42}{top.cause:<16}{top.share:>4.0%}  {words}", flush=True)
        if not right:
            print(f"WRONG: expected {case['cause']}\n{run}\n")
    targets.check(f"top cause right, of {len(causes)}", statistics.mean(causes), at_least=0.9)
    if lines:
        targets.check(f"line right, of {len(lines)}", statistics.mean(lines), at_least=0.9)
    targets.check("healthy loops given a fix", needless, at_most=0)
    if gains:
        gained = statistics.mean(gain > 1.1 for gain in gains)
        targets.check(f"fixes that gain a tenth or more, of {len(gains)}", gained, at_least=0.9)
    if errors:
        label = f"median error of {len(errors)} predictions"
        targets.check(label, statistics.median(errors), at_most=0.2)


def main():
    os.environ["TQDM_DISABLE"] = "1"
    with Targets() as targets:
        for file, cases in chosen_cases("loops", "unseen_loops"):
            print(f"\n{file}")
            check(targets, cases)


if __name__ == "__main__":
    main()

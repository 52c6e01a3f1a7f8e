"""Is the verdict right on a T4?

    python -m tests.simcuda -m benchmarks.gpu_verdicts [gpu_loops] [unseen_gpu_loops] [names]

Each loop in the two TOML files runs in a fresh process on the simulated card, once with 2 cores
and once with 4. On a machine that has fewer, the loop and nbgpu are only told that there are 4.
"""

import linecache
import multiprocessing
import os
import statistics
import sys
import tempfile
import tomllib
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbgpu
from benchmarks.common import Targets
from tests import simcuda

PRELUDE = """\
import gc, io, subprocess, sys, time
import numpy as np, torch, torchvision
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
import nbgpu

def resnet(): return torchvision.models.resnet18(num_classes=10).cuda()
def mlp(width, layers=3):
    hidden = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10)).cuda()
def ready(count, *shape, device="cpu", pin=False):
    x, y = torch.zeros(shape, device=device), torch.zeros(shape[0], dtype=int, device=device)
    return DataLoader([(x.pin_memory(), y.pin_memory()) if pin else (x, y)] * count, None)

class Jpegs(Dataset):
    def __init__(self, length, stored, size):
        self.length, self.size, self.file = length, size, scratch / f"{stored}.jpg"
        Image.effect_noise((stored, stored), 40).convert("RGB").save(self.file)
    def __len__(self): return self.length
    def __getitem__(self, i):
        image = Image.open(self.file).resize((self.size, self.size), Image.NEAREST)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1), i % 10

def step(model, x, y, non_blocking=False):
    if not hasattr(model, "optimizer"):
        model.optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    x, y = x.to("cuda", non_blocking=non_blocking), y.to("cuda", non_blocking=non_blocking)
    loss = F.cross_entropy(model(x.float()), y)
    model.optimizer.zero_grad()
    loss.backward()
    model.optimizer.step()
    return loss
def fit(model, loader, epochs=1, non_blocking=False):
    for epoch in range(epochs):
        for x, y in loader:
            step(model, x, y, non_blocking)
step(mlp(1), torch.zeros(1, 1), torch.tensor([0]))
"""


def watch(case, cores):
    """The run of a case's loop."""
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)  # as in a notebook
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.sched_getaffinity = lambda process: set(range(cores))
    card = simcuda.settings(compute_values=False, throttle_reasons=case.get("throttle", 0x4))
    with tempfile.TemporaryDirectory() as folder, card:
        names = {"__name__": "notebook", "scratch": Path(folder), "cores": cores}

        def run(name, source):
            path = Path(folder, f"{name}.py")
            path.write_text(source)
            linecache.checkcache(str(path))
            exec(compile(source, path, "exec"), names)

        run("prelude", PRELUDE)
        run("setup", case["setup"])
        with nbgpu.watch(show=False) as watched:
            run("loop", case.get("loop", "fit(model, loader)"))
        run("cleanup", case.get("cleanup", ""))
    return watched


def check(targets, cases, cores):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torchvision", "nbgpu._run"])
    right = []
    for name, case in cases.items():
        with ProcessPoolExecutor(1, context) as pool:
            run = pool.submit(watch, case, cores).result()
        top = run.findings[0] if run.findings else nbgpu.Finding("too short", 0)
        has_line = "# planted" in case["setup"] + case.get("loop", "")
        right.append(top.cause == case["cause"])
        busy = "unused" if run.gpu_utilization is None else f"{run.gpu_utilization:.0%} busy"
        line = "  WRONG LINE" if has_line and "# planted" not in (top.source or "") else ""
        print(f"{name:<44}{busy:>10}  {top.cause:<16}{top.share:>4.0%}{line}", flush=True)
        if line or not right[-1]:
            print(f"Expected {case['cause']}\n{run}\n")
    label = f"top cause right, of {len(right)}, with {cores} cores"
    targets.check(label, statistics.mean(right), at_least=0.95)


def main():
    if not simcuda.is_installed():
        sys.exit("Run this as: python -m benchmarks gpu_verdicts")
    with Targets() as targets:
        for file in ("gpu_loops", "unseen_gpu_loops"):
            cases = tomllib.loads(Path(__file__).with_name(f"{file}.toml").read_text())
            if sys.argv[1:] and file not in sys.argv:
                cases = {name: case for name, case in cases.items() if name in sys.argv}
            for cores in (2, 4) if cases else ():
                print(f"\n{file}.toml")
                check(targets, cases, cores)


if __name__ == "__main__":
    main()

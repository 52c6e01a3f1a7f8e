"""`tune_step` on a GPU, beside a plain loop and `torch.compile(mode="reduce-overhead")`.

The batches are made up, and on the card already, so that only the step is timed.
"""

import copy
import sys
import time
from functools import partial

import torch
import torchvision
from torch import nn
from torch.nn.functional import cross_entropy

import nbgpu
from benchmarks.common import Targets, side_by_side
from nbgpu._machine.accelerator import half_precision


def by_hand(model, half=None, *, compiles=False, **flags):
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), **flags)
    scaler = torch.amp.GradScaler(enabled=half == torch.float16)
    run = torch.compile(model, mode="reduce-overhead") if compiles else model

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cuda", half, enabled=half is not None):
            loss = cross_entropy(run(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def run_on(batches, step):
    for batch in batches:
        step(batch)


def measure(targets, name, model, shape, *, steps, aim, mixed_precision=False):
    print(f"\n{name}")
    model = model.cuda()
    labels = torch.arange(shape[0], device="cuda") % 10
    batches = [(torch.randn(shape, device="cuda"), labels) for _ in range(4)] * (steps // 4)
    half = half_precision(labels.device) if mixed_precision else None

    def tuned():
        own = copy.deepcopy(model)
        options = {"optimizer": torch.optim.AdamW(own.parameters())}
        return nbgpu.tune_step(own, batches, cross_entropy, mixed_precision=bool(half), **options)

    makers = {
        "plain": partial(by_hand, model),
        "tune_step": tuned,
        "reduce-overhead": partial(by_hand, model, half, compiles=True, fused=True),
    }
    runs = {}
    for label, make in makers.items():
        started = time.perf_counter()
        try:
            run = partial(run_on, batches, make())
            side_by_side({label: run}, 1)
        except Exception as error:
            if label != "reduce-overhead":  # which needs Triton, and a C compiler
                raise
            print(f"       {label} failed: {type(error).__name__}: {str(error)[:200]}")
            continue
        runs[label] = run
        print(f"       {label}: {time.perf_counter() - started:.1f} s to set up and warm up")
    seconds = side_by_side(runs)
    for label, value in seconds.items():
        print(f"       {label}: {value / steps * 1e3:.3f} ms, {seconds['plain'] / value:.2f}x")
    targets.check("plain over tune_step", seconds["plain"] / seconds["tune_step"], at_least=aim)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        sys.exit()
    hidden = nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    mlp, resnet = nn.Sequential(*hidden, nn.Linear(128, 10)), torchvision.models.resnet50()
    with Targets() as targets:
        measure(targets, "A small MLP", mlp, (64, 784), steps=400, aim=3)
        shape = 32, 3, 224, 224
        measure(targets, "ResNet-50", resnet, shape, steps=8, aim=1.5, mixed_precision=True)

"""Real augmentation, side by side: the user's loader, its rivals, `preload`, and the limit.

On a GPU the model is a ResNet-18 in half precision. On a CPU it is one small layer, since any more
would hide the loaders. Rivals that are not installed are left out. Names choose workloads:

python -m benchmarks.augmentation [jitter] [affine] [rand_augment] [small]
"""

import sys
from functools import partial

import torch
from torch import nn
from torchvision.models import resnet18

import nbgpu
from benchmarks.common import Targets, side_by_side
from benchmarks.rivals import WORKLOADS

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
PHOTOS = 2048 if ON_GPU else 512
PRELOADED = "torchvision", "Albumentations"


def network():
    if ON_GPU:
        return resnet18(num_classes=10).to(DEVICE)
    return nn.Sequential(nn.Conv2d(3, 10, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def epoch(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for x, y in batches:
        x, y = x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True)
        with torch.autocast(DEVICE.type, enabled=ON_GPU):
            loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def installed(makers):
    loaders = {}
    for name, make in makers.items():
        try:
            loaders[name] = make()
        except ImportError as error:
            print(f"       {name} is left out: {error}")
    return loaders


def compare(targets, workload):
    print(f"\n{workload.__name__}. {workload.__doc__}")
    rivals = installed(workload(DEVICE, PHOTOS))
    ours = {f"nbgpu on {name}": nbgpu.preload(rivals[name]) for name in PRELOADED if name in rivals}
    limit = [(x.to(DEVICE), y.to(DEVICE)) for x, y in rivals["torchvision"]]
    model, loaders = network(), {**rivals, **ours, "the limit": limit}
    epochs = {name: partial(epoch, model, loader) for name, loader in loaders.items()}
    side_by_side(epochs, rounds=1)  # starts the workers
    seconds, images = side_by_side(epochs, rounds=3), sum(len(y) for _, y in limit)
    for name, time in seconds.items():
        over = time / seconds["the limit"]
        print(f"       {name:24} {images / time:9,.0f} images/s {over:7.2f}× the limit")
    for name in ours:
        best = min(seconds[rival] for rival in rivals)
        targets.check(f"{name}, faster than the best rival by", best / seconds[name], at_least=1)
        if ON_GPU:
            over = seconds[name] / seconds["the limit"]
            targets.check(f"{name}, over the limit", over, at_most=1.15)


if __name__ == "__main__":
    with Targets() as targets:
        for workload in WORKLOADS:
            if workload.__name__ in sys.argv[1:] or not sys.argv[1:]:
                compare(targets, workload)

"""The loader alone: one shuffled pass over Fashion-MNIST's 60,000 uint8 images, batch 256."""

from collections import deque

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, TensorDataset

import nbgpu
from benchmarks.common import FASHION_MNIST, Targets, side_by_side


def one_pass(loader):
    return lambda: deque(loader, maxlen=0)


def main():
    x, y = nbgpu.load(FASHION_MNIST).train.tensors
    plain = DataLoader(TensorDataset(x, y), 256, shuffle=True)
    table = TensorDict({"x": x, "y": y}, [len(x)])

    def index_tensordict():
        for rows in torch.randperm(len(x), device=x.device).split(256):
            table[rows]

    seconds = side_by_side(
        {
            "DataLoader(TensorDataset)": one_pass(plain),
            "DataLoader(tensordict)": one_pass(
                DataLoader(table, 256, shuffle=True, collate_fn=lambda batch: batch)
            ),
            "tensordict, indexed directly": index_tensordict,
            "preloaded": one_pass(nbgpu.preload(plain)),
        },
        rounds=15,
    )
    ours = seconds.pop("preloaded")
    with Targets() as targets:
        print(f"preloaded {ours * 1e3:.1f} ms a pass")
        for name, theirs in seconds.items():
            target = 3 if "tensordict" in name else 25
            targets.check(
                f"gain over {name}, {theirs * 1e3:.0f} ms", theirs / ours, at_least=target
            )


if __name__ == "__main__":
    main()

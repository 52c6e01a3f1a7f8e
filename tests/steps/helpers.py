import torch
from torch import nn
from torch.utils.data import TensorDataset


def data(count=70):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, 4, generator=generator)
    return TensorDataset(x, torch.randint(3, (count,), generator=generator))


def net(dropout=0.5, width=8):
    layers = [nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(dropout), nn.Linear(width, 3)]
    return nn.Sequential(*layers)


def limited(model, most, error=None):
    """Runs out of memory, or raises `error`, on more than `most` samples."""

    def check(_, inputs):
        if len(inputs[0]) > most:
            raise error or torch.OutOfMemoryError("CUDA out of memory.")

    model.register_forward_pre_hook(check)
    return model

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from nbgpu._steps.tuning.recipe import OPTIONS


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


def only(*options):
    """A `force` that keeps these options, and tries no other."""
    return {option: option in options for option in OPTIONS}


def images(count=40):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, 3, 6, 6, generator=generator)
    return TensorDataset(x, torch.randint(3, (count,), generator=generator))


def convnet(dropout=0.0):
    body = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*body, nn.Dropout(dropout), nn.Linear(64, 3))


def texts(count=40, width=32, longest=12):
    """Token ids that are padded with 0, and labels."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, 20, (count, width), generator=generator)
    lengths = torch.randint(1, longest + 1, (count, 1), generator=generator)
    return TensorDataset(ids * (torch.arange(width) < lengths), lengths[:, 0] % 3)


class Reader(nn.Module):
    """Averages a text's embeddings: over its tokens, or if it is careless over the padding too."""

    def __init__(self, *, is_careless=False, dropout=0.0):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(20, 4), nn.Dropout(dropout), nn.Linear(4, 3)
        self.is_careless = is_careless

    def forward(self, ids):
        real = (ids >= 0 if self.is_careless else ids != 0)[..., None]
        return self.head((self.drop(self.embed(ids)) * real).sum(1) / real.sum(1))


def plain_step(model, optimizer, loss_fn=cross_entropy, max_grad_norm=None):
    device = next(model.parameters()).device

    def step(batch):
        x, y = (part.to(device) for part in batch)
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        return loss.detach()

    return step


def train(step, loader, epochs=2, after_step=None, after_epoch=None):
    """The losses of a seeded training."""
    torch.manual_seed(1)
    losses = []
    for epoch in range(epochs):
        for batch in loader:
            losses.append(step(batch))
            if after_step:
                after_step()
        if after_epoch:
            after_epoch(epoch)
    return torch.stack(losses)


def step_from(code, **names):
    """The `step` that printed code defines."""
    names["torch"] = torch
    exec(code, names)
    return names["step"]
